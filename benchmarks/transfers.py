"""Staging and collecting over SSH, beside rsync at its best ordinary settings. Both open new connections each time."""

import contextlib
import hashlib
import os
import random
import re
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import ROUNDS, compare, laboratory, report, timed
from tests.beds import output_of
from tests.beds.latency import delayed
from tests.beds.slurm import SlurmBed
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.artifacts.checkpoints import fetch
from trainflow.artifacts.search import search_for
from trainflow.backends import close_backends
from trainflow.runs.steps.stage import Stager

MIB = 1 << 20
FOUR = ("n1", "n2", "n3", "login")


def write_large(path, mebibytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    block = os.urandom(MIB)
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(os.urandom(64) + block[64:])


def write_small(folder, count):
    paths = [folder / f"{index // 100:04}" / f"{index}.bin" for index in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(10_000))
    return paths


def drop_from_memory(paths):
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rsync(source, target, *options):
    """With trainflow's cipher. Whole files are faster than deltas here, and the data does not compress."""
    shell = f"ssh -T -c aes128-gcm@openssh.com -F {SlurmBed().ssh_config}"
    output_of("rsync", "-a", "--whole-file", "--inplace", *options, "-e", shell, source, target)


class Race:
    """The two contenders, for hosts with a disk each."""

    def __init__(self, lab, hosts):
        self.lab, self.bed, self.hosts = lab, SlurmBed(), hosts
        self.root = lab.cluster(self.bed.hosts(hosts=list(hosts)), self.bed.connection)["root"]

    def clear(self):
        for host in self.hosts:
            shutil.rmtree(self.bed.path(self.root, host), ignore_errors=True)

    def ours(self, name):
        config = self.lab.resolve(command="true", data={"d": f"../../{name}"}, resources={"nodes": len(self.hosts)})
        stager = Stager(config, self.lab.credentials, pins=f"{self.root}/pins")
        os.sync()
        return timed(lambda: (stager.data({}), close_backends()))

    def theirs(self, name):
        def to(host):
            rsync(f"{self.lab.folder}/{name}/", f"{host}:{self.root}/rsync/", "--mkpath")

        os.sync()
        with ThreadPoolExecutor() as pool:
            return timed(lambda: list(pool.map(to, self.hosts)))

    def afresh(self, contender, name, cold=()):
        self.clear()
        drop_from_memory(cold)
        return contender(name)

    def first(self, label, name, target, rounds=ROUNDS, cold=()):
        contenders = (lambda each=each: self.afresh(each, name, cold) for each in (self.ours, self.theirs))
        return compare(label, *contenders, target, rounds=rounds)

    def again(self, paths):
        def changed(contender, other):
            for path in random.sample(paths, len(paths) // 100):
                path.write_bytes(os.urandom(10_000))
                # rsync compares whole seconds, and must not be let off a change.
                os.utime(path, (when := random.randrange(10**9), when))
            return [contender("small"), other("small")][0]

        self.ours("small"), self.theirs("small")
        compare(
            "Staging those again, unchanged", lambda: self.ours("small"), lambda: self.theirs("small"), 1.0, rounds=7
        )
        both = lambda: changed(self.ours, self.theirs), lambda: changed(self.theirs, self.ours)
        compare("Staging those again, 1% changed", *both, 1.0, rounds=7)

    def collecting(self, label, target, rounds=ROUNDS):
        """The store syncs each file to its disk, which rsync does not."""
        run, host = self.lab.stage(command="true", checkpoints={"pattern": "step-{step}"}), self.hosts[0]
        for shard in range(8):
            write_large(self.bed.path(f"{run.workspace().folder.output}/step-1/shard-{shard}", host), 128)

        def collect():
            remotes, folder = run.workspace().backend.remotes(), run.workspace().folder
            inventory = Inventory(remotes, folder, search_for(run.config.model))
            fetch(inventory, inventory.complete[0], run.store, "collected", live=False)
            close_backends()

        def afresh(contender):
            run.store.remove("collected")
            close_backends()
            os.sync()
            return timed(contender)

        def theirs():
            rsync(f"{host}:{run.workspace().folder.output}/", run.store.url("collected"))

        compare(label, lambda: afresh(collect), lambda: afresh(theirs), target, rounds=rounds)


@contextlib.contextmanager
def race(lab, *hosts):
    try:
        yield (started := Race(lab, hosts))
    finally:
        started.clear()


def floor():
    """What one GiB costs in SHA-256 and in the cipher, each at both ends, if the cores share that evenly."""
    block = os.urandom(MIB)
    sha256 = statistics.median(timed(lambda: [hashlib.sha256(block) for _ in range(1024)]) for _ in range(3))
    speed = output_of("openssl", "speed", "-seconds", "1", "-bytes", "32768", "-evp", "aes-128-gcm")
    cipher = 1024 * MIB / (1000 * float(re.findall(r"([\d.]+)k", speed)[-1]))
    cores = len(os.sched_getaffinity(0))
    report(
        "The floor for 1 GiB to one host",
        f"SHA-256 {sha256:.2f} s and AES-GCM {cipher:.2f} s at each end: {2 * (sha256 + cipher) / cores:.2f} s on "
        f"{cores} cores, with no copying",
    )


def main():
    floor()
    with laboratory() as lab:
        write_large(lab.folder / "large/file", 1024)
        with race(lab, "n1") as near:
            ours, theirs = near.first("Staging one 1 GiB file", "large", 1.0, rounds=5)
            near.collecting("Collecting 1 GiB in 8 shards", 1.0, rounds=5)
            paths = write_small(lab.folder / "small", 10_000)
            near.first("Staging 10,000 files of 10 KB", "small", 0.8, rounds=5)
            near.again(paths)
            near.first("Staging 10,000 files that are not in memory", "small", 0.8, rounds=5, cold=paths)
            write_small(lab.folder / "many", 100_000)
            near.first("Staging 100,000 files of 10 KB", "many", 0.8)
            shutil.rmtree(lab.folder / "many")
            write_large(lab.folder / "huge/file", 10_240)
            ours_10, theirs_10 = near.first("Staging one 10 GiB file", "huge", None)
            compare("Its time over that of 1 GiB", lambda: ours_10 / ours, lambda: theirs_10 / theirs, 1.0, "times", 1)
            shutil.rmtree(lab.folder / "huge")
        with race(lab, *FOUR) as four:
            four.first("Staging 1 GiB to 4 hosts", "large", 0.5)
        with delayed(SlurmBed(), FOUR, 0.05):
            with race(lab, "n1") as far:
                far.first("Staging 1 GiB over 50 ms", "large", 0.5)
                far.collecting("Collecting 1 GiB over 50 ms", 0.5)
            with race(lab, *FOUR) as four:
                four.first("Staging 1 GiB to 4 hosts over 50 ms", "large", 0.5)
