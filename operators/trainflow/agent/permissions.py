"""Keeps other users from changing what a job runs or trusts, whatever umask a login or a pod has."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from typing import Callable

from trainflow.agent import files
from trainflow.agent.protocol.layout import AttemptFolder, Root
from trainflow.agent.protocol.requests import SCAN, request

_SHARED = 0o1777
"""Anyone may add to such a folder, and only an entry's owner or the folder's may replace it."""


restore_umask: Callable[[], object] | None = None
"""For a user's program, which gets the umask that it would have had. None if that is the agent's too."""


def guard_umask() -> None:
    global restore_umask  # noqa: PLW0603
    mask = _tighten_umask()
    restore_umask = None if mask & stat.S_IWOTH else functools.partial(os.umask, mask)


def _tighten_umask() -> int:
    """Returns the old one. A umask that lets only the group write is a site's choice, and stays."""
    mask = os.umask(0o022)
    os.umask(mask if mask & stat.S_IWOTH else mask | 0o022)
    return mask


@request()
def share_cache(root: str) -> None:
    """Until `protect_cache`, every user of the file system can change what this process creates."""
    os.umask(0)
    place = Root(root)
    with contextlib.suppress(OSError):  # The request that follows says what is wrong with the root.
        for folder in (place.path, place.runs, place.trees, place.environments):
            os.makedirs(folder, _SHARED, exist_ok=True)


@request(SCAN)
def protect_cache(root: str) -> None:
    """Others can still use this user's trees and add their own, but can no longer change or replace them."""
    _tighten_umask()
    place = Root(root)
    for folder in (place.path, place.runs, place.trees, place.environments):
        with contextlib.suppress(OSError):  # It may be another user's.
            mode = os.stat(folder).st_mode
            if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
                os.chmod(folder, stat.S_IMODE(mode) | stat.S_ISVTX)
    for name in files.names(place.trees):
        if "." not in name:  # Neither unfinished, nor a manifest or its lock.
            _close(place.tree(name))


@request(SCAN)
def protect_run(root: str, run_id: str) -> None:
    """Also for folders that an earlier release made under umask 0."""
    protect_cache(root)
    run = Root(root).run(run_id)
    for path in (run.path, run.pins):
        _close(path)


@request(SCAN)
def admit_another_user(folder: str, code: str, outputs: list[str], rewritten: list[str]) -> None:
    """For a job whose user is not known: it can add its files, and of ours it can change only `rewritten`."""
    attempt = AttemptFolder(folder)
    inside = [path for path in outputs if path.startswith(f"{attempt.run.path}/")]
    # A folder elsewhere that holds anything was not made for this run.
    fresh = [path for path in outputs if not files.names(path)]
    for path in (
        attempt.run.path,
        attempt.run.attempts,
        folder,
        *inside,
        *fresh,
        *(parent for parent, _, _ in os.walk(code)),
    ):
        with contextlib.suppress(OSError):  # An earlier attempt's job may own it.
            os.chmod(path, _SHARED | os.stat(path).st_mode & stat.S_ISGID)
    for path in rewritten:
        os.chmod(path, 0o666)


def _close(path: str) -> None:
    """A folder is closed after its content, so one that is closed already need not be read."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        is_open = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
        if is_open and status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            for name in files.names(path):
                _close(os.path.join(path, name))
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~0o022)
