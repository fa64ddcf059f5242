"""What every source of files provides."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, overload

from trainflow.agent.folders import Shape
from trainflow.agent.protocol.transfers import Network
from trainflow.artifacts.direct import network_of
from trainflow.errors import TrainflowError
from trainflow.spec.keys.cluster import Cluster


class SourceFile(NamedTuple):
    path: str
    size: int | None
    version: str
    """Changes whenever the content may have, and is cheap to get. Safe as a file name. See EXECUTABLE."""
    sha256: str | None = None
    etag: str = ""


class Listing(Sequence[SourceFile]):
    """Sorted by path. Each file is held as one string, so that a million take some 150 MB."""

    def __init__(self, found: Iterable[SourceFile]) -> None:
        self._packed = sorted(
            f"{path}\0{size}\0{version}\0{sha or ''}\0{tag}" for path, size, version, sha, tag in found
        )

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[SourceFile]:
        return map(_unpack, self._packed)

    @overload
    def __getitem__(self, index: int) -> SourceFile: ...
    @overload
    def __getitem__(self, index: slice) -> list[SourceFile]: ...
    def __getitem__(self, index: int | slice) -> SourceFile | list[SourceFile]:
        return list(map(_unpack, self._packed[index])) if isinstance(index, slice) else _unpack(self._packed[index])


def _unpack(packed: str) -> SourceFile:
    path, size, version, sha256, etag = packed.split("\0")
    return SourceFile(path, None if size == "None" else int(size), version, sha256 or None, etag)


class Missing(TrainflowError):
    """The source is not there or holds nothing, which is no error for an optional dataset."""


class Links(NamedTuple):
    """How a node can fetch a source's files with no key of its own."""

    url: Callable[[SourceFile], str]
    verify: bool | str = True
    """As boto3 takes it."""
    covers: Callable[[SourceFile], bool] = lambda file: True


@dataclass(frozen=True)
class Source:
    address: str
    files: Sequence[SourceFile]
    read: Callable[[SourceFile], Iterator[bytes]]
    include: Sequence[str] = ()
    """Together with the address, this identifies the source in the cluster's cache."""
    single: bool = False
    """The address names one file, so the dataset's path is that file and not a folder."""
    over_network: bool = False
    """Reading costs a download, so files are fetched several at a time and never only to be hashed."""
    links: Links | None = None
    network: Network | None = None
    """Set if the nodes are to use `links`."""
    commit: str | None = None
    shape: Shape = field(default_factory=dict)
    read_ahead: Callable[[SourceFile], None] = lambda _: None
    """Says that a small file is about to be read, so that a disk can fetch many at once."""
    hashing: dict[str, Future[str | None]] = field(default_factory=dict, init=False, compare=False)
    """By version: the SHA-256 that the first copy of a large file finds, for the copies to other hosts."""

    def sha256_of(self, file: SourceFile) -> str:
        digest = hashlib.sha256()
        for chunk in self.read(file):
            digest.update(chunk)
        return digest.hexdigest()

    def for_cluster(self, cluster: Cluster) -> Self:
        return replace(self, network=network_of(cluster, self.links.verify)) if self.links else self


def in_memory(name: str, data: bytes) -> Source:
    sha256 = hashlib.sha256(data).hexdigest()
    return Source(name, [SourceFile(name, len(data), sha256, sha256)], lambda _: iter([data]), single=True)


def checked_path(path: str, name: str) -> str:
    """`name` is what the source calls the file."""
    if {"", ".", ".."} & set(path.split("/")):
        raise TrainflowError(f"the key '{name}' cannot be a file's path; rename it, or leave it out with 'include'")
    return path
