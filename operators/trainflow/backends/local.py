"""This machine, as a cluster of one host that needs no SSH."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from trainflow.agent.protocol.launch import Placement
from trainflow.backends.attempt import Attempt
from trainflow.backends.hosts import Host
from trainflow.backends.ssh import SshBackend
from trainflow.spec.config import Config
from trainflow.transport.channel import LocalTransport


class LocalBackend(SshBackend):
    @staticmethod
    def render(attempt: Attempt, hosts: Sequence[str]) -> tuple[Placement, dict[str, str]]:
        placement = Placement(
            hosts=["localhost"],
            exclusive=bool(attempt.config.model.resources.devices),
            # So that `python` is the one that trainflow runs in, whether or not its environment is activated.
            path=os.path.dirname(attempt.config.cluster.python) or None,
            defaults={"GLOO_SOCKET_IFNAME": "lo"},
            assigns_devices=True,
        )
        return placement, {}

    @staticmethod
    def ignored(config: Config) -> Iterator[str]:
        if config.model.recovery.spares:
            yield "recovery.spares is not used: this machine is the only node"

    @cached_property
    def machines(self) -> dict[str, Host]:
        return {"localhost": Host(LocalTransport(), self.cluster)}
