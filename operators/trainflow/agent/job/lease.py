"""A node may train only while it hears the leader, can write to the run's folder, and has its keeper process.

The controller takes a node whose heartbeat is older than the lease as gone, and may then start the next attempt. So a
node that cannot reach the folder pauses its processes. They go on only once it is sure that nobody has stopped the job.
"""

from __future__ import annotations

import os
import signal
import time

from trainflow.agent import files, processes
from trainflow.agent.files import AgentError
from trainflow.agent.job.link import Link
from trainflow.agent.protocol.layout import AttemptFolder

_MARGIN = 2
"""The processes are paused this many seconds before anyone else can see the heartbeat as expired."""


def surely_held(seconds: int) -> float:
    """For how long after an agent's last sign of life nobody can see its lease as expired."""
    return seconds - _period(seconds) - 1


def _period(seconds: int) -> float:
    return min(seconds / 6, 10)


class Lease:
    def __init__(self, attempt: AttemptFolder, node: int, seconds: int, cache: int) -> None:
        self._attempt = attempt
        self._node = node
        self._seconds = seconds
        self._cache = cache
        self._period = _period(seconds)
        self.keeper = os.getppid()
        self._renewed = time.monotonic()
        self._lapsed = self._cleared = float("-inf")
        """When the heartbeat was last found too old, and up to when it is certain that the job was not stopped."""
        self._paused = False
        self._refusal: str | None = None
        processes.background(self._keep_renewing)

    @property
    def has_keeper(self) -> bool:
        return os.getppid() == self.keeper

    @property
    def is_waiting(self) -> bool:
        """The file system does not answer, or the processes are still paused because it did not."""
        return self._paused or time.monotonic() - self._renewed > 2 * self._period

    def check(self, leader: Link) -> None:
        now = time.monotonic()
        if not self.has_keeper:
            raise AgentError("its keeper was killed")
        if self._refusal or now - self._renewed > files.PATIENCE:
            raise AgentError(f"the run directory cannot be written: {self._refusal or 'no answer for an hour'}")
        if self.is_waiting:
            leader.send("waiting")  # The ranks have not stalled.
        if now - self._renewed > self._seconds - _MARGIN:
            self._lapsed = now
            self._signal(signal.SIGSTOP)
            self._announce(leader, True, "has paused its ranks, since it cannot reach the run's folder")
        elif self._paused and self._cleared > self._lapsed:
            self._signal(signal.SIGCONT)
            self._announce(leader, False, "can reach the run's folder again, and its ranks go on")

    def _signal(self, number: int) -> None:
        processes.send(set(processes.descendants(self.keeper)) - {os.getpid()}, number)

    def _announce(self, leader: Link, paused: bool, news: str) -> None:
        if paused != self._paused:
            leader.send("output", text=f"[trainflow] node {self._node} {news}\n")
        self._paused = paused

    def _keep_renewing(self) -> None:
        started = unrefused = self._renewed
        while True:
            time.sleep(max(0, started + (1 if self.is_waiting else self._period) - time.monotonic()))
            started = time.monotonic()
            try:
                os.utime(self._attempt.heartbeat(self._node))
                self._renewed = unrefused = started
                if self._paused and not files.exists(self._attempt.stop):
                    self._cleared = started - self._cache
            except OSError as error:
                if files.is_passing(error):
                    unrefused = started
                elif started - unrefused > self._seconds + self._cache:  # The folder was deleted, say.
                    self._refusal = error.strerror
