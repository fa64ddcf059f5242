"""200 Slurm jobs, each submitted by the launch operator and watched by one real triggerer, then all stopped at once."""

import asyncio
import re
import time
from collections import Counter

import psutil
from airflow.triggers.base import BaseTrigger, TriggerEvent

from benchmarks.measure import laboratory, report, timed
from tests.airflow.deployment import deployed
from tests.beds import eventually
from tests.beds.slurm import SlurmBed

JOBS = 200
SECONDS = 60
DAGS = f"""
from airflow.sdk import DAG, BaseOperator
from benchmarks.triggerer import LagProbe
from trainflow.airflow import LaunchTrainingOperator

with DAG("jobs", max_active_tasks={JOBS}):
    for index in range({JOBS}):
        keys = {{"cluster": "target", "command": "sleep 3600", "resources": {{"cpus_per_process": 8}}}}
        LaunchTrainingOperator(task_id=f"job{{index}}", model=f"job{{index}}", **keys)

class Probe(BaseOperator):
    def execute(self, context):
        self.defer(trigger=LagProbe(), method_name="done")

    def done(self, context, event):
        return event

with DAG("probe"):
    Probe(task_id="probe")
"""


class LagProbe(BaseTrigger):
    """Someone else's trigger in the same event loop. Fires with the longest that it was kept waiting."""

    def serialize(self):
        return "benchmarks.triggerer.LagProbe", {}

    async def run(self):
        longest, end = 0, time.monotonic() + SECONDS
        while (now := time.monotonic()) < end:
            await asyncio.sleep(0.01)
            longest = max(longest, time.monotonic() - now - 0.01)
        yield TriggerEvent(longest)


def squeue_calls(bed):
    """As slurmctld counts them."""
    return int(re.search(r"REQUEST_JOB_USER_INFO .*? count:(\d+)", bed.ssh("sdiag"))[1])


def main():
    bed = SlurmBed()

    def queue():
        time.sleep(1)
        return Counter(bed.ssh("squeue -h -o %T").split())

    with laboratory() as lab:
        lab.cluster(bed.slurm(), bed.connection)
        with deployed(lab, lab.write("dags/jobs.py", DAGS).parent) as airflow:
            run = airflow.trigger("jobs")
            deferred = f"{run.path}/taskInstances?state=deferred&limit=1"
            eventually(lambda: time.sleep(5) or airflow.api("GET", deferred)["total_entries"] == JOBS, 1800)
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
            lag = airflow.api("GET", f"{probe.path}/taskInstances/probe/xcomEntries/return_value")["value"]
            report(
                f"One triggerer, {states['RUNNING']} running and {states['PENDING']} queued Slurm jobs, {SECONDS} s",
                f"{connections} connection, {after[0] - before[0]} squeue calls, "
                f"{(after[1] - before[1]) / SECONDS:.0%} of a core; "
                f"its loop is held for {float(lag) * 1000:.0f} ms at most",
            )

            airflow.api("PATCH", run.path, {"state": "failed"})
            seconds = timed(lambda: eventually(lambda: not queue(), 180, "an empty queue"))
            report(f"Marking all {JOBS} failed", f"Slurm's queue is empty after {seconds:.0f} s")
