"""Brings files from a cluster into the store, hashed at both ends."""

import hashlib
import posixpath
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context

from trainflow.artifacts.formats import Stamp
from trainflow.artifacts.store import Store
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import Progress
from trainflow.transport.host import Host, in_parallel

_AT_ONCE = 4


class Vanished(Exception):
    """A file was deleted or changed while it was being copied."""


class Folder:
    """One folder as all of a cluster's hosts see it together, at one moment."""

    def __init__(self, hosts: Sequence[Host], path: str, since: str | None = None) -> None:
        self.path = path
        self.hosts = hosts
        self.since = since
        self.copies: dict[str, dict[Host, Stamp]] = {}
        surveys = in_parallel(lambda host: host.call("requests.survey", folder=path, since=since), hosts)
        for host, found in zip(hosts, surveys, strict=True):
            for name, stamp in found.items():
                self.copies.setdefault(name, {})[host] = Stamp(*stamp)

    def again(self) -> "Folder":
        return Folder(self.hosts, self.path, self.since)

    def size(self, name: str) -> int:
        return next(iter(self.copies[name].values())).size

    def fetch(self, names: Sequence[str], store: Store, target: str, label: str) -> dict[str, str]:
        """Copy files into the folder `target`, and return the SHA-256 of each.

        Several are under way at once: a host sends one at a time, and need not wait while the store makes that safe.
        """
        progress, abandoned = Progress(label, sum(map(self.size, names))), threading.Event()

        def count(size: int) -> None:
            if abandoned.is_set():
                raise CancelledError
            progress.add(size)

        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            copies = {
                name: pool.submit(copy_context().run, self._fetch, name, store, f"{target}/{name}", count)
                for name in names
            }
            return {name: copy.result() for name, copy in copies.items()}
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)

    def _fetch(self, name: str, store: Store, target: str, count: Callable[[int], None]) -> str:
        path = posixpath.join(self.path, name)
        first, *others = self.copies[name]
        sha256 = download(first, path, store, target, count)
        for other in others:
            if other.call("requests.sha256", path=path) != sha256:
                store.remove(target)
                raise TrainflowError(
                    f"{path} has different contents on {first.name} and {other.name}; "
                    "let one rank write it, or put the rank in its name"
                )
        return sha256


def download(host: Host, path: str, store: Store, target: str, count: Callable[[int], None] | None = None) -> str:
    digest = hashlib.sha256()
    with store.writer(target) as write:

        def receive(chunk: bytes) -> None:
            digest.update(chunk)
            write(chunk)
            if count:
                count(len(chunk))

        sent = host.download(path, receive)
        if sent is None:
            raise Vanished(path)
        if sent != digest.hexdigest():
            raise Unreachable(f"{path} was damaged on its way from {host.name}")
    store.confirm(target, sent)
    return sent
