"""The cluster's file cache: objects, and each version of a dataset as a tree of hard links to them."""

from __future__ import annotations

import hashlib
import os
from typing import Iterable

from trainflow.agent import files, trees
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.protocol.requests import BULK_WORK, SCAN, request


def digest_of(hashes: Iterable[tuple[str, str]]) -> str:
    """A tree's digest: the SHA-256 of what `sha256sum` prints for its files, sorted by path."""
    return digest_in_order(sorted(hashes))


def digest_in_order(hashes: Iterable[tuple[str, str]]) -> str:
    digest = hashlib.sha256()
    for path, sha256 in hashes:
        digest.update(os.fsencode(f"{sha256}  {path}\n"))
    return digest.hexdigest()


@request(BULK_WORK)
def recall(root: str, source: str, listing: str, pins: str | None) -> Tree | None:
    """What staging this source gave last time, if its listing is the same and that tree is still whole."""
    place = Root(root)
    with files.locked(place.lock, shared=True):
        last = files.read_json(place.last_tree(source))
        if last and last["listing"] == listing and (name := trees.find(place, last["tree"], pins)):
            return {**last, "tree": name}
    return None


@request(BULK_WORK)
def catch_up(root: str, name: str, number: int, pins: str | None) -> str:
    """Publish a tree as a later edition too, because another host has come that far. Returns its name."""
    return name if trees.edition(name)[1] == number else trees.renew(Root(root), name, pins, number)


@request(SCAN)
def tree_files(root: str, name: str) -> list[str] | None:
    manifest = files.read_json(Root(root).manifest(name))
    return manifest["files"] if manifest else None
