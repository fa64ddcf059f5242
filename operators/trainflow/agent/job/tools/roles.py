"""For ranks that each listen on a port of their own and must know each other's, as TensorFlow's do."""

from __future__ import annotations

import json
from typing import Any, Sequence

from trainflow.agent import reservations
from trainflow.agent.protocol.launch import Launch


def describe(launch: Launch) -> dict[str, Any]:
    return {"ports": [reservations.reserve_port(launch.job) for _ in range(launch.slots)]}


def addresses_by_role(roles: Sequence[str], peers: Sequence[dict[str, Any]]) -> str:
    """As JSON. `peers` holds each node's address, and what `describe` returned there."""
    addresses = [f"{peer['address']}:{port}" for peer in peers for port in peer["ports"]]
    cluster: dict[str, list[str]] = {}
    for role, address in zip(roles, addresses):
        cluster.setdefault(role, []).append(address)
    return json.dumps(cluster)
