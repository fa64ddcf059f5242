"""What every store does. A file appears whole or not at all, and updates are never lost."""

import contextlib
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.spec.keys.results import StoreAddress

FORMAT = 1

Write = Callable[[bytes], object]
Change = Callable[[bytes | None], bytes | None]
"""From a file's content (None if there is none) to its next content (None to leave it)."""


class Store(ABC):
    def __init__(self, address: StoreAddress) -> None:
        self.address = address
        self.base = address.url.removeprefix("file://").rstrip("/")

    def url(self, path: str) -> str:
        return f"{self.base}/{path}".rstrip("/")

    def read(self, path: str) -> bytes | None:
        try:
            return b"".join(self.chunks(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_json(self, path: str) -> Any:
        """The JSON document at `path`, or None if there is none."""
        data = self.read(path)
        return None if data is None else self.decode(path, data)

    def decode(self, path: str, data: bytes) -> Any:
        try:
            document = json.loads(data)
            newer = document["format"] > FORMAT
        except (ValueError, LookupError, TypeError):
            raise TrainflowError(f"{self.url(path)} is damaged; restore it from a backup, or remove it") from None
        if newer:
            raise TrainflowError(f"{self.url(path)} was written by a newer trainflow; upgrade this one")
        return document

    def write(self, path: str, data: bytes) -> None:
        with self.writer(path) as write:
            write(data)

    def identity(self, create: bool = True) -> str | None:
        """A random id that tells this store from one at the same path on another machine."""
        if create and self.read("store.json") is None:
            fresh = json.dumps({"format": FORMAT, "id": uuid.uuid4().hex}).encode()
            self.update("store.json", lambda old: None if old else fresh)
        return (self.read_json("store.json") or {}).get("id")

    @abstractmethod
    def chunks(self, path: str) -> Iterator[bytes]:
        """Raises FileNotFoundError."""

    @abstractmethod
    def writer(self, path: str) -> contextlib.AbstractContextManager[Write]: ...

    @abstractmethod
    def update(self, path: str, change: Change) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def folder(self, path: str) -> contextlib.AbstractContextManager[str]:
        """Yields where to write the files of the folder `path`. If the block fails, nothing of them is left."""

    def confirm(self, path: str, sha256: str) -> None:  # noqa: B027
        """Check a file that was just written, where writing may fail unnoticed."""
