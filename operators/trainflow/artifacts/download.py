"""Brings files from a cluster into the store, hashed at both ends."""

import hashlib
import posixpath
from collections.abc import Callable, Sequence

from trainflow.artifacts.formats import Stamp
from trainflow.artifacts.store import Store
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import Progress
from trainflow.transport.host import Host, in_parallel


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

    def fetch(self, name: str, store: Store, target: str, progress: Progress | None = None) -> str:
        """Copy one file, and return its SHA-256."""
        path = posixpath.join(self.path, name)
        first, *others = self.copies[name]
        sha256 = download(first, path, store, target, progress.add if progress else None)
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
