"""Schedules, promotion and approval, under a real scheduler."""

import json

import pytest

from tests.beds import eventually

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(900)]

SCORED = {
    "params": {"loss": 1.0},
    "command": "echo loss {{ params.loss }} | tee {{ output_dir }}/step-1",
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
}


@pytest.mark.soak
def test_a_promotion_starts_the_model_that_builds_on_it_and_a_worse_run_does_not(airflow):
    schedule = {"assets": ["pretrain"], "only_if_changed": True}
    airflow.lab.model(
        "finetune", schedule=schedule, data={"base": {"model": "pretrain"}}, command="cat {{ data.base }}"
    )
    airflow.lab.model("pretrain", promote="loss", **SCORED)

    first = airflow.trigger("pretrain", loss=2.0)
    assert first.wait() == "success"
    (tuning,) = eventually(lambda: airflow.dag_runs("finetune"))
    worse = airflow.trigger("pretrain", loss=3.0)

    assert (tuning.wait(), "[rank 0] loss 2.0" in tuning.log("train")) == ("success", True)
    assert (worse.wait(), worse.tasks["promote"]) == ("success", "skipped")
    (event,) = airflow.api("GET", "assets/events?source_dag_id=pretrain")["asset_events"]
    assert event["extra"]["checkpoint"] == first.record["checkpoint"]["path"]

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
        "reviewed", promote={"metric": "loss", "approval": True}, airflow={"max_active_runs": 2}, **SCORED
    )
    best = airflow.lab.store / "reviewed/best.json"
    runs = {answer: airflow.trigger("reviewed") for answer in ("Reject", "Approve")}
    for answer, run in runs.items():
        run.await_task("promote", "awaiting_input")
        # Airflow takes an answer for a crash if it comes before the scheduler has seen the worker leave.
        left = f"TaskInstance Finished: dag_id=reviewed, task_id=promote, run_id={run.run_id}"
        eventually(lambda left=left: left in (airflow.services.logs / "scheduler.log").read_text())
        assert not best.exists()
        airflow.api("PATCH", f"{run.path}/taskInstances/promote/-1/hitlDetails", {"chosen_options": [answer]})
        assert run.wait() == "success"

    assert runs["Reject"].record["promotion"] == "not promoted: admin rejected it"
    assert json.loads(best.read_text())["run_id"] == runs["Approve"].record["run_id"]
