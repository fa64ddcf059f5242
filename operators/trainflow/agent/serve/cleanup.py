"""Removes from a cluster's root what nothing needs any more."""

from __future__ import annotations

import os

from trainflow.agent import files
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.requests import BULK_WORK, request


@request(BULK_WORK)
def clean(root: str, min_age: float, dry_run: bool, runs: list[str]) -> tuple[int, int]:
    """Remove `runs`, then the trees that no run pins and the objects that no tree links.

    Returns the number of trees and the bytes freed.
    """
    place = Root(root)
    with files.locked(place.lock):
        cutoff = files.touch(place.lock) - min_age
        pinned = {tree for run in set(files.names(place.runs)) - set(runs) for tree in files.names(place.run(run).pins)}
        trees = [
            name
            for name in files.names(place.trees)
            if os.path.isdir(place.tree(name)) and name not in pinned and _last_used(place, name) <= cutoff
        ]
        unwanted = [place.run(run).path for run in runs]
        unwanted += [
            path for name in trees for path in (place.manifest(name), f"{place.manifest(name)}.lock", place.tree(name))
        ]
        unwanted += [
            f"{place.partial}/{name}" for name, status in files.walk(place.partial) if status.st_mtime <= cutoff
        ]
        links: dict[int, int] = {}
        sizes: dict[int, int] = {}
        for status in (status for path in unwanted for status in _statuses(path)):
            links[status.st_ino] = links.get(status.st_ino, status.st_nlink) - 1
            sizes[status.st_ino] = status.st_size
        for name, status in files.walk(place.objects):
            if links.get(status.st_ino, status.st_nlink) == 1 and (status.st_ino in links or status.st_mtime <= cutoff):
                unwanted.append(f"{place.objects}/{name}")
                links[status.st_ino], sizes[status.st_ino] = 0, status.st_size
        for path in () if dry_run else unwanted:
            files.remove(path)
        return len(trees), sum(sizes[inode] for inode, left in links.items() if not left)


def _statuses(path: str) -> list[os.stat_result]:
    return [os.stat(path)] if os.path.isfile(path) else [status for _, status in files.walk(path)]


def _last_used(root: Root, name: str) -> float:
    return os.stat(root.manifest(name) if os.path.exists(root.manifest(name)) else root.tree(name)).st_mtime
