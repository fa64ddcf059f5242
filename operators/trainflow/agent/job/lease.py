"""A node may train only while it hears the leader, can write to the run's folder, and has its keeper process."""

from __future__ import annotations

import contextlib
import os
import time

from trainflow.agent.files import AgentError
from trainflow.agent.job.link import Link
from trainflow.agent.processes import background


class Lease:
    def __init__(self, heartbeat: str, seconds: int) -> None:
        self.heartbeat = heartbeat
        self.seconds = seconds
        self.keeper = os.getppid()
        self.renewed = time.monotonic()
        background(self._renew)

    @property
    def has_keeper(self) -> bool:
        return os.getppid() == self.keeper

    def check(self, leader: Link) -> None:
        oldest = time.monotonic() - self.seconds
        if leader.heard < oldest:
            raise AgentError("the leader has fallen silent")
        # Early, so that the ranks are dead by the time that anyone else sees the heartbeat as expired.
        if self.renewed < oldest + 2:
            raise AgentError("the run directory cannot be written")
        if not self.has_keeper:
            raise AgentError("its keeper was killed")

    def _renew(self) -> None:
        while True:
            time.sleep(min(self.seconds / 6, 10))
            started = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self.heartbeat)
                self.renewed = started
