"""When Airflow itself fails or is told to stop. Only a real scheduler and triggerer show these."""

import json
import time
from pathlib import Path

import pytest

from tests.beds import eventually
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

    def assert_stopped_and_collected(self):
        assert self.run.wait() == "failed"
        record = eventually(lambda: (record := self.run.record)["collected"] and record)
        assert (record["state"], record["checkpoint"]["step"], processes_of(record["run_id"])) == ("cancelled", 5, [])


def test_a_worker_killed_around_submitting_and_a_lost_reply_to_sbatch_each_leave_one_job(airflow, slurm_bed):
    for moment in ("before", "after"):
        (airflow.lab.home / f"die-{moment}-crash_{moment}").touch()
    slurm_bed.lose_replies_to_sbatch()
    names = ("crash_before", "crash_after", "lost-reply")
    trainings = [Training(airflow, name, cluster="slurm") for name in names]
    for training in [training.start() for training in trainings]:
        run = training.running()
        training.finish(slurm_bed)
        assert (run.causes, list(airflow.lab.home.glob(f"die-*-{training.name}"))) == (["completed"], [])
        assert len(slurm_bed.ssh(f"squeue -h -t all -n {run.record['run_id']}-1 -o %i").split()) == 1
    assert "Socket timed out" in trainings[-1].run.log("train")


def test_the_same_job_outlives_a_killed_triggerer_a_killed_scheduler_and_a_broken_file(airflow):
    training = Training(airflow, "outage").start()
    run = training.running()

    airflow.lab.write("configs/models/outage.yaml", "command: [unclosed")
    airflow.kill_and_restart("triggerer")
    airflow.kill_and_restart("scheduler")
    eventually(lambda: airflow.api("GET", "dags/outage")["description"])
    training.finish()

    assert run.causes == ["completed"]
    assert [run.log("train").count(f"[rank 0] {line}") for line in ("started", "finished")] == [1, 1]


@pytest.mark.parametrize(("mode", "task"), [("deferred", None), ("running", "train")], ids=["dag run", "task"])
def test_marking_failed_stops_the_job_and_clearing_it_resumes(airflow, mode, task):
    training = Training(airflow, f"marked_{mode}", airflow={"deferrable": mode == "deferred"}).start()
    training.running(mode).mark_failed(task)
    training.assert_stopped_and_collected()

    training.run.clear("train")

    eventually(lambda: "started from [step-5]" in training.run.log("train"))
    training.finish()
    assert training.run.causes == ["cancelled", "completed"]


def test_marking_failed_on_kubernetes_leaves_no_object(airflow, own_namespace):
    training = Training(airflow, "marked_pod", cluster="k8s").start()
    training.running().mark_failed("train")
    training.assert_stopped_and_collected()
    eventually(lambda: not [item for item in own_namespace.objects() if "marked-pod" in item["metadata"]["name"]])


def test_clearing_a_running_task_leaves_one_job_and_clearing_a_finished_one_trains_nothing(airflow):
    training = Training(airflow, "cleared").start()
    run = training.running()
    for tries in (2, 3):
        run.clear("train")
        eventually(lambda tries=tries: airflow.api("GET", f"{run.path}/taskInstances/train")["try_number"] == tries)
        run.await_task("train", "deferred")
    training.finish()
    causes = run.causes
    assert set(causes[:-1]) <= {"cancelled"}

    run.clear("prepare")

    assert (run.wait(), run.causes, run.tasks["promote"]) == ("success", causes, "success")


def test_timeouts_stop_the_job_and_a_failure_notifies(airflow):
    notifier = {
        "notifier": "tests.airflow.extensions.FileNotifier",
        "args": {"path": str(note := airflow.lab.folder / "note")},
    }
    task = Training(airflow, "task_timeout", airflow={"execution_timeout": "30s", "notify": notifier})
    # Collecting so often keeps the task on its way to a worker, where Airflow would not tell it of the timeout.
    whole = Training(airflow, "run_timeout", collect_every="1s", airflow={"dagrun_timeout": "90s"})
    task.start(), whole.start()

    task.assert_stopped_and_collected()
    assert eventually(lambda: note.exists() and note.read_text()) == "task_timeout"

    assert whole.run.wait() == "failed"
    eventually(lambda: not processes_of(whole.run.record["run_id"]))
    assert json.loads(airflow.lab.cli("collect", "run_timeout", "--json").stdout)["checkpoint"]["step"] == 5


def test_a_job_whose_model_file_is_deleted_stays_in_sight(airflow):
    run = Training(airflow, "deleted").start().running()
    run_id, job_id = run.record["run_id"], run.record["attempts"][0]["job_id"]

    (airflow.lab.configs / "models/deleted.yaml").unlink()
    eventually(lambda: time.sleep(1) or airflow.api("GET", "dags/deleted")["is_stale"], 180)

    assert job_id in airflow.lab.cli("runs", "deleted").stdout
    assert f"run 'trainflow cancel {run_id}'" in airflow.lab.cli("gc", "local", "--dry-run").stdout
    airflow.lab.cli("cancel", run_id)
    assert json.loads(airflow.lab.cli("collect", run_id, "--json").stdout)["checkpoint"]["step"] == 5
    assert processes_of(run_id) == []
