"""`doctor`'s checks of the file system under a cluster's root, from two nodes where they share it."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

from trainflow.agent import caching
from trainflow.agent.serve import probing
from trainflow.backends.base import Backend, Caveat, Check
from trainflow.errors import TrainflowError
from trainflow.transport.remote import Remote

_NEEDED = {"rename": "rename files and folders", "append": "append to a file", "symlink": "make symbolic links"}
_LONGEST_WAIT = 90
_SLACK = 3


def checks(backend: Backend) -> Iterator[Check]:
    """Each check must be run before the next is taken."""
    first, root = backend.remotes()[0], backend.cluster.root
    folder = f"{root}/.probe-{os.urandom(6).hex()}"
    found: list[Remote] = []
    with contextlib.ExitStack() as stack:

        def reach_second() -> str:
            found.extend(filter(None, [stack.enter_context(backend.second_remote())]))
            return "answers" if found else "none shares the root, so nothing is checked between nodes"

        yield "second node", reach_second
        probe = stack.enter_context(first.open(probing.Probe, folder))
        yield "file operations", lambda: _operations(probe, root)
        if not found:
            return
        if not _comes_to_see(backend, found[0], folder):
            yield "visibility", lambda: _not_shared(backend, first, found[0])
            return
        yield "visibility", lambda: _visibility(backend, probe, found[0], folder)
        yield "locks", lambda: _locks(probe, found[0], folder)


def _operations(probe: probing.Probe, root: str) -> str:
    lacking = probe.lacking()
    if cannot := [text for name, text in _NEEDED.items() if name in lacking]:
        cure = "move 'root' to a POSIX file system, and give the bucket's address in 'data' or 'store'"
        raise TrainflowError(f"{root} cannot {' or '.join(cannot)}, as happens on a mounted bucket; {cure}")
    if lacking:
        cure = "move 'root' to a file system that has them, if your datasets change often"
        raise Caveat(f"{root} has no hard links, so each version of a dataset is sent and kept in full; {cure}")
    return "rename, append and links work"


def _comes_to_see(backend: Backend, second: Remote, folder: str) -> bool:
    deadline = time.monotonic() + second.call(caching.seconds, folder, backend.cluster.cache_seconds) + _SLACK
    while not (is_seen := second.exists(folder)) and time.monotonic() < deadline:
        time.sleep(0.5)
    return is_seen


def _not_shared(backend: Backend, first: Remote, second: Remote) -> str:
    cure = "set 'shared_filesystem: false'" if backend.cluster.hosts else "put 'root' where all nodes see it"
    raise TrainflowError(f"{second.name} does not see the files of {first.name}; {cure}")


def _visibility(backend: Backend, probe: probing.Probe, second: Remote, folder: str) -> str:
    allowed = second.call(caching.seconds, folder, backend.cluster.cache_seconds)
    limit = max(allowed + _SLACK, _LONGEST_WAIT)
    second.call(probing.await_change, folder, 0)  # Now it remembers the files as they were.
    probe.change()
    delay = second.call(probing.await_change, folder, limit)
    if delay is None:
        cure = "set the cluster's 'cache_timeout' to the time for which the mount caches"
        raise TrainflowError(f"another node did not see a change within {limit} s; {cure}")
    found = f"another node saw a change after {delay:.0f} s"
    if delay > allowed + _SLACK:
        cure = f"set the cluster's 'cache_timeout' to at least {math.ceil(delay / 5) * 5}s"
        raise TrainflowError(f"{found}, and trainflow allows for {allowed} s; {cure}")
    return f"{found}, and trainflow waits {allowed} s after each attempt" if allowed else found


def _locks(probe: probing.Probe, second: Remote, folder: str) -> str:
    if probe.lock() and not second.call(probing.can_lock, folder):
        return "reach other nodes"
    cure = "if yours do, have it mounted with them (NFS: local_lock=none, Lustre: flock)"
    raise Caveat(f"flock does not reach other nodes. trainflow does not need it, but some programs do; {cure}")
