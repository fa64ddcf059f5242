"""Readies a node for its ranks: runs `setup` once, and the health check before each attempt."""

from __future__ import annotations

import json
import os
import signal
import time
from typing import Callable

from trainflow.agent import processes, signs
from trainflow.agent.job import environment
from trainflow.agent.job.builder import Builder
from trainflow.agent.job.children import Child, Start
from trainflow.agent.job.lease import Lease
from trainflow.agent.job.tools import slurm
from trainflow.agent.observations import EventKind
from trainflow.agent.processes import background
from trainflow.agent.protocol.layout import AttemptFolder

_SRUN_SECONDS = 30


class NotReady(Exception):
    def __init__(self, event: EventKind, message: str, tail: str = "") -> None:
        super().__init__(message)
        self.event = event
        self.tail = tail


def run_steps(builder: Builder, start: Callable[[Start], Child], lease: Lease) -> None:
    """Leaves the shell's state in `builder`."""
    launch, index = builder.launch, builder.index
    reader, writer = os.pipe()
    argv, env = environment.setup_command(builder.setup, builder.env, builder.wanted, builder.cwd, writer)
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
            raise NotReady("no_activity", problem, child.pump.tail)
        child.thread.join(1)
    reading.join(5 if child.code == 0 else 0)
    if child.code or not any(chunks):
        how = f"failed with status {child.code}" if child.code else "left the shell; remove its 'exit' or 'exec'"
        raise NotReady("not_started", f"setup {how}", child.pump.tail)
    report = json.loads(chunks[0])
    environment.adopt(report)
    builder.env, builder.cwd = report["env"], report["cwd"]


def check_health(builder: Builder, attempt: AttemptFolder) -> dict[str, str]:
    """The hosts that fail the health check, each with the reason. It runs where `setup` left off, in no container."""
    context, launch = builder.context, builder.launch
    if not launch.health_check:
        return {}
    limit, argv = launch.limits.health_timeout, ["bash", "-eo", "pipefail", "-c", launch.health_check]
    through_srun = launch.placement.first_node_only and len(context.hosts) > 1
    if through_srun:
        argv = slurm.on_each_node(["timeout", "--signal=KILL", str(limit), *argv], len(context.hosts))
    log = attempt.log(f"health-{context.agent}")
    child = Child(Start("the health check", argv, builder.env, builder.cwd, [log]), builder.mask)
    child.thread.join(limit + _SRUN_SECONDS * through_srun)
    if child.code == 0:
        return {}
    lines = list(child.pump.recent)
    said = "".join(f": {line.strip()}" for line in [each for each in lines if each and "srun: " not in each][-1:])
    if child.code in (126, 127):
        raise NotReady("not_started", f"the health check cannot be run{said}; check recovery.health_check")
    how = f"did not end within {limit} s" if child.code is None else f"exited with status {child.code}"
    processes.send(child.members(), signal.SIGKILL)
    hosts = signs.hosts_of_failed_tasks(lines) if through_srun else [context.host]
    if not hosts:
        raise NotReady("unhealthy", f"the health check {how}", child.pump.tail)
    return dict.fromkeys(hosts, f"its health check {how}{said}")
