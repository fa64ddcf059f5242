"""Cuts SSH, slurmctld and the Kubernetes API for minutes each, under a real Airflow, while jobs count seconds."""

import contextlib
import dataclasses
import re
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import laboratory, report
from tests.airflow.deployment import deployed
from tests.beds import eventually
from tests.beds.kubernetes import KubernetesBed
from tests.beds.slurm import SlurmBed

SECONDS = 180
LINES = SECONDS + 30


@contextlib.contextmanager
def without_slurmctld(bed):
    bed.on("login", "sh", "-c", "kill $(cat /run/slurmctld.pid)")
    yield
    bed.on("login", "slurmctld")


def suffer(airflow, name, outage, complaint):
    run = airflow.trigger(name)
    eventually(lambda: "[rank 1] line 2" in run.log("train"), 180)
    with outage:
        time.sleep(SECONDS)
    assert (run.wait(), run.causes) == ("success", ["completed"])
    assert re.findall(r"\[rank 1\] line (\d+)", run.log("train")) == [str(number + 1) for number in range(LINES)]
    assert re.search(f"{complaint}.*so waiting", run.log("train"))
    report(f"{name} cut for {SECONDS} s", f"one attempt, completed; all {LINES} lines in the task's log, once each")


def main():
    with (
        laboratory() as lab,
        SlurmBed.temporary("hosts") as hosts,
        SlurmBed.temporary("slurmctld") as slurm,
        KubernetesBed().namespace() as namespace,
    ):
        own = dataclasses.replace(hosts.connection, id="hosts")
        lab.cluster(hosts.hosts(connection=own.id), own, name="SSH")
        lab.cluster(slurm.slurm(), slurm.connection, name="slurmctld")
        lab.cluster(namespace.cluster(), namespace.connection, name="Kubernetes")
        cases = [
            ("SSH", hosts.unplugged("client"), "cannot reach n1"),
            ("slurmctld", without_slurmctld(slurm), "Slurm does not answer"),
            ("Kubernetes", namespace.cut_off(), "reach Kubernetes"),
        ]
        command = f"for i in $(seq {LINES}); do echo line $i; sleep 1; done"
        for name, *_ in cases:
            lab.model(name, cluster=name, command=command, resources={"nodes": 2})
        with deployed(lab) as airflow, ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(lambda case: suffer(airflow, *case), cases))
