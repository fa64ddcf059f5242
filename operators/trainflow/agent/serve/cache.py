"""The cluster's file cache: objects, and each version of a dataset as a tree of hard links to them.

An object's name holds its size and mtime beside its hash, so one `stat` shows whether it was changed. A tree
appears by one rename and is never written again, so a running job's data cannot change.
"""

from __future__ import annotations

import hashlib
import os
from typing import Any, Iterable

from trainflow.agent import files
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.protocol.requests import BULK_WORK, SCAN, request


def digest_of(hashes: Iterable[tuple[str, str]]) -> str:
    """A tree's digest: the SHA-256 of what `sha256sum` prints for its files, sorted by path."""
    listing = "".join(f"{sha256}  {path}\n" for path, sha256 in sorted(hashes))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def _stamp(folder: str, paths: Iterable[str]) -> str:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        stamps = [(status.st_size, status.st_mtime_ns) for status in (os.stat(p, dir_fd=descriptor) for p in paths)]
    finally:
        os.close(descriptor)
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def intact(root: Root, name: str) -> dict[str, Any] | None:
    """A tree's manifest, if every file is as it was published. Marks the tree as just used."""
    try:
        manifest: dict[str, Any] | None = files.read_json(root.manifest(name))
        if manifest and _stamp(root.tree(name), manifest["files"]) == manifest["stamp"]:
            os.utime(root.manifest(name))
            return manifest
    except (OSError, ValueError):
        pass
    return None


def publish(root: Root, name: str, work: str, paths: list[str], size: int, stamp: str | None = None) -> None:
    with files.locked(f"{root.manifest(name)}.lock"):
        if intact(root, name):
            return
        if os.path.exists(root.tree(name)):
            os.rename(root.tree(name), files.temporary_name(root.tree(name)))
        manifest = {"files": paths, "bytes": size, "stamp": stamp or _stamp(work, paths)}
        os.rename(work, root.tree(name))
        files.write_json(root.manifest(name), manifest)


def pin(folder: str | None, name: str) -> None:
    """Keep a tree from being cleaned up while the run that owns `folder` exists."""
    if folder:
        files.write(os.path.join(folder, name), b"")


@request(BULK_WORK)
def recall(root: str, source: str, listing: str, pins: str | None) -> Tree | None:
    """What staging this source gave last time, if its listing is the same and that tree is still whole."""
    place = Root(root)
    with files.locked(place.lock, shared=True):
        last = files.read_json(place.last_tree(source))
        if last and last["listing"] == listing and intact(place, last["tree"]):
            pin(pins, last["tree"])
            return last
    return None


@request(SCAN)
def tree_files(root: str, name: str) -> list[str] | None:
    manifest = intact(Root(root), name)
    return manifest["files"] if manifest else None
