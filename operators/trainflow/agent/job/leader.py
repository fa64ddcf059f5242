"""Runs on the first node. Starts all nodes together, watches them, stops them, and reports how the job ended."""

from __future__ import annotations

import contextlib
import os
import queue
import random
import socket
import threading
import time
from typing import Any, Sequence, cast

from trainflow.agent import expiry, files, policy, reservations
from trainflow.agent.job import setup
from trainflow.agent.job.deadline import warning_time
from trainflow.agent.job.link import Link, Message
from trainflow.agent.observations import Event, Exit, Observed
from trainflow.agent.protocol.documents import Cause, Status, StopRequest
from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import FORMAT, AttemptFolder

_TICK = 0.1
_GRACE_AFTER_FAILURE = 5
_WARNING_HOLDS = 900
_SETTLE = 0.3
_SETTLE_FOR_CAUSE = 3.0


class _Ended(Exception):
    def __init__(
        self, event: Event | None = None, failures: Sequence[Exit] = (), stop: StopRequest | None = None
    ) -> None:
        self.observed = Observed(event, failures, stop)


class Leader:
    def __init__(self, attempt: AttemptFolder, launch: Launch, hosts: list[str], cache: int) -> None:
        self.attempt = attempt
        self.launch = launch
        self.limits = launch.limits
        self.hosts = hosts
        self.cache = cache
        self.size = launch.agents
        self.inbox: queue.SimpleQueue[tuple[Link, Message]] = queue.SimpleQueue()
        self.accepted: list[Link] = []
        self.nodes: dict[Link, int] = {}
        self.links: dict[int, Link] = {}
        self.writing = threading.Lock()
        self.active: float | None = None
        self.warned = float("-inf")
        self.next_check = 0.0
        self._restart_clock()

    def accept(self, connection: socket.socket) -> None:
        self.accepted.append(Link(connection, self._deliver))

    def run(self) -> None:
        try:
            self._lead()
        except _Ended as ended:
            observed = ended.observed
        except Exception as error:
            observed = Observed(Event("not_started", files.explain(error)))
        diagnosis = policy.diagnose(observed)
        try:
            self._stop(diagnosis["cause"], observed.stop or {})
            with contextlib.suppress(OSError):  # The controller removes them too.
                files.remove(os.path.dirname(self.attempt.secrets))
            self._report(cast(Status, {"state": "ended", **diagnosis}))
        finally:
            for link in self.accepted:  # Even one whose hello has not been read, this node's own included.
                link.send("leave", code=int(diagnosis["cause"] != "completed"))

    def _lead(self) -> None:
        self._report({"state": "starting"})
        expiry.keep_enforcing(self.attempt)
        peers = self._join()
        if self.launch.placement.exclusive:
            self._reserve_hosts()
            self._restart_clock()
        if lost := files.patiently(lambda: setup.lost_code(self.attempt, self.launch, self.cache)):
            raise _Ended(Event("data_lost", f"{lost} is gone since the code was unpacked"))
        self._broadcast("prepare")
        for node, facts in self._gather("prepared").items():
            peers[node].update(facts)
        self._broadcast("arrange", peers=peers, port=reservations.reserve_port(self.launch.job))
        self._gather("arranged")
        self._report({"state": "running"})
        self._broadcast("start")
        self.active = time.monotonic()
        self._supervise()

    def _join(self) -> list[dict[str, Any]]:
        deadline = time.monotonic() + self.limits.start_timeout + self.cache
        while len(self.links) < self.size:
            if time.monotonic() > deadline:
                absent = ", ".join([self.hosts[node] for node in range(self.size) if node not in self.links][:8])
                problem = f"only {len(self.links)} of {self.size} nodes joined within {self.limits.start_timeout} s"
                cure = "check that they can reach the first, or raise recovery.start_timeout"
                raise _Ended(Event("not_started", f"{problem} (missing: {absent}); {cure}"))
            self._next()
        if self.size == 1:
            return [{"address": "127.0.0.1"}]
        # The addresses over which the nodes have just reached each other are known to work.
        others = [self.links[node].connection.getpeername()[0] for node in range(1, self.size)]
        return [{"address": address} for address in (self.links[1].connection.getsockname()[0], *others)]

    def _reserve_hosts(self) -> None:
        """All hosts or none, so that two jobs cannot each hold what the other waits for."""
        while True:
            self._broadcast("reserve")
            replies = self._gather("reserved")
            taken = sorted((node, reply["holder"]) for node, reply in replies.items() if reply["holder"])
            if not taken:
                self._report({"state": "starting"})
                return
            self._broadcast("release")
            self._report({"state": "waiting", "detail": f"{self.hosts[taken[0][0]]} is in use by {taken[0][1]}"})
            again = time.monotonic() + random.uniform(0.5, 1.5)
            while time.monotonic() < again:
                self._restart_clock()
                self._next()

    def _restart_clock(self) -> None:
        """Waiting for hosts does not count toward the time limit."""
        self.born = time.monotonic()
        self.deadline = warning_time(self.launch, self.born)

    def _supervise(self) -> None:
        waiting = {(p.name, p.node if p.rank is None else None) for p in self.launch.processes}
        failures: list[Exit] = []
        first_failed = 0.0
        while waiting or failures:
            message = self._next()
            if message and message["kind"] == "exited":
                ended = Exit(*message["exit"])
                waiting.discard((ended.name, ended.node if ended.rank is None else None))
                if ended.code:
                    failures.append(ended._replace(at=time.monotonic() + ended.at))
                    first_failed = first_failed or time.monotonic()
                elif self.launch.stop_workers and ended.rank == 0 and not failures:
                    raise _Ended(Event("finished", "the first node's command exited 0, and the workers were stopped"))
                elif ended.rank is None and not ended.ranks_started:
                    problem = f"{ended.label} returned without starting a rank"
                    raise _Ended(Event("not_started", problem, tail=ended.tail))
            ranks_left = any(node is None for _, node in waiting)
            if failures and not ranks_left and all(failure.rank is None for failure in failures):
                break  # Every rank succeeded. A tool may still fail as it exits, as MindSpore's scheduler can.
            # The process that caused a failure may be slower to exit than those that it brought down.
            settle = _SETTLE_FOR_CAUSE if waiting and all(map(policy.is_consequence, failures)) else _SETTLE
            if failures and time.monotonic() > first_failed + settle:
                raise _Ended(failures=failures)
        # Ranks that exit 0 just after sbatch --signal has warned them of the limit have saved, not finished.
        if self.deadline < float("inf") and time.monotonic() - self.warned < _WARNING_HOLDS:
            raise _Ended(Event("deadline", "the ranks ended after a warning signal"))
        raise _Ended(Event("finished", "every rank exited 0"))

    def _stop(self, cause: Cause, request: StopRequest) -> None:
        if cause in ("time_limit", "terminated", "cancelled"):
            name, grace = self.limits.signal, self.limits.grace
        else:
            name, grace = "SIGTERM", 0 if request.get("at_once") else min(self.limits.grace, _GRACE_AFTER_FAILURE)
        if cause != "completed" and self.active:
            self._write(f"[trainflow] stopping the ranks ({cause}): {name}, then up to {grace} s to end\n")
        self._broadcast("stop", signal=name, grace=grace)
        running = set(self.nodes)
        while running := {link for link in running if link.open and not self._expired(link)}:
            with contextlib.suppress(queue.Empty):
                link, message = self.inbox.get(timeout=_TICK)
                if message["kind"] == "stopped":
                    running.discard(link)
            if grace and not request:
                request = self._stop_request()
                if request.get("at_once"):
                    self._broadcast("stop", signal=name, grace=0)

    def _gather(self, kind: str) -> dict[int, Message]:
        replies: dict[int, Message] = {}
        while len(replies) < self.size:
            message = self._next()
            if message and message.pop("kind") == kind:
                replies[message.pop("node")] = message
        return replies

    def _next(self) -> Message | None:
        """The next message that the current phase must handle. Raises if anything has ended the job."""
        self._check()
        try:
            link, message = self.inbox.get(timeout=_TICK)
        except queue.Empty:
            return None
        kind = message["kind"]
        if kind == "hello" and message["node"] not in self.links:
            self.nodes[link], self.links[message["node"]] = message["node"], link
        if link not in self.nodes:
            return None
        node = message["node"] = self.nodes[link]
        where = f"node {node} ({self.hosts[node]})"
        if kind == "closed":
            raise _Ended(Event("node_lost", f"the agent on {where} died", self.hosts[node]))
        if kind == "signalled":
            raise _Ended(Event("signalled", f"{where} was sent {message['signal']}"))
        if kind == "failed":
            raise _Ended(Event(message["event"], f"{where}: {message['message']}", self.hosts[node], message["tail"]))
        if kind == "warned":
            self.warned = time.monotonic()
        if kind == "relay":
            self.links[message["to"]].send(**message["message"])
        return message

    def _check(self) -> None:
        now = time.monotonic()
        if now < self.next_check:
            return
        self.next_check = now + 2 * _TICK
        if request := self._stop_request():
            raise _Ended(stop=request)
        for link, node in self.nodes.items():
            if self._expired(link):
                message = f"node {node} ({self.hosts[node]}) was silent for {self.limits.lease} s"
                raise _Ended(Event("node_lost", message, self.hosts[node]))
        if now > self.deadline:
            self.deadline = warning_time(self.launch, self.born)  # An administrator may have extended the job.
            if now > self.deadline - 2:
                raise _Ended(Event("deadline", "the time limit is near"))
        stall = self.limits.stall_timeout
        if stall and self.active and not self.writing.locked() and now - self.active > stall:
            raise _Ended(Event("no_activity", f"no rank wrote a log line or an output file for {stall} s"))

    def _stop_request(self) -> StopRequest:
        with contextlib.suppress(OSError):  # The leases deal with a file system that stays away.
            return files.read_json(self.attempt.stop) or {}
        return {}

    def _expired(self, link: Link) -> bool:
        return link.silence > self.limits.lease

    def _deliver(self, link: Link, message: Message) -> None:
        """Runs on the link's thread, so that output does not queue up in memory while the leader is busy."""
        if message["kind"] == "output":
            self._write(message["text"])
        elif message["kind"] == "active":
            self.active = self.active and time.monotonic()
        else:
            self.inbox.put((link, message))

    def _write(self, text: str) -> None:
        with self.writing:
            with contextlib.suppress(OSError), open(self.attempt.output, "a", encoding="utf-8") as file:
                file.write(text)
            self.active = self.active and time.monotonic()

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for link in self.nodes:
            link.send(kind, **fields)

    def _report(self, status: Status) -> None:
        status["format"], status["cache"] = FORMAT, self.cache
        files.patiently(lambda: files.write_json(self.attempt.status, status))
