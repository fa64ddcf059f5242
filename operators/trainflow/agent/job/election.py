"""How a node finds its leader: the first agent at the start, and the next in line when a leader is lost.

Two parts of a job that cannot reach each other must not both train. On a shared file system, a part goes on only once
the heartbeats of all other agents have ended. Otherwise it goes on if the others are too few to train, or if it is the
larger part. A tie goes against the sitting leader, so that one spare can replace one node.
"""

from __future__ import annotations

import os
import socket
import time
from typing import Callable

from trainflow.agent import files
from trainflow.agent.job import link
from trainflow.agent.job.context import Context
from trainflow.agent.job.logbook import Memory

SECONDS = 10
"""How long the nodes give one agent to take the lead, and how long it then waits for them."""


def listen(context: Context, token: str, accept: Callable[[socket.socket], object]) -> None:
    interface = "127.0.0.1" if list(context.launch.placement.leader or context.hosts[:1]) == ["127.0.0.1"] else ""
    link.listen(_name(context, context.agent), token, interface, accept)


def reach_the_first(context: Context, token: str, is_signalled: Callable[[], bool]) -> socket.socket:
    folder, addresses = context.folder, list(context.launch.placement.leader or context.hosts[:1])
    deadline, pause = time.monotonic() + context.launch.limits.start_timeout + context.cache + 5, 0.02
    while not (connection := link.connect(_name(context, 0), token, addresses)):
        status = files.patiently(lambda: files.read_json(folder.status)) or {}
        over = status.get("state") == "ended" or os.path.exists(folder.stop)
        if over or is_signalled() or time.monotonic() > deadline:
            raise files.AgentError(f"the leader at {' or '.join(addresses)} could not be reached")
        pause = min(pause * 1.3, 1)
        time.sleep(pause)
    return connection


def has_a_successor(context: Context, memory: Memory) -> bool:
    """Whether the job could go on without its leader's node."""
    others = set(memory["usable"]) - {memory["leader"]}
    is_over = memory["status"]["state"] == "ended" or memory["leader"] == context.agent
    return bool(context.launch.restart) and not is_over and len(others) >= context.launch.agents


def reach_the_next(context: Context, token: str, memory: Memory, hung_up: bool) -> socket.socket | None:
    """None if it is this agent's turn to lead. A leader that is alive after all tells the node to leave."""
    addresses, old = dict(memory["members"]), memory["leader"]
    if hung_up and (connection := link.connect(_name(context, old), token, [addresses[old]])):
        return connection
    # If all of these are gone too, the rest are too few to train.
    for agent in sorted(addresses.keys() - {old})[: context.launch.spares]:
        if agent == context.agent:
            return None
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            if connection := link.connect(_name(context, agent), token, [addresses[agent]]):
                return connection
            time.sleep(0.02)
    raise files.AgentError("the leader is gone, and no other node has taken its place")


def may_go_on(needed: int, present: int, silent: int, is_sitting: bool) -> bool:
    """Where the hosts share no file system. `silent` counts those that may be alive, but do not answer."""
    return silent < needed or present > silent or (present == silent and not is_sitting)


def _name(context: Context, agent: int) -> str:
    return f"{context.launch.job}/{agent}"
