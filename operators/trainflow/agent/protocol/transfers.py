"""What the controller tells a node that reads or writes object storage itself. `key` names a task and its URL."""

from __future__ import annotations

from typing import Mapping, NamedTuple


class Network(NamedTuple):
    env: Mapping[str, str] = {}
    """The cluster's variables that name proxies and certificates."""
    authority: str | None = None
    """The certificates to trust, in place of the node's own."""
    verifies: bool = True


class Download(NamedTuple):
    """Its result is the file's SHA-256."""

    key: str
    path: str
    size: int | None
    version: str
    etag: str


class Piece(NamedTuple):
    """A run of a file's bytes. Its result is empty if the file is no longer as it was listed."""

    key: str
    path: str
    stamp: tuple[int, int]
    """The file's size and time."""
    start: int
    length: int
    held: str = ""
    """The ETag of what an upload that was cut has left of it."""
