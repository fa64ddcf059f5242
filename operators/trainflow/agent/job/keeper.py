"""The first process of a job on each node: it takes the attempt's lock, runs the node, and cleans up after it."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import time
from typing import Callable

from trainflow.agent import caching, files, permissions
from trainflow.agent.job import stacks
from trainflow.agent.job.context import Context
from trainflow.agent.job.lease import surely_held
from trainflow.agent.job.node import Node
from trainflow.agent.processes import STOP_SIGNALS, background, kill_descendants, prctl, send
from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder

DUPLICATE = 75
_PR_SET_CHILD_SUBREAPER = 36
_PULSE = 0.25


def main(arguments: list[str]) -> int:
    """`node ATTEMPT_FOLDER [FIRST_INDEX]`; a scheduler's variable, if any, is added to the index."""
    permissions.guard_umask()
    folder, *first = arguments
    attempt = AttemptFolder(folder)
    launch = read_launch(attempt)
    cache = files.patiently(lambda: caching.seconds(folder, launch.limits.cache_timeout))
    placement = launch.placement
    index = int(first[0] if first else 0) + int(os.environ.get(placement.index_variable, "0"))
    hosts = list(placement.hosts or os.environ["TRAINFLOW_HOSTS"].split())
    if placement.first_host_is_vital and launch.spares and len(hosts) > launch.agents:
        index, hosts = (index - 1) % len(hosts), [*hosts[1:], hosts[0]]
    identity = os.environ.get(placement.identity_variable, "")
    if not files.patiently(lambda: _take_lock(attempt, index, identity)):
        print(f"trainflow: {launch.job} has been started before; this duplicate exits", file=sys.stderr)
        return DUPLICATE
    opened = files.patiently(lambda: files.touch(attempt.heartbeat(index)))
    context = Context(attempt, launch, index, hosts, cache)
    patience = surely_held(launch.limits.lease) if context.has_spares else None
    status = _run_and_clean_up(lambda: Node(context, opened).run(), patience)
    if launch.scratch and not placement.first_node_only:
        files.remove(launch.scratch.folder)
    with contextlib.suppress(OSError):  # The heartbeat also expires, and the controller removes the secrets too.
        files.remove(attempt.heartbeat(index))
        files.remove(stacks.recorder_folder(context))
        if not placement.shared:
            files.remove(os.path.dirname(attempt.secrets))
    return status


def read_launch(attempt: AttemptFolder) -> Launch:
    return Launch.from_json(files.await_json(attempt.launch, files.patiently(lambda: caching.seconds(attempt.path))))


def _take_lock(attempt: AttemptFolder, index: int, identity: str) -> bool:
    """The first job to arrive owns the attempt, and each of its nodes runs once."""
    with contextlib.suppress(FileExistsError):
        os.symlink(f"job:{identity}", attempt.lock)
    caching.await_name(attempt.lock)
    if os.readlink(attempt.lock) != f"job:{identity}":
        return False
    for folder in (attempt.logs, attempt.nodes):
        files.make_folder(folder)
    try:
        os.mkdir(attempt.node(index))
    except FileExistsError:
        return False
    return True


def _run_and_clean_up(work: Callable[[], int], patience: float | None) -> int:
    """Run `work` in a child, and kill all that descends from it when it ends or is frozen for `patience` seconds.

    The keeper adopts orphans, so a rank cannot escape by forking twice. `work` must unblock STOP_SIGNALS once it
    handles them, and should end if the keeper dies.
    """
    prctl(_PR_SET_CHILD_SUBREAPER, 1)()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pulse = mmap.mmap(-1, 1)
    child = os.fork()
    if child == 0:
        code = 1
        try:
            if patience:
                background(_keep_pulsing, pulse)
            code = work()
        except BaseException:
            import traceback

            traceback.print_exc()
        finally:
            os._exit(code)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: send([child], number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if patience:
        background(_kill_without_a_pulse, pulse, patience)
    pid, status = os.wait()
    while pid != child:
        pid, status = os.wait()
    kill_descendants(os.getpid())
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)


def _keep_pulsing(pulse: mmap.mmap) -> None:
    while True:
        pulse[0] = 1
        time.sleep(_PULSE)


def _kill_without_a_pulse(pulse: mmap.mmap, patience: float) -> None:
    """A frozen agent cannot stop its ranks before a spare takes over. A suspended job is not frozen."""
    missed = 0
    while missed * _PULSE < patience:
        time.sleep(_PULSE)
        missed, pulse[0] = 0 if pulse[0] else missed + 1, 0
    kill_descendants(os.getpid())
