"""Retention for the store."""

import json
from datetime import timedelta

import pytest

from tests.day_two import COUNTING, S3_IN_THE_SOAK, SCORED, contents_of, scored
from trainflow.admin import pruning
from trainflow.admin.gc import clean_up
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.state.parts import now
from trainflow.runs.steps import promote


def prune(lab, keep=0, seconds=0, models=("model",), stores=()):
    retention = pruning.Retention(keep, seconds)
    return pruning.prune(lab.project, stores or [lab.run.store], models, retention, False, lab.credentials)


@S3_IN_THE_SOAK
def test_count_and_age_each_keep_a_run_and_a_dry_run_removes_nothing(lab, store):
    best, oldest, old, recent, newest = (scored(lab, loss, store=store) for loss in (1, 2, 3, 4, 5))
    for run in (best, oldest, old, newest):
        run.set(ended_at=now() - timedelta(days=40))
    before = [contents_of(run) for run in (best, oldest)]

    planned = json.loads(lab.cli("prune", "--keep", 1, "--older-than", "30d", "--dry-run", "--json").stdout)

    assert (planned["removed"], planned["kept"]) == ([old.id, oldest.id], {best.id: "it is the best"})
    assert [contents_of(run) for run in (best, oldest)] == before
    assert list(prune(lab, keep=3).removed) == [oldest.id]
    assert (contents_of(best), contents_of(oldest), recent.exists()) == (before[0], {}, True)
    assert lab.cli("runs").stderr == ""
    assert "was removed by 'trainflow prune'" in lab.cli("get", oldest.id[-8:], status=2).stderr


def test_a_run_stays_if_it_was_promoted_is_live_or_is_needed(lab):
    former, best, base, named, pending, needless = (scored(lab, loss) for loss in (2, 1, 3, 4, 5, 6))
    promote.note(pending, promote.WAITING)
    rerun = lab.run.sibling(lab.again("rerun", (original := scored(lab, 7)).read()).run_id)
    live, uncollected = lab.stage(), scored(lab, 8)
    uncollected.set(collected=False)
    rerun.set(ended_at=now() + timedelta(days=1))
    lab.train("student", command="true", data={"base": {"model": "model", "checkpoint": base.id}}, store="../../other")
    student = lab.run
    lab.model("student", command="true", data={"base": {"model": "model", "checkpoint": named.id}}, store="../../other")

    found = prune(lab, stores=[best.store, student.store])

    assert list(found.removed) == [needless.id]
    assert {run_id: why.partition(";")[0] for run_id, why in found.kept.items()} == {
        former.id: "it was promoted",
        best.id: "it is the best",
        base.id: f"{student.id} depends on it",
        named.id: "configs/models/student.yaml:1 names it",
        pending.id: "it is waiting for approval",
        original.id: f"{rerun.id} depends on it",
        live.id: "it is running",
        uncollected.id: "it is not collected",
    }


def test_a_chain_of_resumes_stays_or_goes_whole(lab):
    chain = [lab.train(given={"steps": 1}, **COUNTING)]
    chain += [lab.again("resume", chain[-1], steps=2), lab.again("resume", lab.run.read(), steps=3)]
    assert prune(lab, keep=1).removed == {}
    lab.train()
    assert list(prune(lab, keep=1).removed) == [record.run_id for record in reversed(chain)]


def test_a_sweep_counts_as_one_run_and_its_winner_and_the_steps_that_others_use_outlast_it(lab):
    keys = SCORED | {"preprocess": {"made": "echo a > {{ output_dir }}/a"}, "evaluate": "true"}
    sweep = lab.sweep(sweep={"params": {"loss": [2.0, 0.5]}}, **keys)
    promote.note(promote.candidate(lab.run), promote.WAITING)
    assert prune(lab).removed == {}
    promote.promote(promote.candidate(lab.run))
    assert prune(lab, keep=1).removed == {}
    lab.train()

    found = prune(lab, keep=1)

    (loser,) = {trial.run_id for trial in sweep.trials} - {sweep.best.run_id}
    assert (len(found.removed), loser in found.removed) == (2, True)  # And its evaluation.
    assert sorted(record["config"]["stage"]["task"] for record in lab.stage_records()) == [
        "evaluate",
        "evaluate",
        "preprocess_made",
    ]
    assert lab.train().error is None


def test_a_cut_prune_is_finished_and_gc_then_frees_the_cluster(lab, monkeypatch):
    _, gone, _ = (scored(lab, loss) for loss in (1, 2, 3))
    remove = type(gone.store).remove
    with monkeypatch.context() as patch:
        patch.setattr(type(gone.store), "remove", lambda self, path: 1 / (path != gone.path) and remove(self, path))
        with pytest.raises(ZeroDivisionError):
            prune(lab)
    assert (gone.exists(), bool(contents_of(gone))) == (False, True)

    prune(lab)

    (cleanup,) = clean_up(lab.run.workspace().backend, [gone.store], lab.project.has_model, 0, False, False)
    assert (contents_of(gone), gone.id in cleanup.runs) == ({}, True)


def test_nothing_is_pruned_while_a_file_or_a_record_that_may_need_a_run_is_unreadable(lab):
    _, old, new = (scored(lab, loss) for loss in (1, 2, 3))
    broken = lab.write("configs/models/other.yaml", "start_from: [")
    with pytest.raises(ConfigError, match="nothing was pruned, since other may need a run"):
        prune(lab)
    broken.unlink()
    new.store.write(f"{new.path}/run.json", b"{")
    with pytest.raises(TrainflowError, match=r"run\.json is damaged"):
        prune(lab)
    assert old.exists()
    assert "--older-than: '' is not a clear duration" in lab.cli("prune", "--older-than", "", status=2).stderr
    assert "say which runs to keep" in lab.cli("prune", status=2).stderr
    assert "did you mean 'model'" in lab.cli("prune", "modle", "--keep", 0, status=2).stderr
