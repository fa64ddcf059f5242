"""A list of clusters in a model's file, for `validate`, `plan` and the record."""

import json

import pytest

from tests.moves import local
from trainflow.errors import ConfigError
from trainflow.runs.steps.prepare import open_run


@pytest.fixture(autouse=True)
def clusters(lab):
    local(lab, "desk")
    lab.cluster({"type": "slurm", "root": "/scratch"}, name="hpc")
    lab.cluster({"type": "ssh", "root": "/data", "hosts": ["one"]}, name="box")


def test_each_cluster_gets_its_own_overrides_and_a_run_can_be_given_others(lab):
    lab.model(cluster=["hpc", "desk"], command="echo", overrides={"desk": {"resources": {"processes_per_node": 3}}})

    config = lab.resolve()
    assert [(each.model.cluster, each.model.world_size) for each in config.on_each] == [("hpc", 1), ("desk", 3)]
    assert config.on("desk").on("hpc") == config
    assert not lab.resolve(given={"cluster": "desk"}).others
    assert lab.resolve(given={"cluster": "box, hpc"}).clusters == ("box", "hpc")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("cluster:\n- hpc\n- dsk\n", r"model.yaml:3: no cluster 'dsk' .* did you mean 'desk'"),
        ("cluster: [hpc, hpc]\n", r"model.yaml:1: cluster: list one or more, each once"),
        ("cluster: []\n", r"model.yaml:1: cluster: list one or more"),
        ("cluster: [hpc, box]\nresources: {nodes: 2}\n", r"model.yaml:2: .* cluster 'box' has 1 host"),
        ("cluster: [hpc, box]\nrecovery: {queue_timeout: soon}\n", r"model.yaml:2: recovery.queue_timeout"),
    ],
)
def test_what_is_wrong_for_any_cluster_is_refused_at_its_line(lab, text, error):
    lab.write("configs/models/model.yaml", f"{text}command: echo\n")

    for read in (lab.resolve, lab.project.model("model").previews):
        with pytest.raises(ConfigError, match=error):
            read()


def test_validate_and_plan_cover_every_cluster(lab):
    lab.model(cluster=["desk", "hpc"], command="echo", overrides={"hpc": {"command": "echo on-slurm"}})

    planned = json.loads(lab.cli("plan", "model", "--json").stdout)
    assert "job.sbatch" not in planned["files"]
    assert "job.sbatch" in planned["clusters"]["hpc"]["files"]
    assert "echo on-slurm" in lab.cli("plan", "model").stdout.partition("Or else on hpc (slurm)")[2]
    lab.model(cluster=["desk", "hpc"], command="echo", overrides={"hpc": {"data": {"words": "absent.txt"}}})
    assert "absent.txt does not exist" in lab.cli("validate", status=2).stderr


def test_a_credential_that_only_one_cluster_uses_is_stored_for_none(lab):
    overrides = {"box": {"data": {"words": "https://example.org/a?token={{ params.key }}"}}}
    config = lab.resolve(cluster=["desk", "hpc", "box"], command="echo", params={"key": "s3cret"}, overrides=overrides)

    run = open_run(config, lab.credentials, {})

    assert b"s3cret" not in run.store.read(f"{run.path}/run.json")
