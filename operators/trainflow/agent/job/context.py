"""What every part of a job's agent knows from its start."""

from __future__ import annotations

from typing import NamedTuple

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder


class Context(NamedTuple):
    folder: AttemptFolder
    """The job's."""
    launch: Launch
    agent: int
    """This agent's place in `hosts`. It never changes, whereas a node's number belongs to one attempt."""
    hosts: list[str]
    cache: int
    """For how many seconds this machine may not see what another has written."""

    @property
    def agents(self) -> int:
        return min(len(self.hosts), self.launch.agents + self.launch.spares)

    @property
    def has_spares(self) -> bool:
        return self.agents > self.launch.agents

    @property
    def host(self) -> str:
        return self.hosts[self.agent]

    def attempt(self, number: int) -> AttemptFolder:
        return self.folder.run.attempt(number)
