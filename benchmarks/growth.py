"""What happens at ten times the size, with 1,024 nodes and with a 1 GiB log."""

import json
import logging
import multiprocessing
import re
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import ROUNDS, laboratory, report, timed
from benchmarks.transfers import write_large, write_small
from tests.beds import REPOSITORY
from tests.beds.slurm import SlurmBed
from trainflow.agent.serve.attempts import poll
from trainflow.events import log
from trainflow.runs.steps.stage import Stager


def peak_megabytes(pid="self"):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def median_time(work):
    return statistics.median(timed(work) for _ in range(ROUNDS))


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def stage(lab, name):
    stager = Stager(lab.resolve(command="true", data={"d": f"../../{name}"}), lab.credentials)
    before = peak_megabytes()
    stager.data({})
    return peak_megabytes() - before


def memory(lab, bed):
    root = lab.cluster(bed.hosts(shared=True, hosts=["n1"]), bed.connection)["root"]
    for label, write in (
        ("one 10 GiB file", lambda to: write_large(to / "file", 10_240)),
        ("100,000 files", lambda to: write_small(to, 100_000)),
    ):
        write(lab.folder / "data")
        report(f"Staging {label}", f"{in_own_process(stage, lab, 'data'):.0f} MB more memory")
        for folder in (lab.folder / "data", bed.path(root)):
            shutil.rmtree(folder)


def wide_plan(lab, bed):
    lab.cluster(bed.slurm(), bed.connection)
    lab.model(
        command="python train.py",
        resources={"nodes": 1024, "processes_per_node": 8},
        code=str(REPOSITORY / "examples/digits"),
    )
    report(
        "trainflow plan --json, 1,024 nodes of 8 ranks",
        f"{median_time(lambda: lab.cli('plan', 'model', '--json')):.2f} s",
    )
    shipped = {"TRAINFLOW_CONFIGS": str(REPOSITORY / "configs")}
    for argv in (("validate",), ("plan", "digits")):
        report(
            f"trainflow {' '.join(argv)}, on the shipped files",
            f"{median_time(lambda argv=argv: lab.cli(*argv, **shipped)):.2f} s",
        )


def bytes_per_poll(lab):
    sizes = []
    for ranks in (2, 200):
        run, result = lab.start(command="echo up; sleep 4", resources={"processes_per_node": ranks})
        lab.await_output("up", run, ranks)
        workspace = run.workspace()
        answer = workspace.backend.remotes()[0].call(poll, workspace.folder.attempt(1).path, len(lab.output(run)))
        sizes.append(len(json.dumps(answer)))
        result.result()
    report("One poll's answer, beyond new output", f"{sizes[0]} bytes with 2 ranks, {sizes[1]} with 200")


def flood(lab, mebibytes):
    class Counter(logging.Handler):
        lines = 0

        def emit(self, record):
            Counter.lines += record.getMessage().count("[rank 0] ")

    log.addHandler(Counter())
    log.setLevel(logging.INFO)
    lines, before = mebibytes * 8192, peak_megabytes()
    command = f"yes {'x' * 127} | head -n {lines} || true; grep VmHWM /proc/$PPID/status >{lab.folder}/agent"
    assert lab.train(command=command).state == "succeeded"
    assert Counter.lines == lines
    shutil.rmtree(lab.home)
    return peak_megabytes() - before, int((lab.folder / "agent").read_text().split()[1]) / 1000


def main():
    bed = SlurmBed()
    with laboratory() as lab:
        wide_plan(lab, bed)
        memory(lab, bed)
        lab.default_cluster = "local"
        (small, _), (large, agent) = (in_own_process(flood, lab, size) for size in (100, 1024))
        report(
            "Relaying a 1 GiB log, every line",
            f"{large:.0f} MB more memory ({small:.0f} MB for 100 MiB); the agent peaks at {agent:.0f} MB",
        )
        bytes_per_poll(lab)  # Last, since a lab that has started a run cannot go to another process.
