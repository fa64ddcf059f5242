"""Looks at a folder as a run's checkpoints, through the real agent on this machine."""

import contextlib
import os
import sys

from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import choose, oldest_first
from trainflow.agent.protocol.layout import RunFolder
from trainflow.artifacts.search import goal_of, search_for
from trainflow.spec.keys.model import Model
from trainflow.transport.channel import LocalTransport
from trainflow.transport.remote import Remote


class Inspector:
    def __init__(self):
        self.host = Remote(LocalTransport(), sys.executable)

    def close(self):
        self.host.close()

    def inventory(self, folder, world_size=1, format="auto", finished=False, **keys):
        checkpoints = {"format": format, "path": str(folder), **keys.pop("checkpoints", {})}
        self.model = Model(
            command="true", checkpoints=checkpoints, resources={"processes_per_node": world_size}, **keys
        )
        return Inventory([self.host], RunFolder(f"{folder}-no-run"), search_for(self.model), finished=finished)

    def complete(self, folder, world_size=1, format="auto"):
        """The format and path of each complete checkpoint, oldest first."""
        found = oldest_first(self.inventory(folder, world_size, format).complete)
        return [(save.format, save.name) for save in found if save.wanted]

    def choice(self, folder, world_size=1, **keys):
        """The names of the newest resume point and of the result."""
        inventory = self.inventory(folder, world_size, **keys)
        choice = choose(inventory.saves, goal_of(self.model))
        return choice.newest and choice.newest.name, choice.result and choice.result.name

    def assert_needs_every_byte(self, folder, name, world_size=1):
        """However the file `name` of the newest checkpoint is cut, that one is no longer complete."""
        *earlier, _ = self.complete(folder, world_size)
        size = (folder / name).stat().st_size
        for length in sorted({0, 1, 2, 8, size - 22, size - 1, *range(0, size, size // 23 + 1)} & {*range(size)}):
            with cut(folder / name, length):
                assert self.complete(folder, world_size) == earlier, f"{name} cut to {length} of {size} bytes"


@contextlib.contextmanager
def cut(path, length):
    """As a writer that died leaves it: short, and not yet made read-only."""
    whole, status = path.read_bytes(), path.stat()
    path.chmod(0o644)
    path.write_bytes(whole[:length])
    try:
        yield
    finally:
        path.write_bytes(whole)
        path.chmod(status.st_mode)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def without(path):
    hidden = path.rename(path.with_name("unrelated"))
    try:
        yield
    finally:
        hidden.rename(path)
