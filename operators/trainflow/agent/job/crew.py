"""The leader's side of its connections: which agents there are, which of them train, and what they say."""

from __future__ import annotations

import queue
import socket
import time
from typing import Any, Callable, Iterable, Sequence, TypeVar

from trainflow.agent.job import election
from trainflow.agent.job.calls import OwnDisk, Peer
from trainflow.agent.job.context import Context
from trainflow.agent.job.link import Link, Message
from trainflow.agent.job.logbook import Logbook
from trainflow.agent.observations import Event, Exit, Observed
from trainflow.agent.processes import background
from trainflow.agent.protocol.documents import StopRequest
from trainflow.agent.protocol.requests import Disk

T = TypeVar("T")

TICK = 0.1


class Ended(Exception):
    """The attempt is over."""

    def __init__(
        self, event: Event | None = None, failures: Sequence[Exit] = (), stop: StopRequest | None = None
    ) -> None:
        self.observed = Observed(event, failures, stop)


class Crew:
    def __init__(self, context: Context, book: Logbook, check: Callable[[], None]) -> None:
        """`check` raises Ended if something outside the nodes has ended the attempt."""
        self._context = context
        self._book = book
        self._check = check
        self._inbox: queue.SimpleQueue[tuple[Link | None, Message]] = queue.SimpleQueue()
        self._accepted: list[Link] = []
        self._agents: dict[Link, int] = {}
        self._next_roll_call = self._next_check = 0.0
        self._own_disk = OwnDisk(context.host)
        self.needed = context.launch.agents
        self.is_open = True
        """An agent that says hello may still join."""
        self.peers: dict[int, Peer] = {}
        self.seated: list[int] = []
        """The agent that is each node of the attempt. Empty between attempts."""
        self.blamed: dict[str, str] = {}
        self.lost: dict[int, Event] = {}
        self.silent = 0
        self.warned = float("-inf")

    @property
    def usable(self) -> list[int]:
        if self.blamed and self._context.launch.placement.first_node_only:
            return []
        peers = [(agent, peer) for agent, peer in sorted(self.peers.items()) if peer.machine not in self.blamed]
        return [agent for agent, peer in peers if not (peer.is_signalled or peer.is_unfit)]

    @property
    def may_go_on(self) -> bool:
        if len(self.usable) < self.needed:
            return False
        return self._context.launch.placement.shared or election.may_go_on(
            self.needed, len(self.peers), self.silent, True
        )

    @property
    def disks(self) -> list[Disk]:
        return [peer for _, peer in sorted(self.peers.items())] if self.has_many_disks else [self._own_disk]

    @property
    def usable_disks(self) -> list[Disk]:
        peers = dict(self.peers)
        return [peers[agent] for agent in self.usable] if self.has_many_disks else self.disks

    @property
    def has_many_disks(self) -> bool:
        return self._context.agents > 1 and not self._context.launch.placement.shared

    def accept(self, connection: socket.socket) -> None:
        """The leader's own node comes first."""
        self._accepted.append(Link(connection, self._deliver))

    def close_the_door(self) -> None:
        """The addresses over which the agents have just reached each other are known to work."""
        self.is_open = False
        for agent, peer in self.peers.items():
            if agent != self._context.agent:
                peer.address = peer.link.connection.getpeername()[0]
                self.peers[self._context.agent].address = peer.link.connection.getsockname()[0]

    def blame(self, reasons: dict[str, str]) -> None:
        """`reasons` is by host. What is kept is the machine, which may hold several."""
        machines = {peer.name: peer.machine for peer in self.peers.values()}
        for host, reason in reasons.items():
            if (machine := machines.get(host, host)) not in self.blamed:
                self.blamed[machine] = self._book.status["blamed"][machine] = reason
                self._book.say(f"{machine} will not be used again: {reason}")

    def broadcast(self, kind: str, **fields: Any) -> None:
        for peer in self.peers.values():
            peer.link.send(kind, **fields)

    def gather(
        self, kind: str, agents: Iterable[int] | None = None, seconds: float = float("inf")
    ) -> dict[int, Message]:
        """The message of this kind from each agent that is still there, or from those that sent it in time."""
        replies, deadline = {}, time.monotonic() + seconds
        awaited = set(self.peers if agents is None else agents)
        while awaited and time.monotonic() < deadline:
            message = self.next()
            if message and message["kind"] in (kind, "lost"):
                awaited.discard(agent := message.pop("agent"))
                if message.pop("kind") == kind:
                    replies[agent] = message
        return replies

    def meanwhile(self, work: Callable[[], T]) -> T:
        """Do `work`, which may call the nodes or take long, while still listening to them."""
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            self._inbox.put((None, {}))

        background(run)
        while not (results or errors):
            self.next()
        if errors:
            raise errors[0]
        return results[0]

    def pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.next()

    def next(self, timeout: float = TICK) -> Message | None:
        """The next message that the current phase must handle. Raises if anything has ended the attempt."""
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + 2 * TICK
            self._check()
        if not (message := self.receive(timeout)):
            return None
        kind, agent = message["kind"], message["agent"]
        if kind == "failed":
            problem = f"{self._describe(agent)}: {message['message']}"
            self.peers[agent].is_unfit = agent not in self.seated
            if agent in self.seated or not self.may_go_on:
                raise Ended(Event(message["event"], problem, self._context.hosts[agent], message["tail"]))
            self._book.say(f"{problem}; the job goes on without it")
            return {"kind": "lost", "agent": agent}
        if kind in ("lost", "signalled"):
            if agent in (*self.seated, self._context.agent) or not (self.may_go_on or self._expects_more):
                raise Ended(message["event"])
            self._book.say(f"{message['event'].message}; it was idle, and the job goes on")
            self.dismiss(agent)
            return {"kind": "lost", "agent": agent}
        if kind == "relay" and self.seated:
            self.peers[self.seated[message["to"]]].link.send(**message["message"])
        return message

    def receive(self, timeout: float = TICK) -> Message | None:
        """Like `next`, but it only keeps count of the agents, and never raises."""
        self._call_the_roll()
        try:
            link, message = self._inbox.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None
        if link and message["kind"] == "hello":
            self._admit(link, message)
        if not link or link not in self._agents:
            return None
        kind, agent = message["kind"], self._agents[link]
        if kind == "closed":
            where, limit = self._describe(agent), self._context.launch.limits.lease
            problem = f"{where} was silent for {limit} s" if "is_silent" in message else f"the agent on {where} died"
            self.silent += "is_silent" in message
            self.lost[agent] = Event("node_lost", problem, self._context.hosts[agent])
            self.dismiss(agent)
            return {"kind": "lost", "agent": agent, "event": self.lost[agent]}
        if kind == "signalled":
            self.peers[agent].is_signalled = True
            message["event"] = Event("signalled", f"{self._describe(agent)} was sent {message['signal']}")
        if kind == "stopped" and message["has_survivors"]:
            self.peers[agent].is_unfit = True
            self._book.say(f"{self._describe(agent)} has a process that cannot be killed, so the job leaves it out")
        if kind == "warned":
            self.warned = time.monotonic()
        return {**message, "agent": agent}

    def dismiss(self, agent: int) -> None:
        if peer := self.peers.pop(agent, None):
            del self._agents[peer.link]
            peer.link.send("leave", code=1)
            peer.give_up()

    def dismiss_all(self, code: int, reason: str | None = None) -> None:
        own, *others = self._accepted
        for link in others:  # Even one whose hello has not been read.
            link.send("leave", code=code, reason=reason)
        deadline = time.monotonic() + 2
        while any(link.open for link in others if link in self._agents) and time.monotonic() < deadline:
            time.sleep(0.005)
        # Last, since the leader's process ends with its node.
        own.send("leave", code=code, reason=reason)

    @property
    def _expects_more(self) -> bool:
        return self.is_open and self._context.agents - len(self.lost) >= self.needed

    def _describe(self, agent: int) -> str:
        host = self._context.hosts[agent]
        if agent in self.seated:
            return f"node {self.seated.index(agent)} ({host})"
        return host if self._context.has_spares else f"node {agent} ({host})"

    def _admit(self, link: Link, hello: Message) -> None:
        agent = hello["agent"]
        if self.is_open and agent not in self.peers and agent not in self.lost:
            self._agents[link] = agent
            self.peers[agent] = Peer(link, self._context.hosts[agent], hello["machine"])
        else:
            link.send("leave", code=1)

    def _call_the_roll(self) -> None:
        if time.monotonic() > self._next_roll_call:
            self._next_roll_call = time.monotonic() + 2 * TICK
            for link in self._agents:
                if link.silence > self._context.launch.limits.lease:
                    self._inbox.put((link, {"kind": "closed", "is_silent": True}))

    def _deliver(self, link: Link, message: Message) -> None:
        """Runs on the link's thread, so that output does not queue up in memory while the leader is busy."""
        if message["kind"] == "output":
            self._book.write(message["text"])
        elif message["kind"] != "reply":
            self._inbox.put((link, message))
        elif peer := self.peers.get(self._agents.get(link, -1)):
            del message["kind"]
            peer.on_reply(**message)
