"""Remembers which content each version of a source's files had, so that an unchanged file is not even read."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable

from trainflow.agent import files

_MOST_LOGS = 8


class Versions:
    """Each staging writes a log of its own as files arrive: on NFS, appends from two nodes overwrite each other."""

    def __init__(self, folder: str, source: str) -> None:
        names = [name for name in files.names(folder) if name.startswith(f"{source}.") and name.endswith(".log")]
        self._earlier = [os.path.join(folder, name) for name in names]
        self.known: dict[str, str] = {}
        for path in self._earlier:
            with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as log:
                self.known.update((fields[0], fields[1]) for fields in map(str.split, log) if len(fields) == 2)
        self.log = open(os.path.join(folder, f"{source}.{os.urandom(6).hex()}.log"), "x")  # noqa: SIM115

    def note(self, version: str, sha256: str) -> None:
        if self.known.get(version) != sha256:
            self.log.write(f"{version} {sha256}\n")

    def finish(self, current: Iterable[tuple[str, str]], count: int) -> None:
        """Once the logs are many or mostly outdated, only the `count` current versions are kept."""
        if len(self._earlier) >= _MOST_LOGS or len(self.known) > 2 * count:
            self.log.writelines(f"{version} {sha256}\n" for version, sha256 in current if version in self.known)
            self.log.flush()
            for path in self._earlier:
                with contextlib.suppress(OSError):  # It may be another user's.
                    os.unlink(path)
