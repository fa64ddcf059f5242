"""A new run with the code, configuration, params and data of an earlier one."""

import shutil
from pathlib import Path

import pytest

from tests.day_two import COUNTING, S3_IN_THE_SOAK, SCORED, edit_code, scored, words_in
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.steps import package


def test_it_needs_neither_the_code_nor_the_model_file_and_keeps_its_code_when_cleared(lab):
    first = lab.train(given={"steps": 2, "--": ["x"]}, env={"OWN": "{{ run.id }}"}, outputs="{{ run.id }}", **COUNTING)
    edit_code(lab)
    (lab.configs / "models/model.yaml").unlink()

    run = lab.stage(given={"--rerun": first.run_id})
    assert package.package_code(run).sha256 == first.code.sha256
    shutil.rmtree(lab.folder / "code")
    record = lab.drive(run)

    assert (record.error, record.rerun_of, record.params, record.arguments) == (None, first.run_id, first.params, ["x"])
    assert (record.result.files, record.config["model"]["outputs"]) == (first.result.files, [record.run_id])


@S3_IN_THE_SOAK
def test_a_changed_param_and_cluster_are_resolved_against_the_file_as_it_was(lab, store):
    params = COUNTING["params"] | {"ranks": 1}
    keys = {"params": params, "resources": {"processes_per_node": "{{ params.ranks }}"}, "store": store}
    lab.cluster({"type": "local"}, name="second")
    first = lab.train(given={"steps": 2}, **COUNTING | keys, cluster="local", overrides={"second": {"env": {"A": "b"}}})
    lab.write("configs/models/model.yaml", f"command: [broken\nstore: {store}\n")
    edit_code(lab)

    second = lab.again("rerun", first, ranks="2", cluster="second")
    third = lab.again("rerun", second, steps="3")

    model = lab.run.config.model
    assert (third.cluster, model.processes_per_node, model.env) == ("second", 2, {"A": "b"})
    assert words_in(lab, third.result) == ["old"] * 3
    with pytest.raises(ConfigError, match="unknown param 'step'; did you mean 'steps'"):
        lab.again("rerun", first, step=1)


@pytest.mark.parametrize("in_place", [False, True])
def test_changed_data_stops_it_before_any_job_even_if_only_train_is_cleared(lab, in_place):
    path, other = lab.write("data.txt", "one"), lab.write("other.txt", "other")
    data = {"text": {"source": "{{ params.data }}", "in_place": in_place}}
    first = lab.train(command="cat {{ data.text }}", data=data, params={"data": str(path)})
    assert lab.again("rerun", first).state == "succeeded"
    path.write_text("two!")

    with pytest.raises(TrainflowError, match=rf"model.yaml:\d+: data.text has changed since run {first.run_id} \("):
        lab.stage(given={"--rerun": first.run_id})

    stopped = lab.drive(lab.run.sibling(max(lab.run.store.names("model/runs"))))
    assert (stopped.state, stopped.attempts, "has changed since" in stopped.error) == ("failed", [], True)
    with pytest.raises(ConfigError, match=f"it never trained; rerun {first.run_id}, which it was to repeat"):
        lab.again("rerun", stopped)
    assert (lab.again("rerun", first, data=str(other)).error, lab.output(rank=0).strip()) == (None, "other")


def test_it_starts_from_what_the_earlier_run_started_from_although_best_has_moved(lab):
    keys = {"start_from": "best", "command": "{% if start_from %}cat {{ start_from }}{% endif %}\n" + SCORED["command"]}
    cold, warm, _ = (scored(lab, loss, **keys).read() for loss in (3, 2, 1))

    lab.again("rerun", cold)
    assert lab.output(rank=0) == "loss 3\n"
    lab.again("rerun", warm)
    assert lab.output(rank=0) == "loss 3\nloss 2\n"
    lab.again("rerun", warm, start_from=warm.run_id)
    assert lab.output(rank=0) == "loss 2\nloss 2\n"


def test_a_resumed_run_is_repeated_from_the_same_checkpoint(lab):
    first = lab.train(given={"steps": 2}, **COUNTING)
    edit_code(lab)
    record = lab.again("rerun", lab.again("resume", first, steps=3))
    assert (record.resume_of, words_in(lab, record.result)) == (first.run_id, ["old", "old", "new"])


def test_a_trial_is_repeated_as_an_ordinary_run_with_its_stages_and_a_sweep_is_refused(lab):
    stages = {
        "preprocess": {"made": "echo a > {{ output_dir }}/a"},
        "evaluate": "cat {{ checkpoint }} {{ data.made }}/a",
    }
    sweep = lab.sweep(sweep={"params": {"loss": [2.0, 0.5]}}, **SCORED, **stages)
    with pytest.raises(ConfigError, match=f"it is a sweep; name one of its trials, such as {sweep.best.run_id}"):
        lab.again("rerun", sweep)
    trial = lab.run.sibling(sweep.best.run_id).read()
    lab.model(command="false")

    for given, loss in (({}, 0.5), ({"loss": 0.25}, 0.25)):
        record = lab.again("rerun", trial, **given)
        assert (record.error, record.parent, record.metrics, list(record.children)) == (
            None,
            None,
            {"loss": loss},
            ["evaluate"],
        )


def test_a_credential_comes_from_todays_file_or_is_asked_for(lab):
    address = "https://example.invalid/x?token=very-secret"
    first = lab.train(command="echo {{ params.address }} | wc -c", params={"address": address})

    assert (lab.again("rerun", first).error, lab.output(rank=0)) == (None, f"{len(address) + 1}\n")
    lab.model(command="true")
    with pytest.raises(ConfigError, match="an address with a credential, which is never stored"):
        lab.again("rerun", first)
    assert lab.again("rerun", first, address=address).error is None
    assert [path for path in lab.store.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()] == []


def test_stored_code_that_is_damaged_or_was_never_stored_is_not_run(lab):
    first = lab.train(**COUNTING)
    Path(first.directory, "_submitted_code/model.zip").write_bytes(b"rotten")
    with pytest.raises(TrainflowError, match=r"model\.zip is damaged"):
        lab.again("rerun", first)
    assert lab.run.store.names("model/runs") == [first.run_id]
    lab.run.set(code=None)
    with pytest.raises(ConfigError, match="its code and data were not both staged"):
        lab.again("rerun", first)
