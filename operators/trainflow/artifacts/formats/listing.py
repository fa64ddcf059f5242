"""What the formats are judged from, and the checks that several of them share."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PROBES = (
    (r"\.(pt|pth|pth\.tar)$", "zip"),
    (r"\.ckpt$", "ckpt"),
    (r"\.safetensors$", "safetensors"),
    (r"\.distcp$", "zips"),
    (r"(^|/)\.metadata$", "shard_names"),
    (r"(^|/)trainer_state\.json$", "json"),
    (r"\.index$", "table"),
    (r"(^|/)(latest|latest_checkpointed_iteration\.txt|_CHECKPOINT_METADATA)$", "text"),
)
SHARD = re.compile(r"-(\d+)-of-(\d+)")
NAMED_STEP = (
    r"(?<![a-z])(?:step|iter|iteration|update|batch)s?[-_=]?(\d+)",
    r"(?<![a-z])(?:epoch|checkpoint|ckpt|snapshot)[-_=]?(\d+)",
    r"^(\d+)$",
)


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int
    mode: int


@dataclass(frozen=True)
class Found:
    format: str
    path: str
    """What a program is given: a folder, a file, or TensorFlow's prefix. Relative to the search folder, as `files`."""
    files: tuple[str, ...]
    step: int | None = None
    epoch: int | None = None
    """Set where steps start again in each epoch."""
    flaw: str | None = None
    doubt: str | None = None
    """Why it looks half written, which counts as a flaw unless the program ended cleanly."""
    pointer: tuple[str, str] | None = None
    """The file through which the framework finds its newest checkpoint, and what it must say to name this one."""

    @property
    def is_folder(self) -> bool:
        return all(name.startswith(f"{self.path}/") for name in self.files)


@dataclass
class Listing:
    stamps: Mapping[str, Stamp]
    probed: Mapping[str, Any]
    world_size: int | None
    explicit: bool = False
    unclaimed: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.unclaimed = set(self.stamps)

    def folders(self, pattern: str) -> Iterator[tuple[str, re.Match[str], list[str]]]:
        """The outermost folders whose name matches, each with its match and the names of the files under it."""
        found: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.unclaimed):
            parts = path.split("/")
            if depth := next((n for n, part in enumerate(parts[:-1], 1) if re.fullmatch(pattern, part)), None):
                found["/".join(parts[:depth])].append("/".join(parts[depth:]))
        for folder, names in found.items():
            if match := re.fullmatch(pattern, posixpath.basename(folder)):
                yield folder, match, names

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for path in sorted(self.unclaimed) if (match := re.search(pattern, path))]

    def beside(self, folder: str, name: str) -> str:
        return posixpath.join(posixpath.dirname(folder), name)

    def number_in(self, path: str) -> int:
        return int(match[0]) if (match := re.search(r"\d+", str(self.probed.get(path) or ""))) else -1


def probe_for(path: str) -> str | None:
    return next((kind for pattern, kind in _PROBES if re.search(pattern, path)), None)


def in_folder(format: str, folder: str, names: Iterable[str], step: int | None, flaw: str | None, **more: Any) -> Found:
    return Found(format, folder, tuple(posixpath.join(folder, name) for name in names), step, flaw=flaw, **more)


def lacking(names: Iterable[str], needed: Iterable[str]) -> str | None:
    absent = sorted(set(needed) - set(names))
    return f"{absent[0]} is missing" if absent else None


def shorter_than(listing: Listing, sizes: Mapping[str, int]) -> str | None:
    return next((f"{path} is cut short" for path, size in sizes.items() if listing.stamps[path].size < size), None)


def lacking_rank(ranks: Iterable[int], world_size: int | None) -> str | None:
    seen = set(ranks)
    absent = sorted(set(range(world_size or max(seen, default=-1) + 1)) - seen)
    return f"the shard of rank {absent[0]} is missing" if seen and absent else None


def step_in(name: str, *patterns: str) -> int | None:
    return next((int(match[1]) for pattern in patterns if (match := re.search(pattern, name.lower()))), None)


def lacking_part(names: list[str]) -> str | None:
    """Of files named like model-00001-of-00003, one that is absent."""
    for name in names:
        if shard := SHARD.search(name):
            family = [other for other in names if SHARD.sub("", other) == SHARD.sub("", name)]
            if len(family) < int(shard[2]):
                return f"it has {len(family)} of the {int(shard[2])} parts of {SHARD.sub('', name)}"
    return None
