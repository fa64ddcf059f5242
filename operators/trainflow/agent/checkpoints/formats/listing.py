"""The input of recognition, a `Listing` of files, and its output, a `Found` for each save."""

from __future__ import annotations

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Iterable, Mapping, Tuple

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.formats.names import Role
from trainflow.agent.checkpoints.reading.written import BULK
from trainflow.agent.protocol.replies import Probe, Stamp

Order = Tuple[int, float]
"""The attempt that made a save, and the seconds from its start."""

_FEW = 6
_STATE_SUFFIX = re.compile(r"\.(pt|pth|pth\.tar|ckpt|safetensors|keras|distcp|nemo|weights\.h5)$")
_STATE_NAME = re.compile(r"(^|/)((pytorch|adapter|diffusion|optimizer|scheduler)[^/]*\.bin|flax_model[^/]*\.msgpack)$")


@dataclass(frozen=True)
class Found:
    """The files that one save wrote."""

    format: str
    path: str
    """What a program is given: a folder, a file, or TensorFlow's prefix. Relative to the listed folder, as `files`."""
    files: tuple[str, ...]
    step: int | None = None
    epoch: int | None = None
    """Set where steps start again in each epoch."""
    flaw: str | None = None
    doubt: str | None = None
    """Why it looks half written, which counts as a flaw unless the program ended cleanly."""
    pointer: tuple[str, str] | None = None
    """The file through which the framework finds its newest checkpoint, and what it must say to name this one."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pointers that are copies of one of `files`: the pointer's path, and that file's."""
    is_folder: bool = False
    """It consists of everything under `path`."""
    formats: frozenset[str] = frozenset()
    """Other matching values of `checkpoints.format`: `deepspeed` matches a Trainer's folder that holds its files."""
    committed: bool = False
    """It has a marker that is written last, so it need not be compared with earlier saves."""
    role: Role = "state"
    series: str | None = None
    """Equal for saves of which a later one replaces an earlier one."""
    order: Order = (0, 0)
    wanted: bool = True
    """It is in the format or layout that the model asks for."""


class Listing:
    def __init__(
        self, stamps: Mapping[str, Stamp], probed: Mapping[str, Probe], world_size: int | None, format: str = "auto"
    ) -> None:
        self.stamps = stamps
        self.probed = dict(probed)
        self.world_size = world_size
        self.format = format
        self.unassigned = set(stamps)
        self._sorted = sorted(stamps)
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in stamps:
            below = path
            while below:
                below, name = posixpath.split(below)
                if name in self._children[below]:
                    break
                self._children[below].add(name)

    def probe(self, path: str) -> Probe:
        return self.probed.get(path) or Probe()

    def children(self, folder: str) -> set[str]:
        """The names of the files and folders directly inside."""
        return self._children.get(folder, set())

    def alike(self, folder: str) -> list[str]:
        """The folders beside this one whose names differ from its own only in numbers. The highest few."""
        return [other for other in self._by_name[_masked_name(folder)] if other != folder]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = defaultdict(list)
        for folder in sorted(self._children, key=names.numbers, reverse=True):
            group = groups[_masked_name(folder)]
            if len(group) < _FEW:
                group.append(folder)
        return groups

    def under(self, folder: str) -> list[str]:
        if not folder:
            return self._sorted
        # "0" is the character after "/".
        return self._sorted[bisect_left(self._sorted, f"{folder}/") : bisect_left(self._sorted, f"{folder}0")]

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for path in sorted(self.unassigned) if (match := re.search(pattern, path))]

    def holds_state(self, path: str) -> bool:
        """Whether a file holds weights or other training state."""
        probe = self.probe(path)
        if probe.kind == "pointer" or path.endswith("training_args.bin"):
            return False
        if re.search(r"\.(h5|hdf5)$", path) and (names.suggests_training(path) or names.names_a_purpose(path)):
            return True
        return probe.kind == "torch" or bool(_STATE_SUFFIX.search(path) or _STATE_NAME.search(path))

    def order(self, files: Iterable[str]) -> Order:
        """When the last of the files that matter was written. A report added to a save later does not make it newer."""
        stamps = [(self.holds_state(path), not BULK.search(path), self.stamps[path]) for path in files]
        return max((state, plain, stamp.attempt, stamp.seconds) for state, plain, stamp in stamps)[2:]

    def size(self, files: Iterable[str]) -> int:
        return sum(self.stamps[path].size for path in files)

    def number_in(self, pointer: str) -> int:
        """The step that a pointer names, or -1."""
        match = re.search(r"\d+", str(self.probe(pointer).value or ""))
        return int(match[0]) if match else -1


def _masked_name(path: str) -> str:
    return beside(path, names.masked(posixpath.basename(path)))


def beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


def lacking(present: Iterable[str], needed: Iterable[str]) -> str | None:
    absent = sorted(set(needed) - set(present))
    return f"{absent[0]} is missing" if absent else None


def shorter_than(listing: Listing, sizes: Mapping[str, int]) -> str | None:
    return next((f"{path} is cut short" for path, size in sizes.items() if listing.stamps[path].size < size), None)


def lacking_rank(ranks: Iterable[int], world_size: int | None) -> str | None:
    seen = set(ranks)
    absent = sorted(set(range(world_size or max(seen, default=-1) + 1)) - seen)
    return f"the shard of rank {absent[0]} is missing" if seen and absent else None
