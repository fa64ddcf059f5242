"""Cuts SSH, slurmctld and the Kubernetes API for minutes each, while a job prints a numbered line every second."""

import contextlib
import logging
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import laboratory, report
from tests.beds import KubernetesBed, SlurmBed, eventually
from tests.lab import Lab
from trainflow.events import log

SECONDS = 180
LINES = SECONDS + 30


class Transcript(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


@contextlib.contextmanager
def without_slurmctld(bed):
    bed.on("login", "sh", "-c", "kill $(cat /run/slurmctld.pid)")
    yield
    bed.on("login", "slurmctld")


def main():
    log.addHandler(transcript := Transcript())
    log.setLevel(logging.INFO)
    with (
        laboratory() as base,
        SlurmBed.temporary(f"hosts-{os.getpid()}") as hosts,
        SlurmBed.temporary(f"slurm-{os.getpid()}") as slurm,
        KubernetesBed().namespace() as namespace,
    ):
        cases = {
            "SSH": (hosts.hosts(), hosts.connection, hosts.unplugged("client"), "cannot reach n1"),
            "slurmctld": (slurm.slurm(), slurm.connection, without_slurmctld(slurm), "Slurm does not answer"),
            "Kubernetes": (namespace.cluster(), namespace.connection, namespace.bed.cut_off(), "reach Kubernetes"),
        }

        def suffer(name):
            keys, connection, outage, complaint = cases[name]
            (lab := Lab(base.folder / name)).cluster(keys, connection)
            command = f"for i in $(seq {LINES}); do echo {name} $i; sleep 1; done"
            _, result = lab.start(command=command, resources={"nodes": 2})
            eventually(lambda: f"{name} 2\n" in transcript.text)
            with outage:
                time.sleep(SECONDS)
            causes = [attempt.cause for attempt in result.result(300).attempts]
            shown = re.findall(rf"\[rank 1\] {name} (\d+)", transcript.text)
            assert (causes, shown) == (["completed"], [str(number + 1) for number in range(LINES)])
            assert re.search(f"{complaint}.*so waiting", transcript.text)
            report(f"{name} cut for {SECONDS} s", f"one attempt, completed; all {LINES} lines shown, once each")

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(suffer, cases))
