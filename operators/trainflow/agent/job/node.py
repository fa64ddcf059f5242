"""One node of a job: obeys the leader, supervises its own processes, and holds them back if it loses its lease.

Everything that happens arrives in one inbox: the leader's orders, signals, shims' requests and the ends of processes. A
message of kind X is handled by the method `_on_X`.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import time
from typing import Any, Callable

from trainflow.agent import files, processes, reservations
from trainflow.agent.job import link, scratch, setup
from trainflow.agent.job.builder import Builder
from trainflow.agent.job.children import Child, Start
from trainflow.agent.job.journal import Journal
from trainflow.agent.job.leader import Leader
from trainflow.agent.job.lease import Lease
from trainflow.agent.job.link import Link, Message
from trainflow.agent.job.tools import shims
from trainflow.agent.observations import Exit
from trainflow.agent.processes import background
from trainflow.agent.protocol.documents import ExitRecord, Secrets
from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import FORMAT, AttemptFolder, JsonFile


class Node:
    link: Link
    builder: Builder

    def __init__(self, attempt: AttemptFolder, launch: Launch, index: int, hosts: list[str], cache: int) -> None:
        self.attempt = attempt
        self.launch = launch
        self.index = index
        self.hosts = hosts
        self.cache = cache
        self.lease = Lease(attempt, index, launch.limits.lease, cache)
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        watches = index == 0 or not launch.placement.shared
        self.journal = Journal(attempt, index, launch.outputs, cache) if watches else None
        self.reservation: reservations.Reservation | None = None
        self.planned: list[tuple[Process, Start]] = []
        self.children: list[Child] = []
        self.ranks: list[Child] = []
        self.askers: dict[int, socket.socket] = {}
        self.exits: list[dict[str, Any]] = []
        self.stop_by: float | None = None
        self.stopped = False
        self.oom_kills = processes.oom_kills()

    def run(self) -> int:
        for number in processes.STOP_SIGNALS:
            signal.signal(number, lambda number, _: self.inbox.put({"kind": "signal", "number": number}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        if stall := self.launch.limits.stall_timeout:
            background(self._watch_activity, stall / 4)
        try:
            code, reason = self._serve(), None
        except files.AgentError as error:
            code, reason = 1, str(error)
        self._kill_all()
        if self.journal and not self.stopped:
            self.journal.look()
        if reason:
            print(f"trainflow: node {self.index} stopped: {reason}", file=sys.stderr, flush=True)
        record = ExitRecord(format=FORMAT, gave_up=reason, processes=self.exits)
        with contextlib.suppress(OSError):
            files.write_json(self.attempt.exit_record(self.index), record)
        return code

    def _serve(self) -> int:
        secrets = files.await_json(JsonFile[Secrets](self.launch.placement.secrets or self.attempt.secrets), self.cache)
        if not secrets:
            raise files.AgentError("the attempt is over")
        self.builder = Builder(self.attempt, self.launch, self.index, secrets)
        self.link = Link(self._reach_leader(secrets["token"]), lambda _, message: self.inbox.put(message))
        self.link.send("hello", node=self.index)
        while True:
            self.lease.check(self.link)
            try:
                message = self.inbox.get(timeout=0.02 if self.stop_by else 0.5)
            except queue.Empty:
                message = {"kind": "tick"}
            kind = message.pop("kind")
            if kind == "leave":
                return int(message["code"])
            if kind == "closed":
                raise files.AgentError("the leader is gone")
            if kind != "tick":
                self._guarded(getattr(self, f"_on_{kind}"), message)
            self._finish_stopping()

    def _guarded(self, step: Callable[..., None], arguments: dict[str, Any]) -> None:
        try:
            step(**arguments)
        except setup.NotReady as error:
            self.link.send("failed", event=error.event, message=str(error), tail=error.tail)
        except Exception as error:
            self.link.send("failed", event="not_started", message=files.explain(error), tail="")

    def _reach_leader(self, token: str) -> socket.socket:
        job, addresses = self.launch.job, list(self.launch.placement.leader or self.hosts[:1])
        if self.index == 0:
            leader = Leader(self.attempt, self.launch, self.hosts, self.cache)
            if self.launch.agents > 1:
                link.listen(job, token, "127.0.0.1" if addresses == ["127.0.0.1"] else "", leader.accept)
            ours, theirs = socket.socketpair()
            leader.accept(theirs)
            background(leader.run)
            return ours
        deadline, pause = time.monotonic() + self.launch.limits.start_timeout + self.cache + 5, 0.02
        while not (connection := link.connect(job, token, addresses)):
            status = files.patiently(lambda: files.read_json(self.attempt.status)) or {}
            over = status.get("cause") or os.path.exists(self.attempt.stop)
            if over or not self.inbox.empty() or time.monotonic() > deadline:
                raise files.AgentError(f"the leader at {' or '.join(addresses)} could not be reached")
            pause = min(pause * 1.3, 1)
            time.sleep(pause)
        return connection

    def _watch_activity(self, period: float) -> None:
        """Tells the leader of work that makes no log line: a progress bar, or files being written."""
        before = None
        while True:
            time.sleep(period)
            if any(child.pump.active > time.monotonic() - period for child in self.ranks):
                self.link.send("active")
            elif self.ranks:
                newest = self._newest_output()
                if newest != before and (before is not None or newest):
                    self.link.send("active")
                before = newest

    def _newest_output(self) -> int:
        times = (status.st_mtime_ns for folder in self.launch.outputs for _, status in files.walk(folder))
        with contextlib.suppress(OSError):
            return max(times, default=0)
        return 0

    def _on_signal(self, number: int) -> None:
        if number in (signal.SIGUSR1, signal.SIGUSR2):  # Asked for with sbatch --signal, and meant for the program.
            processes.send((child.process.pid for child in self.ranks if child.code is None), number)
            self.link.send("warned")
        else:
            self.link.send("signalled", signal=signal.Signals(number).name)

    def _on_reserve(self) -> None:
        try:
            self.reservation = reservations.Reservation("host", self.launch.job)
            self.link.send("reserved", holder=None)
        except OSError:
            self.link.send("reserved", holder=reservations.holder("host") or "another job")

    def _on_release(self) -> None:
        if self.reservation:
            self.reservation.release()
            self.reservation = None

    def _on_prepare(self) -> None:
        background(self._guarded, self._prepare, {})

    def _prepare(self) -> None:
        facts = self.builder.describe(self.hosts)
        if self.journal:  # One node for each file system.
            files.patiently(lambda: setup.check_data(self.attempt, self.launch, self.cache))
        if self.launch.scratch and not self.launch.placement.first_node_only:
            scratch.fill(self.launch.scratch)
        if self.launch.setup:
            setup.run_steps(self.builder, lambda start: self._start(start, lambda _: None), self.lease)
        self.link.send("prepared", **facts)

    def _on_arrange(self, peers: list[dict[str, Any]], port: int) -> None:
        background(self._guarded, self._arrange, {"peers": peers, "port": port})

    def _arrange(self, peers: list[dict[str, Any]], port: int) -> None:
        if self.launch.shims:
            shims.install(self.attempt.shims, self.attempt.agent, self.builder.secrets["token"], self.inbox.put)
        self.planned = self.builder.arrange(self.hosts, peers, port)
        if self.journal:
            files.patiently(self.journal.start)
            background(self.journal.watch)
        self.link.send("arranged")

    def _on_start(self) -> None:
        for process, start in self.planned:
            self._supervise(process, start)

    def _on_rank(self, connection: socket.socket, **request: Any) -> None:
        self._supervise(*self.builder.rank_for_tool(request), connection)
        for descriptor in request["descriptors"]:
            os.close(descriptor)

    def _on_rsh(self, connection: socket.socket, host: str, command: str, **_: Any) -> None:
        ticket = len(self.askers)
        self.askers[ticket] = connection
        target = (self.builder.addresses if host in self.builder.addresses else self.hosts).index(host)
        self.link.send("relay", to=target, message={"kind": "spawn", "command": command, "asker": [self.index, ticket]})

    def _on_spawn(self, command: str, asker: list[int]) -> None:
        def answer(child: Child) -> None:
            self.link.send("relay", to=asker[0], message={"kind": "spawned", "ticket": asker[1], "code": child.code})

        self._start(self.builder.helper(command), answer)

    def _on_spawned(self, ticket: int, code: int) -> None:
        with contextlib.suppress(OSError):
            self.askers[ticket].sendall(b"%d" % (code % 256))

    def _start(self, start: Start, on_exit: Callable[[Child], None]) -> Child:
        if self.stop_by:
            raise files.AgentError("the job is stopping")
        child = Child(start, self.builder.mask, self.link, on_exit)
        self.children.append(child)
        return child

    def _supervise(self, process: Process, start: Start, shim: socket.socket | None = None) -> None:
        def ended(child: Child) -> None:
            record = {"name": process.name, "rank": process.rank, "code": child.code}
            self.exits.append(record)
            self.inbox.put({"kind": "ended", "child": child, "record": record, "shim": shim})

        child = self._start(start, ended)
        if process.command:
            self.ranks.append(child)

    def _on_ended(self, child: Child, record: dict[str, Any], shim: socket.socket | None) -> None:
        ended = Exit(
            name=record["name"],
            label=child.start.label,
            node=self.index,
            host=self.hosts[self.index],
            rank=record["rank"],
            code=record["code"],
            at=child.ended_at - time.monotonic(),  # The leader adds its own clock.
            tail="\n".join(child.pump.tail),
            oom_killed=processes.oom_kills() > self.oom_kills,
            ranks_started=bool(self.ranks),
        )
        self.link.send("exited", exit=ended)
        # The tool is told only of success. After a failure it would kill the other ranks before they could save.
        if shim and child.code == 0 and not self.stop_by:
            with contextlib.suppress(OSError):
                shim.sendall(b"0")
        elif shim:
            self.askers[len(self.askers)] = shim

    def _on_stop(self, signal: str, grace: float) -> None:
        if not self.stop_by:
            for child in self.ranks:
                child.stopping = True
            background(self._warn, signal)
        self.stop_by = time.monotonic() + grace

    def _warn(self, name: str) -> None:
        members = [pid for child in self.ranks for pid in child.members()]
        # srun answers SIGTERM by killing its tasks, so they are signalled through Slurm instead.
        steps, sruns = self.launch.placement.signal_steps, processes.named("srun", members)
        if steps and sruns:
            members = [pid for pid in members if pid not in sruns]
            subprocess.run([os.path.expandvars(word) for word in steps], stdin=subprocess.DEVNULL)
        processes.send(members, signal.Signals[name])

    def _finish_stopping(self) -> None:
        if not self.stop_by or self.stopped:
            return
        if time.monotonic() > self.stop_by or not any(child.thread.is_alive() for child in self.ranks):
            self._kill_all()
            for child in self.children:
                child.thread.join(5)
            if self.journal:
                self.journal.look()
            self.stopped = True
            self.link.send("stopped")

    def _kill_all(self) -> None:
        processes.kill_descendants(os.getpid(), *([self.lease.keeper] if self.lease.has_keeper else []))
        for child in self.children:
            if child.thread.is_alive():
                processes.send(child.members(), signal.SIGKILL)
