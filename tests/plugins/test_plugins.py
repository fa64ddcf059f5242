"""A launcher, a back end and a checkpoint format from another package."""

import configparser
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from trainflow.errors import ConfigError
from trainflow.plugins import FORMATS, LAUNCHERS

COMMAND = """\
echo "shard $SHARD, niceness $(nice), from $(basename "{{ resume_from }}")"
[ $RANK = 0 ] || exit 0
cd {{ output_dir }}
[ $TRAINFLOW_ATTEMPT = 1 ] && { echo one > 1.ledger; touch 1.sealed; echo tw > 2.ledger; sleep 1; exit 1; }
echo two > 2.ledger; touch 2.sealed
"""


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """An environment that has the package, laid out as pip installs it."""
    folder = tmp_path_factory.mktemp("plugin")
    source = Path(__file__).parent / "example"
    shutil.copytree(source, folder, dirs_exist_ok=True)
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"])
    metadata = folder / "trainflow_example_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: trainflow-example-plugin\nVersion: 1.0\n")
    with open(metadata / "entry_points.txt", "w") as file:
        entry_points.write(file)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def write_model(lab, **changes):
    lab.cluster({"type": "lowpriority", "root": str(lab.folder / "root"), "options": {"niceness": 1}})
    keys = {"launcher": {"type": "shards", "first_shard": 10}, "resources": {"processes_per_node": 2}}
    return lab.model(command=COMMAND, checkpoints="ledger", **keys | changes)


def test_a_run_uses_all_three_and_resumes_from_the_plugins_whole_checkpoint(airflow_lab, with_plugin):
    record = json.loads(airflow_lab.cli("run", write_model(airflow_lab), "--json", **with_plugin).stdout)

    assert (record["state"], record["result"]["format"], record["result"]["name"]) == (
        "succeeded",
        "ledger",
        "2.ledger",
    )
    printed = airflow_lab.cli("logs", record["run_id"], "--attempt", 2, "--rank", 1, **with_plugin).stdout
    assert printed == f"shard 11, niceness {os.nice(0) + 1}, from 1.ledger\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"launcher": "shard"}, "launcher.type: unknown value 'shard'; did you mean 'shards'?"),
        ({"launcher": {"type": "shards", "first_shart": 1}}, "did you mean 'first_shard'?"),
        ({"launcher": {"type": "mpi", "first_shard": 1}}, "'first_shard' belongs to the shards launcher, not to mpi"),
        ({"resources": {"processes_per_node": 3}}, "resources: the shards launcher needs an even number of ranks"),
    ],
)
def test_its_keys_are_checked_like_trainflows_own(lab, with_plugin, changes, message):
    done = lab.cli("validate", write_model(lab, **changes), status=2, **with_plugin)
    assert message in done.stdout + done.stderr


def test_the_schema_has_its_names_and_keys(lab, with_plugin):
    schema = lab.cli("schema", **with_plugin).stdout
    assert all(text in schema for text in ('"shards"', '"ledger"', "The shard of rank 0."))


def test_without_the_package_its_names_are_unknown(lab):
    done = lab.cli("validate", write_model(lab), status=2)
    assert "unknown value 'lowpriority'; choose from kubernetes, local, slurm, ssh" in done.stdout + done.stderr


def test_a_plugin_that_cannot_be_imported_is_named(lab, with_plugin):
    lab.write("shadow/trainflow_example_plugin.py", "import a_package_that_is_gone")
    done = lab.cli("plan", write_model(lab), status=2, PYTHONPATH=f"{lab.folder}/shadow:{with_plugin['PYTHONPATH']}")
    assert "No module named 'a_package_that_is_gone'; repair or uninstall" in done.stderr


@pytest.fixture
def installed(with_plugin, monkeypatch):
    """The same package in this process."""
    monkeypatch.syspath_prepend(with_plugin["PYTHONPATH"].split(os.pathsep)[0])
    for registry in (LAUNCHERS, FORMATS):
        monkeypatch.setattr(registry, "__dict__", {"group": registry.group, "built_in": registry.built_in})


@pytest.mark.parametrize(("variable", "error"), [("FAN_RANK", None), ("OTHER", "without setting FAN_RANK")])
def test_a_plugins_tool_starts_the_ranks(lab, installed, variable, error):
    fan = lab.write("fan-double", f'#!/bin/bash\nfor n in $(seq 0 $(($1 - 1))); do {variable}=$n "$2" & done; wait')
    fan.chmod(0o755)

    launcher = {"type": "fan", "program": str(fan)}
    record = lab.train(command="echo $RANK $FAN_RANK", launcher=launcher, resources={"processes_per_node": 2})

    assert error in record.error if error else (record.state, lab.output(rank=1)) == ("succeeded", "1 1\n")


def test_a_broken_plugin_stops_only_the_models_that_name_it(lab, installed, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "trainflow_example_plugin", None)
    as_release_1_froze_it = {"type": "ranks", "args": [], "program": None, "ssh": False}

    record = lab.train(
        command="touch {{ output_dir }}/step-1", launcher=as_release_1_froze_it, checkpoints={"pattern": "step-{step}"}
    )

    assert record.state == "succeeded" and "cannot load 'ledger'" in caplog.text
    with pytest.raises(ConfigError, match="cannot load 'ledger'"):
        lab.stage(command="true", checkpoints="ledger")
