"""How out of date this machine's view of a network file system can be.

A client of NFS and its like remembers names, missing names and attributes for some seconds, and is not told when
another machine changes them. So a file that is missing or old proves nothing until that time has passed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time

from trainflow.agent.protocol.requests import request

_CACHING = re.compile(r"nfs4?|cifs|smb3|9p|virtiofs|afs|beegfs|fuse(\..+)?")
"""Lustre, GPFS and the kernel's CephFS are absent, since their servers tell each client of a change."""
_USUAL_SECONDS = 60
"""NFS's default. The others do not show their setting, and by default cache for no longer."""


@request()
def seconds(path: str, configured: int | None = None) -> int:
    """`configured` is the cluster's own figure, if it has one."""
    if configured is not None:
        return configured
    try:
        return _of_device(os.stat(path).st_dev)
    except (FileNotFoundError, NotADirectoryError):
        return seconds(os.path.dirname(os.path.abspath(path)))


def refresh(path: str) -> None:
    """Makes it likely that the next look at `path` is current: listing a folder drops what is known of its names."""
    folder = os.path.dirname(os.path.abspath(path))
    if seconds(folder):
        if not os.path.isdir(folder):
            refresh(folder)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.listdir(folder)


def await_name(path: str) -> None:
    """For a name that the server has said is taken. This machine may go on remembering it as missing."""
    deadline = time.monotonic() + seconds(os.path.dirname(path)) + 1
    refresh(path)
    while not os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(0.2)
        refresh(path)


@functools.lru_cache(None)
def _of_device(device: int) -> int:
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(FileNotFoundError), open("/proc/self/mountinfo", errors="replace") as mounts:
        return next((of_mount(line) for line in mounts if line.split()[2] == number), 0)
    return 0


def of_mount(line: str) -> int:
    """For a line of /proc/self/mountinfo."""
    kind, *_, options = line.partition(" - ")[2].split()
    if not _CACHING.fullmatch(kind):
        return 0
    given = dict(re.findall(r"(acregmax|acdirmax)=(\d+)", options))
    return max(int(given.get(name, _USUAL_SECONDS)) for name in ("acregmax", "acdirmax"))
