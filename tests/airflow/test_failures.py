"""When Airflow itself fails or is told to stop. Only a real scheduler and triggerer show these."""

import json
import time
from pathlib import Path

import psutil
import pytest

from tests.beds import eventually, output_of
from tests.beds.kubernetes import faults
from tests.cli.test_stopping import held_in
from tests.lab import processes_of

# The first test also waits for Airflow to start, on a machine that is busy with the other tests.
pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(900)]

# Holds a lock while it lives, so that two jobs at once would be seen. Saves when told to stop.
UNTIL_RELEASED = """
    cd "$TRAINFLOW_OUTPUT_DIR"; exec 9>lock
    python3 -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX | fcntl.LOCK_NB)' || { touch TWO_AT_ONCE; exit 1; }
    trap 'touch step-5; exit' TERM
    echo "started from [${TRAINFLOW_RESUME_FROM##*/}]"
    until [ -e released ]; do sleep .2 9>&-; done
    echo finished; touch step-9
"""


class Training:
    def __init__(self, airflow, name, /, collect_every="1h", **keys):
        # Collecting defers the task again, and Airflow then empties the trigger's log, which these tests read.
        checkpoints = {"pattern": "step-{step}", "collect_every": collect_every}
        airflow.lab.model(name, command=UNTIL_RELEASED, checkpoints=checkpoints, **keys)
        self.airflow = airflow
        self.name = name

    def start(self):
        self.run = self.airflow.trigger(self.name)
        return self

    def running(self, state="deferred"):
        eventually(lambda: self.run.record and "started from" in self.run.log("train"), 300)
        self.run.await_task("train", state)
        if state == "deferred":  # The worker shows a job's first lines itself, before a triggerer has the task.
            eventually(lambda: ") starting" in self.run.log("train"))
        return self.run

    def finish(self, bed=None):
        record = self.run.record
        output = f"{record['config']['cluster']['root']}/runs/{record['run_id']}/output"
        ((folder := bed.path(output) if bed else Path(output)) / "released").touch()
        assert (self.run.wait(), self.run.record["state"], self.run.record["checkpoint"]["step"]) == (
            "success",
            "succeeded",
            9,
        )
        assert not (folder / "TWO_AT_ONCE").exists()

    def assert_resumes_when_cleared(self):
        self.run.clear("train")
        eventually(lambda: "started from [step-5]" in self.run.log("train"))
        self.finish()
        assert self.run.causes == ["cancelled", "completed"]

    def assert_stopped_and_collected(self):
        assert self.run.wait() == "failed"
        record = eventually(lambda: (record := self.run.record)["collected"] and record)
        assert (record["state"], record["checkpoint"]["step"], processes_of(record["run_id"])) == ("cancelled", 5, [])


def test_a_worker_killed_around_submitting_and_a_lost_reply_to_sbatch_leave_one_job(airflow, slurm_bed):
    for moment in ("before", "after"):
        (airflow.lab.home / f"die-{moment}-lost-reply").touch()
    slurm_bed.lose_replies_to_sbatch()
    training = Training(airflow, "lost-reply", cluster="slurm").start()
    run = training.running()
    training.finish(slurm_bed)
    assert (run.causes, list(airflow.lab.home.glob("die-*"))) == (["completed"], [])
    assert len(slurm_bed.ssh(f"squeue -h -t all -n {run.record['run_id']}-1 -o %i").split()) == 1
    assert "Socket timed out" in run.log("train")


def test_the_same_job_outlives_a_killed_triggerer_a_killed_scheduler_and_a_broken_file(airflow):
    training = Training(airflow, "outage").start()
    run = training.running()

    airflow.lab.write("configs/models/outage.yaml", "command: [unclosed")
    airflow.parse_again()
    airflow.kill_and_restart("triggerer")
    airflow.kill_and_restart("scheduler")
    eventually(lambda: time.sleep(1) or airflow.api("GET", "dags/outage")["description"])
    training.finish()

    assert run.causes == ["completed"]
    assert [run.log("train").count(f"[rank 0] {line}") for line in ("started", "finished")] == [1, 1]


@pytest.mark.soak
def test_the_same_job_outlives_a_triggerer_that_stalls_and_loses_its_trigger(airflow):
    training = Training(airflow, "stall").start()
    run = training.running()

    def triggerer():
        return airflow.api("GET", f"{run.path}/taskInstances/train")["trigger"]["triggerer_id"]

    first = triggerer()
    with airflow.triggerer_stalled():
        eventually(lambda: time.sleep(1) or triggerer() != first)
    eventually(lambda: "invoking on_kill" in run.log("train") + (airflow.services.logs / "triggerer.log").read_text())
    time.sleep(5)  # Nothing shows that it has decided to leave the job alone.
    training.finish()
    assert run.causes == ["completed"]


@pytest.mark.soak
def test_a_worker_that_shuts_down_leaves_the_job_but_marking_failed_stops_it_and_clearing_resumes(airflow):
    training = Training(airflow, "rolled", airflow={"deferrable": False, "retries": 0}).start()
    run = training.running("running")

    assert airflow.terminate_worker(run)
    eventually(lambda: "which an earlier try submitted" in run.log("train"))
    assert (run.causes, run.tasks["train"]) == ([None], "running")

    run.mark_failed("train")
    training.assert_stopped_and_collected()
    training.assert_resumes_when_cleared()


@pytest.mark.soak
def test_a_run_with_no_retries_outlives_any_number_of_workers(airflow, own_namespace):
    training = Training(airflow, "rolled_pod", cluster="k8s", airflow={"deferrable": False, "retries": 0})
    with faults.throttled(own_namespace):  # It keeps `prepare` busy.
        run = training.start().run
        eventually(lambda: "429 Too Many Requests" in run.log("prepare"))
        assert airflow.terminate_worker(run)
        eventually(lambda: "this worker is stopping" in run.log("prepare"))
    training.running("running")
    for count in (1, 2):
        assert airflow.terminate_worker(run)
        eventually(lambda count=count: run.log("train").count("which an earlier try submitted") == count)
    (own_namespace.volume / "runs" / run.record["run_id"] / "output/released").touch()
    assert (run.wait(), run.causes) == ("success", ["completed"])


@pytest.mark.soak
def test_marking_a_dag_run_failed_stops_its_deferred_job_and_leaves_no_object(airflow, own_namespace):
    training = Training(airflow, "marked_pod", cluster="k8s").start()
    training.running().mark_failed()
    training.assert_stopped_and_collected()
    eventually(lambda: not own_namespace.objects())


@pytest.mark.soak
@pytest.mark.parametrize("task", [None, "train"], ids=["dag run", "task"])
def test_marking_failed_stops_a_deferred_job_and_clearing_resumes(airflow, task):
    training = Training(airflow, f"marked_{task}").start()
    training.running().mark_failed(task)
    training.assert_stopped_and_collected()
    training.assert_resumes_when_cleared()


@pytest.mark.soak
@pytest.mark.parametrize("task", ["prepare", "stage_data", "collect"])
def test_marking_another_task_failed_cancels_the_run_and_clearing_it_goes_on(airflow, task):
    lab = airflow.lab
    for name in ("reached", "go"):
        (lab.folder / name).unlink(missing_ok=True)
    held_in(lab, task, f"held-in-{task}")
    lab.default_cluster = "local"
    run = airflow.trigger(f"held-in-{task}")
    eventually((lab.folder / "reached").exists, 180)

    run.mark_failed(task)

    eventually(lambda: run.record["state"] == "cancelled", 180)
    assert (run.wait(), processes_of(run.record["run_id"])) == ("failed", [])
    lab.write("go", "")
    run.clear(task)
    eventually(lambda: run.record["promotion"] == "promoted", 180)


@pytest.mark.soak
def test_a_run_that_is_opened_after_prepare_was_marked_failed_is_cancelled(airflow):
    lab = airflow.lab
    # Git calls this while the code is checked, which is before the run has a record.
    hook = f"#!/bin/sh\necho $$ >>{lab.folder}/listing\nuntil [ -e {lab.folder}/listed ]; do sleep .1; done; exit 1"
    lab.write("late/hook", hook).chmod(0o755)
    for words in (["init"], ["add", "."], ["config", "core.fsmonitor", "./hook"]):
        output_of("git", "-C", lab.folder / "late", *words)
    run = airflow.trigger(lab.model("late", code="../../late", command="true"))
    held = eventually(lambda: (lab.folder / "listing").exists() and (lab.folder / "listing").read_text(), 180)
    _, supervisor, *_ = (each for each in psutil.Process(int(held)).parents() if each.name() != "git")

    supervisor.suspend()  # As between two of its heartbeats.
    try:
        run.mark_failed("prepare")
        run.await_task("collect", "failed")
        lab.write("listed", "")
        eventually(lambda: run.record)
    finally:
        supervisor.resume()

    eventually(lambda: run.record["state"] == "cancelled")
    run.clear("prepare")
    eventually(lambda: run.record["state"] == "succeeded", 180)


def test_clearing_a_task_on_a_worker_stops_its_job_and_resumes(airflow):
    training = Training(airflow, "cleared_running", airflow={"deferrable": False}).start()
    training.running("running")
    training.assert_resumes_when_cleared()


@pytest.mark.soak
def test_clearing_a_running_task_leaves_one_job_and_clearing_a_finished_one_trains_nothing(airflow):
    training = Training(airflow, "cleared").start()
    run = training.running()
    run.clear("train")
    eventually(lambda: time.sleep(1) or airflow.api("GET", f"{run.path}/taskInstances/train")["try_number"] == 2)
    run.await_task("train", "deferred")
    training.finish()
    causes = run.causes
    assert set(causes[:-1]) <= {"cancelled"}

    run.clear("prepare")

    assert (run.wait(), run.causes, run.tasks["promote"]) == ("success", causes, "skipped")  # Announced once.


@pytest.mark.soak
def test_a_tasks_timeout_stops_the_job_and_the_failure_notifies(airflow):
    notifier = {
        "notifier": "tests.airflow.extensions.FileNotifier",
        "args": {"path": str(note := airflow.lab.folder / "note")},
    }
    task = Training(airflow, "task_timeout", airflow={"execution_timeout": "20s", "notify": notifier}).start()
    task.assert_stopped_and_collected()
    assert eventually(lambda: note.exists() and note.read_text()) == "task_timeout"


@pytest.mark.soak
@pytest.mark.parametrize("waits", [False, True], ids=["deferred", "waiting for a worker"])
def test_a_dag_runs_timeout_stops_the_job(airflow, waits):
    name = f"run_timeout_{waits}"
    airflow.api("POST", "pools", {"name": name, "slots": 1})
    options = {"dagrun_timeout": "70s", "pool": name, "deferrable": not waits}
    whole = Training(airflow, name, collect_every="1s", airflow=options).start()
    eventually(lambda: whole.run.record and "started from" in whole.run.log("train"))
    if waits:  # Airflow does not tell such a task of the timeout.
        airflow.api("PATCH", f"pools/{name}", {"pool": name, "slots": 0, "include_deferred": False})
        assert airflow.terminate_worker(whole.run)
        whole.run.await_task("train", "scheduled")

    assert whole.run.wait() == "failed"
    eventually(lambda: not processes_of(whole.run.record["run_id"]))
    assert json.loads(airflow.lab.cli("collect", name, "--json").stdout)["checkpoint"]["step"] == 5


@pytest.mark.soak
def test_a_job_whose_model_file_is_deleted_stays_in_sight(airflow):
    run = Training(airflow, "deleted").start().running()
    run_id, job_id = run.record["run_id"], run.record["attempts"][0]["job_id"]

    (airflow.lab.configs / "models/deleted.yaml").unlink()
    eventually(lambda: airflow.parse_again() or time.sleep(5) or airflow.api("GET", "dags/deleted")["is_stale"], 180)

    assert job_id in airflow.lab.cli("runs", "deleted").stdout
    assert f"run 'trainflow cancel {run_id}'" in airflow.lab.cli("gc", "local", "--dry-run").stdout
    airflow.lab.cli("cancel", run_id)
    assert json.loads(airflow.lab.cli("collect", run_id, "--json").stdout)["checkpoint"]["step"] == 5
    assert processes_of(run_id) == []
