"""Remembers which content each version of a source's files had, so that an unchanged file is not even read."""

from __future__ import annotations

import contextlib
import hashlib
import os

from trainflow.agent import files


class Versions:
    """Each staging writes a log of its own as files arrive: on NFS, appends from two nodes overwrite each other.

    A line has a version, its SHA-256, and the time of the cache's copy, which release 1 left out.
    """

    def __init__(self, folder: str, source: str) -> None:
        names = [name for name in files.names(folder) if name.startswith(f"{source}.") and name.endswith(".log")]
        self._earlier = [os.path.join(folder, name) for name in names]
        self._known: dict[bytes, bytes] = {}  # Packed, since there may be millions.
        for path in self._earlier:
            with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as log:
                for line in log:
                    with contextlib.suppress(ValueError):  # The last may be torn.
                        version, sha256, *time = line.split()
                        self._known[_key(version)] = bytes.fromhex(sha256).ljust(32) + "".join(time).encode()
        self.log = open(os.path.join(folder, f"{source}.{os.urandom(6).hex()}.log"), "x")  # noqa: SIM115

    def recall(self, version: str) -> tuple[str | None, int | None]:
        if not (found := self._known and self._known.get(_key(version))):
            return None, None
        return found[:32].hex(), int(found[32:]) if found[32:].isdigit() else None

    def note(self, version: str, sha256: str, modified: int) -> None:
        self.log.write(f"{version} {sha256} {modified}\n")

    def finish(self) -> None:
        """This log now has every file, and replaces the others."""
        self._known.clear()
        self.log.flush()
        for path in self._earlier:
            with contextlib.suppress(OSError):  # It may be another user's.
                os.unlink(path)


def _key(version: str) -> bytes:
    return hashlib.blake2s(version.encode(), digest_size=15).digest()
