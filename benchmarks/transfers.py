"""Staging and collecting over SSH, beside `rsync -a`. Both open a new connection each time."""

import os
import random
import shutil

from benchmarks.measure import compare, laboratory, timed
from tests.beds import output_of
from tests.beds.slurm import SlurmBed
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.artifacts.checkpoints import fetch
from trainflow.artifacts.search import search_for
from trainflow.backends import close_backends
from trainflow.runs.steps.stage import Stager

MIB = 1 << 20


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


def rsync(source, target):
    os.sync()
    return timed(lambda: output_of("rsync", "-a", "-e", f"ssh -F {SlurmBed().ssh_config}", source, target))


def main():
    bed = SlurmBed()
    with laboratory() as lab:
        root = lab.cluster(bed.hosts(shared=True, hosts=["n1"]), bed.connection)["root"]
        mirror = f"{root}-rsync"
        write_large(lab.folder / "large/file", 1024)
        small = write_small(lab.folder / "small", 10_000)

        def ours(name):
            stager = Stager(
                lab.resolve(command="true", data={"d": f"../../{name}"}), lab.credentials, pins=f"{root}/pins"
            )
            close_backends()
            os.sync()
            return timed(lambda: stager.data({}))

        def theirs(name):
            return rsync(f"{lab.folder}/{name}/", f"n1:{mirror}/")

        def afresh(folder, contender, name):
            shutil.rmtree(bed.path(folder), ignore_errors=True)
            return contender(name)

        def changed(contender, other):
            for path in random.sample(small, 100):
                path.write_bytes(os.urandom(10_000))
                # rsync compares whole seconds, and must not be let off a change.
                os.utime(path, (when := random.randrange(10**9), when))
            seconds = contender("small")
            other("small")
            return seconds

        for name, label in (("large", "one 1 GiB file"), ("small", "10,000 files of 10 KB")):
            compare(
                f"First staging: {label}",
                lambda n=name: afresh(root, ours, n),
                lambda n=name: afresh(mirror, theirs, n),
                1.0,
            )
        compare("Staging those again, unchanged", lambda: ours("small"), lambda: theirs("small"), 1.0, rounds=7)
        compare(
            "Staging those again, 1% changed",
            lambda: changed(ours, theirs),
            lambda: changed(theirs, ours),
            1.0,
            rounds=5,
        )

        run = lab.stage(command="true", checkpoints={"pattern": "step-{step}"})
        for shard in range(8):
            write_large(bed.path(f"{run.workspace().folder.output}/step-1/shard-{shard}"), 128)

        def collect():
            inventory = Inventory(
                run.workspace().backend.remotes(), run.workspace().folder, search_for(run.config.model)
            )
            fetch(inventory, inventory.complete[0], run.store, "collected", live=False)

        def our_collection():
            run.store.remove("collected")
            close_backends()
            os.sync()
            return timed(collect)

        def their_collection():
            shutil.rmtree(lab.folder / "collected", ignore_errors=True)
            return rsync(f"n1:{run.workspace().folder.output}/", lab.folder / "collected")

        compare("Collecting 1 GiB in 8 shards", our_collection, their_collection, 1.0)
        for folder in (root, mirror):
            shutil.rmtree(bed.path(folder))
