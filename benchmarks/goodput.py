"""Goodput when every job waits a minute in the queue, with restarts in place and without, and what it projects to."""

import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.faults import model
from benchmarks.measure import laboratory, report
from tests.beds import WITH_THIS_PYTHON, eventually
from tests.beds.slurm import SlurmBed
from tests.lab import Lab, rank_processes, variables_of
from trainflow.agent import processes

FAULTS = 4
SECONDS_TO_A_FAULT = 60
STEPS = 7000
BETWEEN_FAILURES = 54 * 86400 / 419
"""Llama 3's unexpected interruptions on 16,384 GPUs (arXiv:2407.21783)."""


def suffer(folder, in_place):
    with SlurmBed.temporary(folder.name) as bed:
        lab = Lab(folder)
        lab.cluster(bed.slurm(setup=WITH_THIS_PYTHON, slurm={"begin": "now+60"}), bed.connection, folder.name)
        run, result = lab.start(resources={"nodes": 2}, **model(STEPS, 0.04, in_place=in_place))

        def rank_in(attempt):
            time.sleep(1)
            pids = rank_processes(run.id, attempt % 2)
            return [pid for pid in pids if variables_of(pid).get("TRAINFLOW_ATTEMPT") == str(attempt)]

        for attempt in range(1, FAULTS + 1):
            eventually(lambda attempt=attempt: rank_in(attempt), 300)
            time.sleep(SECONDS_TO_A_FAULT)
            processes.send(rank_in(attempt), signal.SIGKILL)
        record = result.result()
    assert [attempt.cause for attempt in record.attempts] == ["killed"] * FAULTS + ["completed"]
    return record


def projected(outage, between_saves):
    """A failure costs the outage, and on average half of the time between two saves."""
    return 1 - (outage + between_saves / 2) / BETWEEN_FAILURES


def main():
    with laboratory() as base, ThreadPoolExecutor() as pool:
        records = pool.map(suffer, (base.folder / "in-place", base.folder / "resubmitting"), (True, False))
        for label, record in zip(("In place", "Resubmitting"), records, strict=True):
            gaps = (after.times["stepped"] - before.times["failed"] for before, after in pairwise(record.attempts))
            outage = statistics.median(gaps)
            report(label, f"{record.goodput}; {outage:.1f} s from a fault to the next step")
            for extra in (0, 120):
                shares = (f"{projected(outage + extra, 60 * minutes):.1%} at {minutes}" for minutes in (1, 5, 10, 30))
                report(f"{label}, 16,384 GPUs, {extra} s more to start", f"{', '.join(shares)} minutes between saves")
