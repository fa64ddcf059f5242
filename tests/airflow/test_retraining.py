"""Schedules, promotion and approval, under a real scheduler."""

import functools
import json
import time

import pytest

from tests.beds import eventually
from tests.day_two import SCORED
from tests.lab import in_background

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(900)]


@pytest.mark.soak
def test_a_promotion_starts_the_model_that_builds_on_it_and_a_worse_run_does_not(airflow):
    schedule = {"assets": ["pretrain"], "only_if_changed": True}
    airflow.lab.model(
        "finetune", schedule=schedule, data={"base": {"model": "pretrain"}}, command="cat {{ data.base }}"
    )
    airflow.lab.model("pretrain", **SCORED)

    first = airflow.trigger("pretrain", loss=2.0)
    assert first.wait() == "success"
    (tuning,) = eventually(lambda: airflow.dag_runs("finetune"))
    worse = airflow.trigger("pretrain", loss=3.0)

    assert (tuning.wait(), "[rank 0] loss 2.0" in tuning.log("train")) == ("success", True)
    assert (worse.wait(), worse.tasks["promote"]) == ("success", "skipped")
    (event,) = airflow.api("GET", "assets/events?source_dag_id=pretrain")["asset_events"]
    assert event["extra"]["checkpoint"] == first.record["checkpoint"]["path"]
    for cleared, task in ((first, "prepare"), (tuning, "promote")):
        cleared.clear(task)
        assert (cleared.wait(), cleared.tasks["promote"]) == ("success", "skipped")
        assert airflow.api("GET", f"assets/events?source_dag_id={cleared.dag_id}")["total_entries"] == 1

    airflow.api("POST", "assets/events", {"asset_id": event["asset_id"]})
    (unchanged,) = eventually(lambda: [run for run in airflow.dag_runs("finetune") if run.run_id != tuning.run_id])
    assert (unchanged.wait(), unchanged.record["state"], unchanged.tasks["train"]) == ("success", "skipped", "skipped")


@pytest.mark.soak
def test_a_cron_schedule_runs_by_itself_without_catching_up(airflow):
    airflow.lab.model("cron", command="true", schedule={"cron": "* * * * *", "timezone": "Asia/Tokyo"})
    airflow.await_dag("cron")
    (run,) = eventually(lambda: airflow.dag_runs("cron"), 120)
    assert (run.wait(), run.record["airflow"]["run_type"]) == ("success", "scheduled")
    airflow.api("PATCH", "dags/cron", {"is_paused": True})
    assert len(airflow.dag_runs("cron")) <= 3


@pytest.mark.soak
def test_best_moves_only_when_a_person_approves(airflow):
    airflow.lab.model(
        "reviewed", airflow={"max_active_runs": 2}, **SCORED | {"promote": {"metric": "loss", "approval": True}}
    )
    best = airflow.lab.store / "reviewed/best.json"
    runs = {answer: airflow.trigger("reviewed") for answer in ("Reject", "Approve")}
    for answer, run in runs.items():
        run.await_question()
        assert not best.exists()
        path, body = f"/api/v2/{run.path}/taskInstances/promote/-1/hitlDetails", {"chosen_options": [answer]}
        clicks = [in_background(functools.partial(airflow.http.patch, path, json=body)) for _ in range(4)]
        assert sorted(click.result().status_code for click in clicks) == [200, 409, 409, 409]
        assert run.wait() == "success"
    runs["Approve"].clear("promote")

    assert (runs["Approve"].wait(), runs["Approve"].record["promotion"]) == ("success", "promoted")
    assert [each["by"] for each in json.loads(best.read_text())["history"]] == ["admin"]
    assert runs["Reject"].record["promotion"] == "not promoted: admin rejected it"
    assert json.loads(best.read_text())["run_id"] == runs["Approve"].record["run_id"]


@pytest.mark.soak
def test_a_schedule_outlives_a_syntax_error_and_its_notifier_is_told(airflow):
    told = airflow.lab.folder / "told-of-syntax"
    notify = [{"notifier": "tests.airflow.extensions.FileNotifier", "args": {"path": str(told)}}]
    airflow.lab.model("mistyped", command="true", schedule="* * * * *", airflow={"notify": notify})
    airflow.await_dag("mistyped")
    airflow.lab.write("configs/models/mistyped.yaml", "command: true\nschedule: '* * * * *\n")

    eventually(lambda: airflow.parse_again() or time.sleep(5) or told.exists(), 240)

    airflow.api("PATCH", "dags/mistyped", {"is_paused": True})
    listed = airflow.http.get("/trainflow/runs/mistyped").text
    assert ("<b>mistyped</b> cannot run" in listed, "in prepare" in listed, "mistyped.yaml:2" in listed) == (True,) * 3
