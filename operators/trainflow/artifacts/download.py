"""Copies files from a cluster into the store, hashed at both ends."""

import posixpath
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field

from trainflow.agent import files
from trainflow.agent.checkpoints.reading import written
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.protocol.replies import Stamp
from trainflow.agent.serve import storage
from trainflow.artifacts.store import Store, Write
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import Progress, log
from trainflow.transport.remote import Remote, in_parallel

_AT_ONCE = 4

Count = Callable[[int], None]


class Vanished(Exception):
    """A file was deleted or changed while it was being copied."""


@dataclass
class Folder:
    """One folder as all of a cluster's hosts see it together, at one moment."""

    remotes: Sequence[Remote]
    path: str
    copies: dict[str, dict[Remote, Stamp]]
    ignored: set[str] = field(default_factory=set)
    """Files that were taken out of `copies`, since the model wants none of them."""

    @classmethod
    def survey(cls, remotes: Sequence[Remote], path: str, written_by: RunFolder | None = None) -> "Folder":
        """All of its files, or only those that a run's program wrote."""

        def on(remote: Remote) -> dict[str, Stamp]:
            if written_by:
                return remote.call(written.survey, written_by.path, path)
            return remote.call(storage.survey, folder=path)

        copies: dict[str, dict[Remote, Stamp]] = {}
        for remote, found in zip(remotes, in_parallel(on, remotes), strict=True):
            for name, stamp in found.items():
                copies.setdefault(name, {})[remote] = stamp
        return cls(remotes, path, copies)

    def split_off(self, path: str) -> "Folder":
        """Take the files of an inner folder out of this one."""
        prefix = posixpath.join(path, "").removeprefix(f"{self.path}/")
        inside = [name for name in self.copies if name.startswith(prefix)]
        return Folder(self.remotes, path, {name.removeprefix(prefix): self.copies.pop(name) for name in inside})

    def stamp(self, name: str) -> Stamp:
        """The stamp of the copy that was written last."""
        return max(self.copies[name].values(), key=lambda stamp: (stamp.attempt, stamp.seconds))

    def modified(self, name: str) -> float:
        return max(stamp.modified for stamp in self.copies[name].values()) / 1e9

    def size(self, name: str) -> int:
        return self.stamp(name).size

    def fetch(self, names: Sequence[str], store: Store, target: str, label: str) -> dict[str, str]:
        """Copy files into the folder `target`, and return the SHA-256 of each. Hosts must agree on their contents."""
        return self._fetch_each(names, label, lambda name, count: self._fetch(name, store, f"{target}/{name}", count))

    def fetch_as_they_are(self, names: Sequence[str], store: Store, target: str, label: str) -> dict[str, str]:
        """Like `fetch`, for files that do not depend on each other. Those that cannot be read are left out.

        Where hosts disagree, as on a log that each writes, the other hosts' copies get the host's name as a suffix.
        """

        def fetch(name: str, count: Count) -> str:
            path, (first, *others) = posixpath.join(self.path, name), self.copies[name]
            try:
                sha256 = download(first, path, self.size(name), store, f"{target}/{name}", count)
                for other in others:
                    if other.call(files.sha256_of, path=path) != sha256:
                        download(other, path, self.copies[name][other].size, store, f"{target}/{name}.{other.name}")
            except Unreachable:
                raise
            except (TrainflowError, Vanished) as error:
                log.warning("could not collect %s: %s", name, "it is gone" if isinstance(error, Vanished) else error)
                return ""
            return sha256

        return {name: sha256 for name, sha256 in self._fetch_each(names, label, fetch).items() if sha256}

    def _fetch_each(self, names: Sequence[str], label: str, fetch: Callable[[str, Count], str]) -> dict[str, str]:
        """Several at once, so that a host can send the next file while the store syncs the last one."""
        progress, abandoned = Progress(label, sum(map(self.size, names))), threading.Event()

        def count(size: int) -> None:
            if abandoned.is_set():
                raise Unreachable("the copy of another file has failed")  # So that what has arrived is kept.
            progress.add(size)

        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            copies = {name: pool.submit(copy_context().run, fetch, name, count) for name in names}
            return {name: copy.result() for name, copy in copies.items()}
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)

    def _fetch(self, name: str, store: Store, target: str, count: Count) -> str:
        path = posixpath.join(self.path, name)
        first, *others = self.copies[name]
        sha256 = download(first, path, self.size(name), store, target, count)
        for other in others:
            if other.call(files.sha256_of, path=path) != sha256:
                store.remove(target)
                cure = "let one rank write it, or put the rank in its name"
                raise TrainflowError(f"{path} has different contents on {first.name} and {other.name}; {cure}")
        return sha256


def download(remote: Remote, path: str, size: int, store: Store, target: str, count: Count = lambda _: None) -> str:
    """Returns the file's SHA-256. `size` is what it was when it was listed."""

    def send(offset: int, write: Write) -> str:
        def receive(chunk: bytes) -> None:
            write(chunk)
            count(len(chunk))

        if (sha256 := remote.call(storage.send_file, path, offset, receive, hash_all=True)) is None:
            raise Vanished(path)
        return sha256

    return store.receive(target, size, send)
