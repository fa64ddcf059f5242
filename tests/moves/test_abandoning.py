"""A run goes on without its job. test_failover.py cuts a real cluster off; here a local one only seems silent."""

import pytest

from tests.lab import processes_of
from tests.moves import KEYS, history_of, local, move
from trainflow.errors import TrainflowError, Unreachable
from trainflow.runs.children import Driver
from trainflow.runs.moves import abandoned, asking
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.steps import preprocess, train


@pytest.fixture
def silence(lab, monkeypatch):
    """Until it is undone."""

    def stop_double(*_):
        raise Unreachable("its login node is down")

    local(lab, "old", NAP=600), local(lab, "new", ENOUGH=1, NAP=0)
    with monkeypatch.context() as patch:
        patch.setattr("trainflow.admin.move._silence", lambda run: "its login node is down")
        patch.setattr(abandoned, "stop", stop_double)
        yield patch


def start(lab, **keys):
    run = lab.run = lab.stage(cluster=["old", "new"], **KEYS | keys)
    train.advance(run, train.take_over(run, 0))
    lab.await_output("on old step 3")
    return run


@pytest.mark.parametrize("was_submitted", [True, False])
def test_the_old_job_is_stopped_first_where_the_other_cluster_mounts_the_same_root(lab, silence, was_submitted):
    (lab.folder / "new").symlink_to(lab.folder / "old")
    if was_submitted:
        run = start(lab)
    else:
        run = lab.stage(cluster=["old", "new"], **KEYS)
        run.set(attempts=[AttemptRecord(number=1, cluster="old", hosts=("localhost",))])

    move(lab, run, "new")
    record = lab.drive(run)

    assert (history_of(record), record.attempts[0].abandoned, record.warnings) == (["new"], "gone", [])
    assert [path.name for path in lab.folder.glob("old/runs/*/output/step-*")] == ["step-1"]


def test_a_job_that_saves_where_the_next_one_would_is_not_abandoned(lab, silence):
    saves = f"{lab.folder}/saves"
    run = start(
        lab,
        command=f"TRAINFLOW_OUTPUT_DIR={saves} python3 train.py",
        checkpoints={"path": saves, "pattern": "step-{step}"},
    )

    with pytest.raises(TrainflowError, match="saves, which new uses too"):
        move(lab, run, "new")
    assert not run.read().move


def test_a_step_that_was_left_behind_is_named_until_it_is_stopped(lab, silence):
    run = lab.stage(cluster=["old", "new"], **KEYS, preprocess={"slow": "echo up | tee {{ output_dir }}/a; sleep $NAP"})
    preprocess.begin(run, "preprocess_slow", driver := Driver.new())
    preprocess.advance(run, "preprocess_slow", driver)
    lab.await_output("up", step := run.child("preprocess_slow"))

    move(lab, run, "new")

    assert f"job {step.id}-1 may still be running on old" in lab.drive(run).warnings[0]
    silence.undo()
    abandoned.stop_all(run)
    assert (processes_of(step.id), run.read().warnings) == ([], [])


def test_a_person_can_abandon_a_cluster_that_answers(lab):
    local(lab, "old"), local(lab, "new", ENOUGH=1)
    run = start(lab)

    assert "goes on at new from the beginning" in move(lab, run, "new", abandon=True)

    assert (history_of(lab.drive(run)), processes_of(run.id)) == (["new"], [])


def test_an_attempt_without_a_job_does_not_hide_that_the_store_lacks_the_newest_checkpoint(lab, silence):
    run = lab.stage(cluster=["old", "new"], **KEYS)
    saved = AttemptRecord(number=1, cluster="old", cause="killed", newest="step-2-abc")
    record = run.set(attempts=[saved, AttemptRecord(number=2, cluster="old", cause="data_lost")])

    assert "checkpoint is only on old" in asking.leave_if_nothing_is_lost(run, record, "it is down")
