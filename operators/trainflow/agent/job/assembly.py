"""The leader's part before the ranks start: gathers the agents, checks their health, and chooses which ones train."""

from __future__ import annotations

import random
import time

from trainflow.agent.job.context import Context
from trainflow.agent.job.crew import Crew, Ended
from trainflow.agent.observations import Event
from trainflow.agent.protocol.documents import Status


def join(context: Context, crew: Crew) -> None:
    """Once enough agents are there, a spare gets the length of a lease to follow."""
    limits = context.launch.limits
    deadline = time.monotonic() + limits.start_timeout + context.cache
    while len(crew.peers) + len(crew.lost) < context.agents and time.monotonic() < deadline:
        if len(crew.peers) >= crew.needed:
            deadline = min(deadline, time.monotonic() + limits.lease + context.cache)
        crew.next()
    if len(crew.peers) < crew.needed:
        absent = ", ".join([context.hosts[agent] for agent in range(context.agents) if agent not in crew.peers][:8])
        problem = f"only {len(crew.peers)} of {crew.needed} nodes joined within {limits.start_timeout} s"
        cure = "check that they can reach the first, or raise recovery.start_timeout"
        raise Ended(Event("not_started", f"{problem} (missing: {absent}); {cure}"))
    crew.close_the_door()


def reserve(crew: Crew) -> str | None:
    """All hosts or none, so that two jobs cannot each hold what the other waits for. Returns what is in the way."""
    crew.broadcast("reserve")
    replies = sorted(crew.gather("reserved").items())
    taken = [f"{crew.peers[agent].name} is in use by {reply['holder']}" for agent, reply in replies if reply["holder"]]
    if taken:
        crew.broadcast("release")
        crew.pause(random.uniform(0.5, 1.5))
    return next(iter(taken), None)


def check_health(context: Context, crew: Crew, attempt: int) -> None:
    """Raises Ended if too few nodes are left. Each node's log goes into the folder of `attempt`."""
    crew.broadcast("check", attempt=attempt)
    failed: dict[str, str] = {}
    for agent, reply in sorted(crew.gather("checked").items()):
        failed.update(reply["failed"])
        if peer := crew.peers.get(agent):
            peer.facts = reply["facts"]
    crew.blame(failed)
    if not crew.may_go_on:
        host, reason = next(iter(failed.items()), (context.host, "too few nodes are left"))
        raise Ended(Event("unhealthy", f"{host} cannot be used: {reason}", host))


def seat(context: Context, crew: Crew) -> list[str]:
    """Choose the agents that train, and send away those that never will. Returns the hosts, in the nodes' order."""
    usable = crew.usable
    for agent in crew.peers.keys() - {*usable, context.agent}:
        crew.dismiss(agent)
    crew.seated = usable[: crew.needed]
    if context.launch.placement.first_node_only:
        return context.hosts
    return [context.hosts[agent] for agent in crew.seated]


def arrange(crew: Crew, status: Status, port: int) -> None:
    """Tell each agent its place in the attempt. An idle one gets a number past the last node's."""
    peers = [{"address": crew.peers[agent].address, **crew.peers[agent].facts} for agent in crew.seated]
    attempt = {"attempt": status["attempt"], "resumed_from": status["resumed_from"], "hosts": status["nodes"]}
    for node, agent in enumerate([*crew.seated, *sorted(crew.peers.keys() - crew.seated)]):
        crew.peers[agent].link.send("arrange", node=node, peers=peers, port=port, **attempt)
    crew.gather("arranged")
