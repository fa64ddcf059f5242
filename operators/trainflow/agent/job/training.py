"""The leader's part while the ranks run: waits until they have finished, failed or hung, and then stops them."""

from __future__ import annotations

import time
from typing import Callable, NoReturn, Sequence

from trainflow.agent import hangs, policy
from trainflow.agent.job import stacks
from trainflow.agent.job.context import Context
from trainflow.agent.job.crew import TICK, Crew, Ended
from trainflow.agent.job.link import Message
from trainflow.agent.job.logbook import Logbook
from trainflow.agent.observations import Event, Exit, Sign, Stack
from trainflow.agent.protocol.documents import Cause, StopRequest

_GRACE_AFTER_FAILURE = 5
_SETTLE_AFTER_A_SIGNAL = 0.02
_SETTLE = 0.1
_SETTLE_FOR_CAUSE = 3.0


class Training:
    def __init__(self, context: Context, crew: Crew, book: Logbook, publish: Callable[[], None]) -> None:
        self._launch = context.launch
        self._crew = crew
        self._book = book
        self._publish = publish
        self._waiting = {(p.name, p.node if p.rank is None else None) for p in self._launch.processes}
        self._failures: list[Exit] = []
        self._has_stepped = self._a_rank_has_finished = False
        self._progress = time.monotonic()

    def supervise(self) -> None:
        """Returns if every rank exits 0, and otherwise raises Ended."""
        first_failed, timeout = 0.0, TICK
        while self._waiting or self._failures:
            if message := self._crew.next(timeout):
                self._hear(message)
            if not self._failures:
                self._check_progress()
                continue
            ranks_left = any(node is None for _, node in self._waiting)
            if not ranks_left and all(failure.rank is None for failure in self._failures):
                return  # Every rank succeeded. A tool may still fail as it exits, as MindSpore's scheduler can.
            first_failed = first_failed or time.monotonic()
            timeout = min(TICK, first_failed + self._settle - time.monotonic())
            if timeout <= 0:
                self._fail(ranks_left)

    @property
    def _settle(self) -> float:
        """The process that caused a failure may be slower to exit than those that it brought down."""
        causes = [failure for failure in self._failures if not policy.is_consequence(failure)]
        if self._waiting and not causes:
            return _SETTLE_FOR_CAUSE
        return _SETTLE_AFTER_A_SIGNAL if any(failure.code < 0 for failure in causes) else _SETTLE

    def _hear(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "stepped" and not self._has_stepped:
            self._has_stepped = True
            self._book.mark("stepped")
            self._publish()
        if kind in ("stepped", "waiting") or (kind == "active" and not self._has_stepped):
            self._progress = time.monotonic()
        if kind != "exited":
            return
        ended = Exit(*message["exit"])
        self._waiting.discard((ended.name, ended.node if ended.rank is None else None))
        if ended.code:
            self._failures.append(self._as_seen_here(ended))
        elif self._launch.stop_workers and ended.rank == 0 and not self._failures:
            raise Ended(Event("finished", "the first node's command exited 0, and the workers were stopped"))
        elif ended.rank is None and not ended.ranks_started:
            raise Ended(Event("not_started", f"{ended.label} returned without starting a rank", tail=ended.tail))
        else:
            self._a_rank_has_finished = True

    def _as_seen_here(self, ended: Exit) -> Exit:
        """By this node's clock, and with the host that it lost in place of an address."""
        sign = Sign(*ended.sign)
        hosts = (peer.name for peer in self._crew.peers.values() if peer.address == sign.peer)
        return ended._replace(at=time.monotonic() + ended.at, sign=sign._replace(peer=next(hosts, None)))

    def _slow_to_exit(self) -> list[Exit]:
        """The ranks that raised an error of their own just before the others lost them."""
        self._crew.broadcast("ask_who_raised", within=2 * _SETTLE_FOR_CAUSE)
        replies = self._crew.gather("raised", seconds=_SETTLE_FOR_CAUSE).values()
        raised = (self._as_seen_here(Exit(*ended)) for reply in replies for ended in reply["exits"])
        return [ended for ended in raised if not policy.is_consequence(ended)]

    def _fail(self, ranks_left: bool) -> NoReturn:
        if ranks_left and all(map(policy.is_consequence, self._failures)):
            self._failures += self._slow_to_exit()
        failures, ranks = self._failures, [failure for failure in self._failures if failure.rank is not None]
        self._book.mark("failed", time.monotonic() - min(failure.at for failure in failures))
        if self._a_rank_has_finished:  # Then the others lost a rank that left too early, and not the network.
            failures = [each._replace(sign=Sign()) if each.sign.kind == "network" else each for each in failures]
        timed_out = any(failure.sign.kind == "timeout" for failure in ranks)
        if timed_out and ranks_left and all(map(policy.is_consequence, failures)):
            waited = [Stack(failure.rank or 0, failure.host, is_waiting=True) for failure in ranks]
            self._examine("a collective timed out", waited)
        raise Ended(failures=failures)

    def _check_progress(self) -> None:
        stall, idle = self._launch.limits.stall_timeout, time.monotonic() - self._progress
        if self._book.is_stuck:  # The ranks may be held up by their output.
            self._progress += min(idle, TICK)
        elif stall and idle > stall:
            self._book.mark("failed", idle)
            what = "the step did not change" if self._has_stepped else "no rank wrote a log line or an output file"
            self._examine(f"{what} for {stall} s")

    def _examine(self, problem: str, known: Sequence[Stack] = ()) -> NoReturn:
        self._book.say(f"{problem}, so each rank's stack is taken")
        self._crew.broadcast("freeze")
        self._crew.gather("frozen", seconds=stacks.SECONDS)
        self._crew.broadcast("dump")
        replies = self._crew.gather("dumped", seconds=stacks.SECONDS).values()
        found = sorted((Stack(*stack) for reply in replies for stack in reply["stacks"]), key=lambda stack: stack.rank)
        raise Ended(hangs.explain(problem, [*found, *known]))


def stop(context: Context, crew: Crew, book: Logbook, cause: Cause, asked: Callable[[], StopRequest]) -> None:
    """Returns when every node that is still there has ended its processes."""
    limits, at_once = context.launch.limits, cause != "completed" and asked().get("at_once")
    if cause in ("time_limit", "terminated", "cancelled"):
        name, grace = limits.signal, limits.grace
    else:
        name, grace = "SIGTERM", 0 if at_once else min(limits.grace, _GRACE_AFTER_FAILURE)
    if cause != "completed" and "started" in book.status["times"]:
        book.say(f"stopping the ranks ({cause}): {name}, then up to {grace} s to end")
    crew.broadcast("stop", signal=name, grace=grace)
    running, next_look = set(crew.peers), time.monotonic() + TICK
    while running:
        if (message := crew.receive()) and message["kind"] in ("stopped", "lost"):
            running.discard(message["agent"])
        if grace and not at_once and time.monotonic() > next_look:
            next_look = time.monotonic() + TICK
            if at_once := asked().get("at_once"):
                crew.broadcast("stop", signal=name, grace=0)
