"""2,000 Slurm jobs, watched by one real triggerer and then all stopped at once.

The launch operator submits the first of them. Starting a worker for each of the others would take an hour, so sbatch
queues them, and their tasks are deferred in Airflow's database with a copy of a real trigger.
"""

import asyncio
import re
import statistics
import sys
import time
from collections import Counter

import psutil
from airflow.triggers.base import BaseTrigger, TriggerEvent

from benchmarks.measure import laboratory, report, timed
from tests.airflow.deployment import deployed
from tests.beds import eventually, output_of
from tests.beds.slurm import SlurmBed

JOBS, LAUNCHED, IN_A_RUN = 2000, 20, 99
SECONDS = 60
DAGS = f"""
from airflow.sdk import DAG, BaseOperator
from benchmarks.triggerer import LagProbe
from trainflow.airflow import LaunchTrainingOperator

with DAG("jobs", max_active_tasks={LAUNCHED}):
    for index in range({LAUNCHED}):
        keys = {{"cluster": "target", "command": "sleep 3600", "resources": {{"cpus_per_process": 8}}}}
        LaunchTrainingOperator(task_id=f"job{{index}}", model=f"job{{index}}", **keys)

with DAG("copies", max_active_runs={JOBS}):
    for index in range({IN_A_RUN}):
        LaunchTrainingOperator(task_id=f"job{{index}}", command="true", pool="closed")

class Probe(BaseOperator):
    def execute(self, context):
        self.defer(trigger=LagProbe(), method_name="done")

    def done(self, context, event):
        return event

with DAG("probe"):
    Probe(task_id="probe")
"""


class LagProbe(BaseTrigger):
    """Someone else's trigger in the same event loop.

    Fires with its longest wait, the CPU time that the triggerer used in it, and the 99th percentile of its waits.
    """

    def serialize(self):
        return "benchmarks.triggerer.LagProbe", {}

    async def run(self):
        waits, end = [], time.monotonic() + SECONDS
        while (now := time.monotonic()) < end:
            used = time.process_time()
            await asyncio.sleep(0.01)
            waits.append((time.monotonic() - now - 0.01, time.process_time() - used))
        yield TriggerEvent([*max(waits), statistics.quantiles([wait for wait, _ in waits], n=100)[-1]])


def defer_the_copies():
    """In a process with Airflow's settings."""
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.trigger import Trigger
    from airflow.utils.session import create_session
    from sqlalchemy import select

    from trainflow.airflow.trigger import TrainingTrigger
    from trainflow.runs.attempts.watch import Watch

    with create_session() as session:
        real = session.scalars(select(Trigger)).first().kwargs
        watch = Watch.from_json(real["watch"])
        for index, task in enumerate(session.scalars(select(TaskInstance).where(TaskInstance.dag_id == "copies"))):
            folder = f"{watch.cluster.root}/runs/copy-{index}"
            job = watch.job.model_copy(update={"name": f"copy-{index}", "path": f"{folder}/attempts/1", "id": None})
            copy = watch.model_copy(update={"job": job, "owner_file": f"{folder}/owner", "submitted_at": time.time()})
            session.add(trigger := Trigger.from_object(TrainingTrigger(copy.model_dump_json(), real["resume"])))
            session.flush()
            task.state, task.trigger_id, task.next_method = "deferred", trigger.id, "execute_complete"


def add_copies(airflow, bed, root):
    airflow.api("POST", "pools", {"name": "closed", "slots": 0})
    runs = [airflow.trigger("copies") for _ in range((JOBS - LAUNCHED) // IN_A_RUN)]
    waiting = "dags/copies/dagRuns/~/taskInstances?state=scheduled&limit=1"
    eventually(lambda: time.sleep(2) or airflow.api("GET", waiting)["total_entries"] == JOBS - LAUNCHED, 300)
    folder = f"{root}/runs/copy-$i/attempts/1"
    submit = (
        f"mkdir -p {folder}; echo -n - >{folder}/slurm-clusters; sbatch -Q -J copy-$i -b tomorrow --wrap 'sleep 3600'"
    )
    bed.ssh(f"for i in $(seq 0 {JOBS - LAUNCHED - 1}); do {submit}; done")
    program = "from benchmarks.triggerer import defer_the_copies; defer_the_copies()"
    output_of(sys.executable, "-c", program, env=airflow.services.env)
    return runs


def squeue_calls(bed):
    """As slurmctld counts them."""
    return int(re.search(r"REQUEST_JOB_USER_INFO .*? count:(\d+)", bed.ssh("sdiag"))[1])


def is_watched(log):
    return "is waiting" in log.read_text()


def main():
    bed = SlurmBed()

    def queue():
        time.sleep(1)
        return Counter(bed.ssh("squeue -h -o %T").split())

    with laboratory() as lab:
        root, capacity = lab.cluster(bed.slurm(), bed.connection)["root"], {"AIRFLOW__TRIGGERER__CAPACITY": "2500"}
        with deployed(lab, lab.write("dags/jobs.py", DAGS).parent, **capacity) as airflow:
            run = airflow.trigger("jobs")
            deferred = f"{run.path}/taskInstances?state=deferred&limit=1"
            eventually(lambda: time.sleep(5) or airflow.api("GET", deferred)["total_entries"] == LAUNCHED, 600)
            runs = [run, *add_copies(airflow, bed, root)]
            logs = airflow.lab.home / "airflow/logs/dag_id=copies"
            eventually(lambda: time.sleep(5) or sum(map(is_watched, logs.rglob("*.log"))) == JOBS - LAUNCHED, 600)
            states = queue()
            assert states.total() == JOBS

            probe = airflow.trigger("probe")
            probe.await_task("probe", "deferred")
            triggerer = psutil.Process(airflow.services.running["triggerer"].pid)
            family = [triggerer, *triggerer.children(recursive=True)]
            before = squeue_calls(bed), sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(SECONDS)
            after = squeue_calls(bed), sum(sum(process.cpu_times()[:2]) for process in family)
            connections = sum(process.name() == "ssh" for process in triggerer.children(recursive=True))
            assert probe.wait() == "success"
            found = airflow.api("GET", f"{probe.path}/taskInstances/probe/xcomEntries/return_value")["value"]
            longest, used, usual = (f"{seconds * 1000:.0f} ms" for seconds in found)
            report(
                f"One triggerer, {states['RUNNING']} running and {states['PENDING']} queued Slurm jobs, {SECONDS} s",
                f"{connections} connection, {after[0] - before[0]} squeue calls, "
                f"{(after[1] - before[1]) / SECONDS:.0%} of a core; "
                f"its loop is held for {longest} at most ({used} on a CPU), and {usual} at the 99th percentile",
            )

            seconds = timed(lambda: ([each.mark_failed() for each in runs], eventually(lambda: not queue(), 900)))
            report(f"Marking all {JOBS} failed", f"Slurm's queue is empty after {seconds:.0f} s")
