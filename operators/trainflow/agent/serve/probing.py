"""Requests with which `doctor` finds out what a file system can do, and how soon one node sees another's files."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path
from typing import Callable

from trainflow.agent import files
from trainflow.agent.protocol.requests import SCAN, request

_NEW, _GROWING, _LOCK = "new", "growing", "lock"


@request()
class Probe:
    """A folder of this name under the root, for as long as the conversation lasts."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir()
        (self._folder / _GROWING).write_text("1")
        self._lock = open(self._folder / _LOCK, "wb")  # noqa: SIM115

    def lacking(self) -> list[str]:
        """Of rename, append, symlink and link."""
        file, inner = self._folder / "file", self._folder / "inner"

        def rename() -> None:
            inner.mkdir()
            files.write(str(inner / "file"), b"old")
            files.write(str(inner / "file"), b"new")
            inner.rename(self._folder / "renamed")

        def append() -> None:
            with open(file, "a") as stream:
                stream.write("2")

        file.write_text("1")
        trials: dict[str, Callable[[], object]] = {
            "rename": rename,
            "append": append,
            "symlink": lambda: os.symlink("nowhere", self._folder / "symlink"),
            "link": lambda: os.link(file, self._folder / "link"),
        }
        return [name for name, trial in trials.items() if not _works(trial)]

    def lock(self) -> bool:
        return files.try_lock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def change(self) -> bool:
        (self._folder / _NEW).write_text("1")
        return bool((self._folder / _GROWING).write_text("12"))

    def close(self) -> None:
        self._lock.close()
        files.remove(str(self._folder))


def _works(trial: Callable[[], object]) -> bool:
    try:
        trial()
    except OSError:
        return False
    return True


@request()
def can_lock(folder: str) -> bool:
    with open(os.path.join(folder, _LOCK), "r+b") as file:
        return files.try_lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)


@request(SCAN)
def await_change(folder: str, seconds: float) -> float | None:
    """How long it took to see a `Probe`'s change, by a plain look as a program's is. None if over `seconds`."""
    started = time.monotonic()
    while True:
        is_seen = [os.path.exists(os.path.join(folder, _NEW)), os.path.getsize(os.path.join(folder, _GROWING)) == 2]
        waited = time.monotonic() - started
        if all(is_seen) or waited >= seconds:
            return waited if all(is_seen) else None
        time.sleep(0.1)
