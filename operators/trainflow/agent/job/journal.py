"""Notes when each file appears while the ranks run. Saves are ordered by this, since names and clocks can mislead.

An attempt's journal holds the seconds from its start at which each file was last written. It identifies files by
size and modification time, so one that is renamed or linked keeps its place. For a file that was written over, it also
holds when the version before was written.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.reading.written import identity, walk
from trainflow.agent.protocol.documents import JournalFile
from trainflow.agent.protocol.layout import FORMAT, AttemptFolder

_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 15
_PAUSE_PER_SECOND_OF_LOOKING = 100
_CLOCK_GRAIN = 1
"""Lustre's times are whole seconds."""


class Journal:
    def __init__(self, attempt: AttemptFolder, clock: str, outputs: Sequence[str], cache: int = 0) -> None:
        """`clock` is a file to touch for the file system's time. Other nodes' files may show `cache` seconds late."""
        self._attempt = attempt
        self._cache = cache
        self._clock = clock
        run = attempt.run
        self._folders = [run.path, *(folder for folder in outputs if not folder.startswith(f"{run.path}/"))]
        self._lock = threading.Lock()
        self._before: set[str] = set()
        self._seen: dict[str, float] = {}
        self._finished: dict[str, float] = {}
        """By path, when the last version that two looks found unchanged was written."""
        self._replaced: dict[str, float] = {}
        self._zero: float | None = None
        self._last_look = 0.0
        self._opened = self._started = 0.0

    @property
    def _seen_up_to(self) -> float:
        return max(0, self._last_look - self._cache)

    def start(self, opened: float | None = None) -> None:
        """Call just before the ranks start. `opened` is when `setup` began, if this attempt ran it."""
        self._before = set(map(identity, self._list().values()))
        self._started = files.touch(self._clock)
        self._opened = opened or self._started
        self._zero = time.monotonic()
        self._save()

    def watch(self, over: threading.Event) -> None:
        while not over.is_set():
            began = time.monotonic()
            self.look()
            pause = min(_SHORTEST_PAUSE + self._last_look / 100, _LONGEST_PAUSE)
            over.wait(max(pause, (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_LOOKING))

    def look(self) -> None:
        if self._zero is None:
            return
        with self._lock, contextlib.suppress(OSError):  # A file that is missed is ordered by its own time.
            earliest, began = self._seen_up_to, time.monotonic() - self._zero
            listed = self._list()
            keys = {path: key for path, status in listed.items() if (key := identity(status)) not in self._before}
            present = {key: listed[path] for path, key in keys.items()}
            self._last_look = began
            self._note_overwriting(keys)
            if present.keys() != self._seen.keys():
                new = {key: status for key, status in present.items() if key not in self._seen}
                self._seen = {key: self._seen[key] for key in present.keys() - new.keys()}
                self._seen.update(_placed(new, earliest, time.monotonic() - self._zero))
                self._replaced = {key: self._replaced[key] for key in self._replaced.keys() & present.keys()}
                self._save()

    def _note_overwriting(self, keys: dict[str, str]) -> None:
        self._finished = {path: self._finished[path] for path in self._finished.keys() & keys.keys()}
        for path, key in keys.items():
            if key in self._seen:
                self._finished[path] = self._seen[key]
            elif path in self._finished:
                self._replaced[key] = self._finished[path]

    def _list(self) -> dict[str, os.stat_result]:
        run = self._attempt.run
        return {f"{top}/{name}": status for top in self._folders for name, status in walk(run, top, only_saves=True)}

    def _save(self) -> None:
        document = JournalFile(
            format=FORMAT,
            opened=self._opened,
            started=self._started,
            looked=self._seen_up_to,
            files=self._seen,
            replaced=self._replaced,
        )
        with contextlib.suppress(OSError):
            files.write_json(self._attempt.journal, document)


def _placed(new: dict[str, os.stat_result], earliest: float, now: float) -> dict[str, float]:
    """Seconds for files that appeared between two looks. Their own times only order them within that span."""
    zero = time.time() - now

    def own(status: os.stat_result) -> float:
        plausible = earliest - _CLOCK_GRAIN <= status.st_mtime - zero <= now + _CLOCK_GRAIN
        return (status.st_mtime if plausible else status.st_ctime) - zero

    seconds, last = {}, earliest
    for moment in sorted(set(map(own, new.values()))):
        seconds[moment] = last = max(min(moment, now), last + 1e-6)
    return {key: round(seconds[own(status)], 7) for key, status in new.items()}
