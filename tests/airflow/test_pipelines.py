"""Stages and sweeps under a real scheduler and triggerer."""

import json
import time

import pytest

from tests.beds import eventually
from tests.lab import processes_of

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(900)]

SCORED = {
    "params": {"x": 9},
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
    "promote": "loss",
}
SAVES = "echo loss {{ params.x }}; echo {{ params.x }} > {{ output_dir }}/step-1"


def gate(airflow, name):
    """A command that notes its start in the file NAME-starts, and waits for the file NAME."""
    path = airflow.lab.folder / name
    return f"echo $TRAINFLOW_RUN_ID >> {path}-starts; until [ -e {path} ]; do sleep .2; done"


def starts(airflow, name):
    path = airflow.lab.folder / f"{name}-starts"
    return path.read_text().split() if path.exists() else []


@pytest.mark.soak
def test_a_failed_evaluation_fails_the_run_and_clearing_it_does_not_train_again(airflow):
    lab = airflow.lab
    lab.write("code/judged/score.sh", "exit 1")
    evaluation = {
        "command": "bash score.sh {{ checkpoint }}",
        "metrics": {"score": {"pattern": r"score (\S+)", "goal": "max"}},
    }
    stages = {"preprocess": {"words": "echo a > {{ output_dir }}/a"}, "evaluate": evaluation, "promote": "score"}
    lab.model("judged", code="../../code/judged", command=f"cat {{{{ data.words }}}}/a; {SAVES}", **SCORED | stages)

    run = airflow.trigger("judged")
    assert (run.wait(), run.record["state"], run.record["result"]["step"]) == ("failed", "failed", 1)
    assert (run.tasks["preprocess_words"], run.tasks["train"], run.tasks["evaluate"]) == (
        "success",
        "success",
        "failed",
    )
    lab.write("code/judged/score.sh", 'echo score "$(cat "$1")"')
    run.clear("evaluate")

    assert (run.wait(), run.causes, run.record["promotion"]) == ("success", ["completed"], "promoted")
    assert json.loads((lab.store / "judged/best.json").read_text())["metrics"] == {"score": 9, "loss": 9}
    assert "[rank 0] score 9" in run.log("evaluate")
    stage = run.record["children"]["evaluate"]
    assert f"/trainflow/runs/judged/{stage}" in airflow.http.get(f"/trainflow/runs/judged/{run.record['run_id']}").text
    assert "a stage of" in airflow.http.get(f"/trainflow/runs/judged/{stage}").text


@pytest.mark.soak
def test_a_sweep_waits_without_a_worker_and_survives_airflow_with_each_trial_run_once(airflow):
    command = f"{gate(airflow, 'searched')}; {SAVES}"
    airflow.lab.model("searched", command=command, sweep={"params": {"x": [3, 1, 2]}, "parallel": 2}, **SCORED)
    (airflow.lab.home / "die-after-searched").touch()

    run = airflow.trigger("searched.sweep")
    eventually(lambda: len(starts(airflow, "searched")) == 2, 300)
    run.await_task("sweep", "deferred")
    airflow.kill_and_restart("triggerer")
    airflow.kill_and_restart("scheduler")
    airflow.lab.write("searched", "")

    assert (run.wait(), list(airflow.lab.home.glob("die-*"))) == ("success", [])
    record = run.record
    assert sorted(starts(airflow, "searched")) == sorted(trial["run_id"] for trial in record["trials"])
    assert (len(record["trials"]), record["best"]["params"], record["promotion"]) == (3, {"x": 1}, "promoted")
    (event,) = airflow.api("GET", "assets/events?source_dag_id=searched.sweep")["asset_events"]
    assert event["extra"]["run_id"] == record["best"]["run_id"]
    link = airflow.api("GET", f"{run.path}/taskInstances/sweep/links")["extra_links"]["Training run"]
    assert "Ranking by loss" in airflow.http.get(link, follow_redirects=True).text


@pytest.mark.soak
def test_marking_a_sweep_failed_stops_every_trial_and_clearing_it_goes_on(airflow):
    command = f"{gate(airflow, 'halted')}; {SAVES}"
    airflow.lab.model("halted", command=command, sweep={"params": {"x": [3, 1, 2]}, "parallel": 2}, **SCORED)
    run = airflow.trigger("halted.sweep")
    eventually(lambda: len(starts(airflow, "halted")) == 2, 300)
    run.await_task("sweep", "deferred")

    run.mark_failed()

    assert run.wait() == "failed"
    record = eventually(lambda: (record := run.record)["collected"] and record)
    assert (record["state"], [trial["state"] for trial in record["trials"]]) == ("cancelled", ["cancelled"] * 2)
    assert [pid for trial in starts(airflow, "halted") for pid in processes_of(trial)] == []
    airflow.lab.write("halted", "")
    run.clear("sweep")
    assert (run.wait(), [trial["state"] for trial in run.record["trials"]]) == ("success", ["succeeded"] * 3)


@pytest.mark.soak
def test_a_deferred_sweep_prunes_and_a_scheduled_one_is_skipped_while_nothing_changes(airflow):
    command = f"echo loss {{{{ params.x }}}}; [ {{{{ params.x }}}} != 99 ] || sleep 600; {SAVES}"
    schedule = {"assets": ["file:///pruning"], "only_if_changed": True}
    sweep = {"params": {"x": [1, 1.5, 99]}, "parallel": 3, "prune": True, "schedule": schedule}
    airflow.lab.model("pruning", command=command, sweep=sweep, **SCORED | {"params": {"x": 9.0}})
    run = airflow.trigger("pruning.sweep")
    assert run.wait() == "success"
    assert {trial["params"]["x"]: trial["state"] for trial in run.record["trials"]}[99] == "pruned"

    airflow.api("PATCH", "dags/pruning.sweep", {"is_paused": False})
    (asset,) = airflow.api("GET", "assets?uri_pattern=pruning&dag_ids=pruning.sweep&name_pattern=file")["assets"]
    airflow.api("POST", "assets/events", {"asset_id": asset["id"]})
    (later,) = eventually(lambda: [each for each in airflow.dag_runs("pruning.sweep") if each.run_id != run.run_id])
    assert (later.wait(), later.record["state"], later.record["trials"]) == ("success", "skipped", [])


@pytest.mark.soak
def test_marking_a_step_failed_stops_its_job_and_a_broken_file_does_not(airflow):
    step = f"{gate(airflow, 'stepped')}; touch {{{{ output_dir }}}}/done"
    airflow.lab.model("stepped", command="ls {{ data.slow }}", preprocess={"slow": step})
    run = airflow.trigger("stepped")
    eventually(lambda: starts(airflow, "stepped"), 300)
    run.await_task("preprocess_slow", "deferred")

    run.mark_failed("preprocess_slow")
    assert (run.wait(), processes_of(starts(airflow, "stepped")[0]), run.record["attempts"]) == ("failed", [], [])

    run.clear("preprocess_slow")
    eventually(lambda: len(starts(airflow, "stepped")) == 2)
    airflow.lab.write("configs/models/stepped.yaml", "command: x\npreprocess:\n  slow: [")
    airflow.parse_again()
    eventually(lambda: "Broken" in (airflow.api("GET", "dags/stepped")["description"] or "") or airflow.parse_again())
    time.sleep(10)  # For the scheduler to look at the run with the broken file's tasks.
    assert run.tasks["preprocess_slow"] == "deferred"
    airflow.lab.write("stepped", "")
    assert (run.wait(), "[rank 0] done" in run.log("train")) == ("success", True)


@pytest.mark.soak
def test_a_model_follows_one_that_has_no_promote_and_takes_its_outputs(airflow):
    keys = {"schedule": {"assets": ["tok"]}, "data": {"tokens": {"model": "tok"}}}
    airflow.lab.model("follower", command="cat {{ data.tokens }}/vocab.txt", **keys)
    airflow.lab.model("tok", command="echo words > {{ output_dir }}/vocab.txt", outputs="vocab.txt")
    airflow.await_dag("follower")

    assert airflow.trigger("tok").wait() == "success"

    (run,) = eventually(lambda: airflow.dag_runs("follower"))
    assert (run.wait(), "[rank 0] words" in run.log("train")) == ("success", True)
