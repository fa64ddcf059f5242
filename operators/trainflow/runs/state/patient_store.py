"""The store as a run's tasks use it: every read and write waits out a passing fault."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainflow.artifacts import s3
from trainflow.artifacts.store import Change, Send, Store, open_store
from trainflow.errors import Busy
from trainflow.runs import retrying
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Credentials

T = TypeVar("T")


class PatientStore(Store):
    """A stream cannot be repeated from here. Its step is, and the copy goes on where it stopped."""

    def __init__(self, address: StoreAddress, credentials: Credentials) -> None:
        super().__init__(address)
        self._store = open_store(address, credentials)
        self._gave_up = False

    def _patiently(self, operation: Callable[[], T]) -> T:
        try:
            # Recording that the store was given up on must not wait all over again.
            value = retrying.until_reachable(operation, 0 if self._gave_up else retrying.STORE_SECONDS)
        except retrying.GaveUp:
            self._gave_up = True
            raise
        self._gave_up = False
        return value

    def read(self, path: str) -> bytes | None:
        return self._patiently(lambda: self._store.read(path))

    def write(self, path: str, data: bytes) -> None:
        self._patiently(lambda: self._store.write(path, data))

    def update(self, path: str, change: Change) -> None:
        self._patiently(lambda: self._store.update(path, change))

    def names(self, folder: str) -> list[str]:
        return self._patiently(lambda: self._store.names(folder))

    def remove(self, path: str) -> None:
        self._patiently(lambda: self._store.remove(path))

    def s3_folder(self, path: str) -> s3.Folder | None:
        return self._store.s3_folder(path)

    def chunks(self, path: str, start: int = 0) -> Iterator[bytes]:
        return self._store.chunks(path, start)

    def sizes(self, folder: str) -> dict[str, int]:
        return self._patiently(lambda: self._store.sizes(folder))

    def copy(self, source: str, target: str) -> None:
        self._patiently(lambda: self._store.copy(source, target))

    def receive(self, path: str, size: int, send: Send) -> str:
        return self._store.receive(path, size, send)

    def discard_unfinished(self, folder: str) -> None:
        self._patiently(lambda: self._store.discard_unfinished(folder))

    def folder(self, path: str) -> contextlib.AbstractContextManager[str]:
        return self._store.folder(path)


def check_answers(address: StoreAddress, credentials: Credentials) -> None:
    """Fail soon if nothing is at the store's address. A server that says it is busy is there, and is waited for."""
    store = open_store(address, credentials)

    def ask() -> None:
        with contextlib.suppress(Busy):
            store.read("store.json")

    retrying.until_reachable(ask, retrying.FIRST_CONTACT_SECONDS)
