"""Staging a million files over SSH: its time beside that of a tenth, and the memory at both ends.

It is done in memory as well as on the disk, which itself slows down as it fills with files.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.growth import in_own_process, peak_megabytes
from benchmarks.measure import laboratory, report, timed
from tests.beds.slurm import SlurmBed
from trainflow.runs.steps.stage import Stager


def write_files(folder, first, last):
    for index in range(first, last):
        if not index % 1000:
            (folder / f"class-{index // 1000:04}").mkdir(parents=True)
        with open(f"{folder}/class-{index // 1000:04}/image-{index:08}.jpeg", "wb") as file:
            file.write(os.urandom(100))


def stage(lab, data):
    """The seconds, and the peak megabytes of this whole process and of the agent."""
    stager = Stager(lab.resolve(command="true", data={"d": str(data)}), lab.credentials)
    seconds = timed(lambda: stager.data({}))
    agent = stager.remotes()[0].run("sh", "-c", "grep VmHWM /proc/$PPID/status").out
    return seconds, peak_megabytes(), int(agent.split()[1]) / 1000


def under(top, **keys):
    bed, written = SlurmBed(), 0
    with laboratory() as lab, tempfile.TemporaryDirectory(dir=top) as folder:
        root, data = lab.cluster(bed.hosts(shared=True, hosts=["n1"], **keys), bed.connection)["root"], Path(folder)
        for count in (100_000, 1_000_000):
            write_files(data, written, written := count)
            for label in ("first", "again, with one changed")[: 1 + (count > 100_000)]:
                os.sync()
                seconds, worker, agent = in_own_process(stage, lab, data)
                cost = f"{seconds:.0f} s, {1e6 * seconds / count:.0f} µs a file"
                memory = f"worker {worker:.0f} MB, agent {agent:.0f} MB"
                report(f"Staging {count:,} files in {top}, {label}", f"{cost}; {memory}")
                (data / "class-0000/image-00000000.jpeg").write_text("changed")
            bed.on("n1", "rm", "-rf", root)


def main():
    under("/dev/shm", root="/dev/shm/million")
    under("/var/tmp")
