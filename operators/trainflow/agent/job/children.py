"""One supervised process: started in a session of its own, logged, and cleaned up after."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from typing import Callable, NamedTuple, Sequence

from trainflow.agent import permissions, processes
from trainflow.agent.files import AgentError
from trainflow.agent.job.output import Mask, Pump
from trainflow.agent.processes import background

_PR_SET_PDEATHSIG = 1


class Start(NamedTuple):
    label: str
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    logs: list[str]
    cpus: Sequence[int] = ()
    descriptors: Sequence[int] = ()
    may_daemonize: bool = False
    must_finish: bool = False
    """It has failed if any of its processes has to be stopped, since their files may be half written."""


class Child:
    def __init__(
        self,
        start: Start,
        mask: Mask,
        forward: Callable[[str], None] = lambda _: None,
        on_exit: Callable[[Child], None] = lambda _: None,
        readers: Sequence[Callable[[list[str]], object]] = (),
    ) -> None:
        self.start = start
        self._forward = forward
        self.code: int | None = None
        self.ended_at = 0.0
        self.stopping = False
        reader, writer = os.pipe()
        try:
            self.process = _spawn(start, writer)
        finally:
            os.close(writer)
        self.pump = Pump(reader, start.logs, start.label, mask, forward)
        self.pump.readers += readers
        self.thread = background(self._wait, background(self.pump.run).join, on_exit)

    def members(self) -> list[int]:
        return processes.in_session(self.process.pid)

    def _wait(self, drain: Callable[[], None], on_exit: Callable[[Child], None]) -> None:
        self.code = self.process.wait()
        self.ended_at = time.monotonic()
        # A shell dies of a stop signal at once, while the program under it is still saving.
        while self.stopping and self.members():
            time.sleep(0.05)
        if self.code == 0 and not self.start.may_daemonize:
            self._stop_leftovers()
        self.pump.finished = True
        drain()
        on_exit(self)

    def _stop_leftovers(self) -> None:
        if left := self._left_after(10 if self.start.must_finish else 1):
            text = (
                f"{self.start.label} returned with {len(left)} of its processes still running; "
                "stopping them. End a script with 'wait' if they are meant to finish."
            )
            self._forward(f"[trainflow] {'error' if self.start.must_finish else 'warning'}: {text}\n")
            if self.start.must_finish:
                self.code = 1
                self.pump.recent.append(text)
            processes.send(left, signal.SIGTERM)
            processes.send(self._left_after(2), signal.SIGKILL)

    def _left_after(self, seconds: float) -> list[int]:
        deadline = time.monotonic() + seconds
        while (left := self.members()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return left


def _spawn(start: Start, output: int) -> subprocess.Popen[bytes]:
    end_with_parent = processes.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def before_exec() -> None:
        if permissions.restore_umask:
            permissions.restore_umask()
        if not start.may_daemonize:  # For when the agent and its keeper are killed together.
            end_with_parent()

    # Affinity belongs to a thread and is inherited, so the child is bound to its cores before it runs any code.
    allowed = os.sched_getaffinity(0)
    if start.cpus:
        os.sched_setaffinity(0, start.cpus)
    try:
        return subprocess.Popen(
            start.argv,
            env={**start.env, "PWD": start.cwd},
            cwd=start.cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            pass_fds=start.descriptors,
            preexec_fn=before_exec,  # noqa: PLW1509
        )
    except OSError as error:
        is_cwd = error.filename == start.cwd
        cure = "check 'workdir'" if is_cwd else "check the command, and that 'setup' or the image has it"
        problem = f"{error.filename or start.argv[0]}: {error.strerror}"
        raise AgentError(f"cannot start {start.label}: {problem}; {cure}") from None
    finally:
        if start.cpus:
            os.sched_setaffinity(0, allowed)
