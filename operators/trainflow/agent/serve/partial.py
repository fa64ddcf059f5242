"""A large file on its way into the cache, which a later staging can go on with."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil

from trainflow.agent import files


class PartialFile:
    """Has a private name while it is open, since a lock may not keep a staging on another node from writing to it."""

    def __init__(self, folder: str, version: str) -> None:
        self._abandoned = os.path.join(folder, version)
        self.path = files.temporary_name(self._abandoned)
        try:
            os.rename(self._abandoned, self.path)
        except FileNotFoundError:
            # The staging that has one may be dead or alive, so its bytes are copied and not taken.
            sizes = {name: status.st_size for name, status in files.walk(folder) if name.startswith(f".{version}.")}
            with contextlib.suppress(FileNotFoundError):
                if sizes:
                    shutil.copyfile(os.path.join(folder, max(sizes, key=sizes.__getitem__)), self.path)
        self.file = open(self.path, "a+b")  # noqa: SIM115
        self.digest = hashlib.sha256()
        self.file.seek(0)
        while chunk := self.file.read(files.CHUNK):
            self.digest.update(chunk)

    def restart(self) -> None:
        self.file.truncate(0)
        self.digest = hashlib.sha256()

    def append(self, chunk: bytes) -> None:
        self.digest.update(chunk)
        self.file.write(chunk)

    def abandon(self) -> None:
        """Does nothing once the file has been moved or removed."""
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.rename(self.path, self._abandoned)
