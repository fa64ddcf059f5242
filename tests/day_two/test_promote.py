"""Promoting by hand, the history, and that a rule promotes a run only once."""

import getpass
import json
from pathlib import Path

import pytest

from tests.day_two import S3_IN_THE_SOAK, SCORED, scored
from trainflow.errors import ConfigError, TrainflowError
from trainflow.report import store_reports_of_promotion
from trainflow.runs.state.best import read_history
from trainflow.runs.steps import collect, promote
from trainflow.runs.unchanged import skip_if_unchanged

BADGE = '<span class="state succeeded">best</span>'


def report_of(run):
    return run.store.read(f"{run.path}/report.html").decode()


@S3_IN_THE_SOAK
def test_rolling_back_keeps_who_when_and_why_and_the_rule_does_not_undo_it(lab, store):
    old, new = (scored(lab, loss, store=store) for loss in (2, 1))
    store_reports_of_promotion(new)
    assert (BADGE in report_of(old), BADGE in report_of(new)) == (False, True)

    done = lab.cli("promote", old.id, "--why", "it <b>regressed", "--json")

    best = json.loads(done.stdout)
    assert [(each["run_id"], each["by"], each["why"]) for each in best["history"]] == [
        (old.id, "trainflow", "loss is 2, the first to pass"),
        (new.id, "trainflow", "loss is 1, better than 2"),
        (old.id, getpass.getuser(), "it <b>regressed"),
    ]
    assert (best["result"]["path"], "no model that follows it was started" in done.stderr) == (
        old.read().result.path,
        True,
    )
    assert (BADGE in report_of(old), BADGE in report_of(new), "<b>regressed" in report_of(old)) == (True, False, False)
    assert f"promoted, and since replaced by {old.id}" in report_of(new)
    promote.promote(new)  # As when its DAG run is cleared.
    assert not promote.promote_by_hand(old, "again", "")
    assert [each.run_id for each in read_history(old.store, "model")] == [old.id, new.id, old.id]
    assert (promote.unannounced(new), promote.unannounced(old)) == (None, 3)


def test_each_promotion_is_announced_once_and_a_rejection_cannot_undo_one(lab):
    run = scored(lab, 1)
    run.set(announced=promote.unannounced(run))

    assert (promote.promote(run), promote.note_decision(run, "someone rejected it")) == (None, None)
    assert (run.read().promotion, promote.unannounced(run)) == ("promoted", None)
    scored(lab, 0.5)
    promote.promote_by_hand(run, "someone", "")
    assert promote.unannounced(run) == 3


def test_only_a_verified_run_that_still_has_its_files_can_be_promoted(lab):
    lab.train(**SCORED | {"command": SCORED["command"] + "; exit 1", "recovery": {"restarts": 0}})
    with pytest.raises(ConfigError, match="its state is failed"):
        promote.promote_by_hand(lab.run, "someone", "")
    Path(lab.train(**SCORED).result.path).unlink()
    with pytest.raises(TrainflowError, match="its result has lost step-1"):
        promote.promote_by_hand(lab.run, "someone", "")
    assert read_history(lab.run.store, "model") == []


def test_a_run_by_hand_does_not_make_the_schedule_retrain_but_data_that_changed_back_does(lab):
    def tick():
        run = lab.stage()
        run.set(airflow={"run_type": "scheduled"})
        return (collect.collect(run) if skip_if_unchanged(run) else lab.drive(run)).error

    lab.write("data.txt", "one")
    lab.model(command="true", data={"d": "../../data.txt"}, params={"n": 1})
    assert tick() is None
    (trained,) = lab.store.glob("model/runs/*")
    for experiment in (2, 3):
        lab.train(given={"n": experiment})
        assert tick() == f"nothing has changed since run {trained.name}"
    for text in ("two", "one"):
        lab.write("data.txt", text)
        assert tick() is None
