"""Finds the files in which frameworks keep curves, and joins the pieces that restarts leave."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
from typing import Iterator, NamedTuple, Sequence

from trainflow.agent import files
from trainflow.agent.curves.reader import Reader
from trainflow.agent.curves.series import thinned
from trainflow.agent.protocol.replies import Curve

EVENTS, TRAINER_STATE, TABLE, RESULTS = range(4)
"""Where files of several kinds have the same name for a metric, the earlier kind gives the curve."""
_KINDS = {
    EVENTS: re.compile(r".*tfevents.*"),
    TRAINER_STATE: re.compile(r"trainer_state\.json"),
    TABLE: re.compile(r".*\.(csv|tsv|log)|.*(metric|log|history|stats).*\.jsonl"),
    RESULTS: re.compile(r".*(result|metric|score).*\.json"),
}
_PASSED_OVER = re.compile(r"\..*|wandb|mlruns|site-packages|node_modules|__pycache__")
_PHASE = re.compile(r"train(ing)?|val(id(ation)?)?|eval\w*|test")
_ENTRIES_OF_A_FOLDER, _ENTRIES = 10_000, 100_000


class Found(NamedTuple):
    path: str
    name: str
    """From the folder that was searched."""
    kind: int | None
    modified: float
    size: int

    @property
    def family(self) -> str:
        """Its folder, without what changes at a restart: version_1, a date or a host's name has digits."""
        return "/".join(part for part in self.name.split("/")[:-1] if not re.search(r"\d", part))

    @property
    def began(self) -> tuple[float, float]:
        stamp = re.search(r"tfevents\.(\d+)", self.name)
        return float(stamp[1]) if stamp else self.modified, self.modified


def kind_of(name: str) -> int | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(os.path.basename(name))), None)


def names_under(top: str) -> Iterator[str]:
    """The shallow files first, and only so many, since this is repeated while a job writes perhaps millions."""
    waiting, left = collections.deque([""]), _ENTRIES
    while waiting and left > 0:
        folder = waiting.popleft()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            with os.scandir(os.path.join(top, folder)) as listing:
                entries = list(itertools.islice(listing, _ENTRIES_OF_A_FOLDER))
            left -= len(entries)
            for entry in (entry for entry in entries if not _PASSED_OVER.fullmatch(entry.name)):
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{folder}{entry.name}/")
                elif entry.is_file():
                    yield folder + entry.name


def look_at(top: str, name: str) -> Found | None:
    with contextlib.suppress(FileNotFoundError):
        if files.exists(path := os.path.join(top, name)) and os.path.isfile(path):
            return Found(path, name, kind_of(name), os.path.getmtime(path), os.path.getsize(path))
    return None


def curves_in(readers: Sequence[tuple[Found, Reader]]) -> dict[str, dict[str, Curve]]:
    """By the metric's name, and then by the family of folders."""
    curves: dict[str, dict[str, Curve]] = {}
    kinds: dict[str, int | None] = {}
    for file, reader in sorted(readers, key=lambda pair: (pair[0].kind or 0, pair[0].began)):
        for name, series in reader.series.items():
            points, families = series.points(), curves.setdefault(name, {})
            if kinds.setdefault(name, file.kind) == file.kind:
                # A restart repeats the steps since its checkpoint.
                before = families.get(file.family, Curve([], None)).points
                kept = [point for point in before if not points or point[0] < points[0][0]]
                families[file.family] = Curve(thinned(kept + points), series.unread)
            elif file.kind == RESULTS and points and len(families) == 1:
                ((earlier, _),) = families.values()
                if earlier and earlier[-1][1] != points[-1][1]:  # A final evaluation has the last word.
                    earlier.append((earlier[-1][0], points[-1][1]))
    return curves


def with_full_names(curves: dict[str, dict[str, Curve]]) -> dict[str, Curve]:
    """Keras gives a metric the same name in train/ and in validation/, so a folder may be part of the name."""
    named = {}
    for name, families in curves.items():
        lasts = [family.rpartition("/")[2] for family in families]
        for (family, curve), last in zip(families.items(), lasts):
            prefix = family if lasts.count(last) > 1 else last if len(lasts) > 1 or _PHASE.fullmatch(last) else ""
            named[f"{prefix}/{name}" if prefix else name] = curve
    return named
