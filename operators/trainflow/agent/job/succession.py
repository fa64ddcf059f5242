"""How a job goes on without some of its agents, the leader's included. `election` has the rule that makes it safe."""

from __future__ import annotations

import time
from typing import cast

from trainflow.agent import files, policy
from trainflow.agent.job import election
from trainflow.agent.job.context import Context
from trainflow.agent.job.crew import Crew, Ended
from trainflow.agent.job.logbook import Logbook, Memory, Superseded
from trainflow.agent.observations import Event, Observed
from trainflow.agent.protocol.documents import Diagnosis
from trainflow.agent.serve import attempts


def take_over(context: Context, crew: Crew, book: Logbook, memory: Memory, hung_up: bool) -> Diagnosis:
    """Gather the nodes of a leader that is gone. Returns how its attempt ended, or raises Superseded."""
    expected = {agent for agent, _ in memory["members"]} - {memory["leader"]}
    crew.blamed, old = memory["blamed"], context.hosts[memory["leader"]]
    deadline = time.monotonic() + election.SECONDS
    while expected - crew.peers.keys() and time.monotonic() < deadline:
        crew.receive()
    crew.close_the_door()
    crew.silent = len(expected - crew.peers.keys()) + (not hung_up)
    is_alone = context.launch.placement.shared or election.may_go_on(crew.needed, len(crew.peers), crew.silent, False)
    if len(crew.usable) < crew.needed or not is_alone:
        raise Superseded("the leader is gone, and too few nodes are left")
    crew.silent *= context.launch.placement.shared  # Otherwise they have been outvoted, and do not count again.
    try:
        await_absent(context, crew, is_sitting=False)
    except (Ended, files.AgentError) as error:
        raise Superseded(f"the leader is gone, and this node cannot lead: {error or 'the job is ending'}") from None
    book.on_disk()
    book.say(f"{context.host} leads the job in place of {old}")
    if "cause" in book.status:
        return cast(Diagnosis, {key: value for key, value in book.status.items() if key != "blamed"})
    problem = f"the agent on {old} died" if hung_up else f"{old} was silent for {context.launch.limits.lease} s"
    book.mark("failed", 0 if hung_up else context.launch.limits.lease)
    return policy.diagnose(Observed(Event("node_lost", problem, old)))


def await_absent(context: Context, crew: Crew, is_sitting: bool) -> None:
    """On a shared file system, returns once no agent outside the crew can still train.

    Of two parts of a job that wait for each other, the one with the sitting leader waits longer.
    """
    if not context.launch.placement.shared or len(crew.peers) == context.agents:
        return
    lease = context.launch.limits.lease
    # An agent that has hung up and then missed two heartbeats is dead. A silent one gets its whole lease.
    expires = (lease if crew.silent else lease / 3 + 1) + context.cache
    patience = lease + context.cache + election.SECONDS * (1 + is_sitting * (context.launch.spares + 2))
    deadline = time.monotonic() + patience * (1 + is_sitting)
    while alive := set(files.patiently(lambda: attempts.leases(context.folder.path, expires))) - crew.peers.keys():
        if time.monotonic() > deadline:
            raise files.AgentError(f"{context.hosts[min(alive)]} does not answer, but may still be training")
        crew.pause(0.05)
