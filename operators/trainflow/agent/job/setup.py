"""Readies a node for its ranks: checks the data, and runs `setup`."""

from __future__ import annotations

import json
import os
import time
from typing import Callable

from trainflow.agent import trees
from trainflow.agent.checkpoints.reading import written
from trainflow.agent.job import environment
from trainflow.agent.job.builder import Builder
from trainflow.agent.job.children import Child, Start
from trainflow.agent.job.lease import Lease
from trainflow.agent.observations import EventKind
from trainflow.agent.processes import background
from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder


class NotReady(Exception):
    def __init__(self, event: EventKind, message: str, tail: str = "") -> None:
        super().__init__(message)
        self.event = event
        self.tail = tail


def check_data(attempt: AttemptFolder, launch: Launch, cache: int) -> None:
    """A purge may have taken files while the job was queued."""
    root = attempt.run.root
    if lost := trees.incomplete(root.path, launch.trees):
        time.sleep(cache)
        if lost := trees.incomplete(root.path, lost):
            raise NotReady("data_lost", f"{root.tree(lost[0])} has lost files since it was staged")


def lost_code(attempt: AttemptFolder, launch: Launch, cache: int) -> str | None:
    """A file of the code that a purge has taken. Asked before any node's `setup`, which may move files itself."""
    names = written.packed_sizes(attempt.run) if launch.code != attempt.run.code(None) else ()
    if lost := [path for name in names if not os.path.lexists(path := os.path.join(launch.code, name))]:
        time.sleep(cache)
    return next((path for path in lost if not os.path.lexists(path)), None)


def run_steps(builder: Builder, start: Callable[[Start], Child], lease: Lease) -> None:
    """Leaves the shell's state in `builder`."""
    launch, index = builder.launch, builder.index
    reader, writer = os.pipe()
    argv, env = environment.setup_command(launch.setup, builder.env, builder.wanted, builder.cwd, writer)
    logs = [builder.attempt.log(f"setup-{index}")]
    child = start(Start(f"setup {index}", argv, env, builder.cwd, logs, descriptors=[writer], may_daemonize=True))
    os.close(writer)
    chunks: list[bytes] = []
    reading = background(lambda: chunks.append(open(reader, "rb").readline()))  # noqa: SIM115
    limit = launch.limits.setup_timeout
    while child.thread.is_alive():
        if lease.is_waiting:
            child.pump.active = time.monotonic()
        if limit and time.monotonic() - child.pump.active > limit:
            problem = f"setup printed nothing for {limit} s; if it needs longer, raise recovery.setup_timeout"
            raise NotReady("no_activity", problem, "\n".join(child.pump.tail))
        child.thread.join(1)
    reading.join(5 if child.code == 0 else 0)
    if child.code or not any(chunks):
        how = f"failed with status {child.code}" if child.code else "left the shell; remove its 'exit' or 'exec'"
        raise NotReady("not_started", f"setup {how}", "\n".join(child.pump.tail))
    report = json.loads(chunks[0])
    environment.adopt(report)
    builder.env, builder.cwd = report["env"], report["cwd"]
