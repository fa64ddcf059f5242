"""Takes the stack of each rank on a node, with nothing added to the program.

py-spy is used where it is installed and allowed. Otherwise Python's faulthandler prints the stack when the rank is
aborted. That takes two rounds: the ranks of all nodes are stopped before any is aborted, or the others would leave
their collective when they lose it. Under NCCL, PyTorch's flight recorder adds which collectives each rank has entered.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import re
import resource
import signal
import subprocess
import time
from typing import Any, NamedTuple, NoReturn, Sequence

from trainflow.agent import files, processes
from trainflow.agent.job.children import Child
from trainflow.agent.job.context import Context
from trainflow.agent.observations import Stack
from trainflow.agent.protocol.layout import AttemptFolder

SECONDS = 60
"""The most that the leader waits for either round."""
_SPY_SECONDS = 15
_RECORDER_SECONDS = 20
_DUMP_SECONDS = 5
_FROZEN_SECONDS = 0.5
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_PIPE, _TRACE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_FR_DUMP_TEMP_FILE"
# faulthandler writes each line in pieces, and what another thread prints may come between them.
_THREAD = re.compile(r"(?:Current thread|Thread) 0x")
_FRAME = re.compile(r'"(?:[^"]*\n)?([^"\n]+)\n?".*?line \D*(\d+).*? in \n?([\w<>]+)', re.DOTALL)


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


def variables(context: Context) -> dict[str, str]:
    """What lets the ranks be asked later. PyTorch adds the rank to each path."""
    if not context.launch.limits.stall_timeout:
        return {}
    if context.launch.placement.first_node_only:  # The other nodes have no agent to make a folder.
        return {"PYTHONFAULTHANDLER": "1"}
    folder = recorder_folder(context)
    return {
        "PYTHONFAULTHANDLER": "1",
        _PIPE: f"{folder}/pipe-",
        **dict.fromkeys((_TRACE, "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"), f"{folder}/trace-"),
        "TORCH_FR_BUFFER_SIZE": "2000",  # Its older name would make a newer PyTorch warn in every log.
    }


def make_recorder_folder(context: Context) -> None:
    with contextlib.suppress(OSError):
        if _PIPE in variables(context):
            os.mkdir(recorder_folder(context), 0o700)


def recorder_folder(context: Context) -> str:
    """On the node's own disk, since not every shared file system has named pipes."""
    return f"/tmp/trainflow-recorder-{context.launch.job}-{context.agent}"


class Subject:
    """The process of one rank."""

    def __init__(self, rank: int, pid: int, child: Child, host: str, attempt: AttemptFolder) -> None:
        self._pid = pid
        self._child = child
        self._attempt = attempt
        self._env = processes.variables(pid)
        self._cwd = os.path.realpath(f"/proc/{pid}/cwd")
        self._text = ""
        self._frames: list[_Frame] = []
        self._stack = Stack(rank, host)

    def look(self) -> None:
        """The first round, which leaves the process as it is."""
        deadline = time.monotonic() + _FROZEN_SECONDS
        while (is_frozen := processes.is_frozen(self._pid)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._stack = self._stack._replace(is_frozen=is_frozen)
        with contextlib.suppress(OSError, EOFError, KeyError, pickle.UnpicklingError):
            self._ask_the_recorder()
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            self._spy()

    def dump(self) -> Stack:
        """The second round, which ends the process unless py-spy has seen it."""
        if not self._frames and processes.is_python(self._pid) and processes.catches(self._pid, signal.SIGABRT):
            with contextlib.suppress(OSError):
                self._abort()
        frames = [f"{frame.function} ({frame.file}:{frame.line})" for frame in self._frames]
        lines = (linecache.getline(os.path.join(self._cwd, each.file), each.line) for each in self._frames[:1])
        with contextlib.suppress(OSError):
            text = self._text or "It is not a Python process, or has turned faulthandler off.\n"
            files.write(self._attempt.log(f"stack-{self._stack.rank}"), text.encode(errors="replace"))
        return self._stack._replace(frames=frames[:50], line="".join(lines).strip())

    def _ask_the_recorder(self) -> None:
        trace = f"{self._env[_TRACE]}{self._stack.rank}"
        files.remove(trace)
        with open(os.open(f"{self._env[_PIPE]}{self._stack.rank}.pipe", os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            pipe.write("1\n")
        deadline, size = time.monotonic() + _RECORDER_SECONDS, 0
        while time.monotonic() < deadline and not (size and size == os.path.getsize(trace)):
            size = os.path.getsize(trace) if os.path.exists(trace) else 0
            time.sleep(0.2)
        with open(trace, "rb") as file:
            entries = _PlainData(file).load()["entries"]
        files.write(f"{self._attempt.logs}/recorder-{self._stack.rank}.json", json.dumps(entries, default=str).encode())
        counts = {str(entry["process_group"][0]): entry["collective_seq_id"] for entry in entries}
        self._stack = self._stack._replace(collectives=counts, is_waiting=not all(each["retired"] for each in entries))

    def _spy(self) -> None:
        argv = ["py-spy", "dump", "--json", "--nonblocking", "--pid", str(self._pid)]
        done = subprocess.run(argv, env=self._child.start.env, capture_output=True, timeout=_SPY_SECONDS, check=True)
        for thread in json.loads(done.stdout):
            frames = [_Frame(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]]
            self._text += f"Thread {thread['thread_name'] or thread['thread_id']} (most recent call first):\n"
            self._text += "".join('  File "{}", line {} in {}\n'.format(*frame) for frame in frames)
            if thread["thread_name"] == "MainThread" or not self._frames:
                self._frames = frames

    def _abort(self) -> None:
        printed: list[str] = []
        self._child.pump.readers.append(printed.extend)
        errors = os.path.realpath(f"/proc/{self._pid}/fd/2")
        before = os.path.getsize(errors) if os.path.isfile(errors) else None
        resource.prlimit(self._pid, resource.RLIMIT_CORE, (0, 0))
        os.kill(self._pid, signal.SIGABRT)
        os.kill(self._pid, signal.SIGCONT)
        deadline = time.monotonic() + _DUMP_SECONDS
        while processes.birth(self._pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.3)  # For the last lines to come through the pipe.
        text = "\n".join(printed)
        if before is not None:  # The command sends its errors to a file.
            with open(errors, errors="replace") as file:
                file.seek(before)
                text = file.read(1 << 20)
        if (start := text.find("Fatal Python error")) >= 0:
            self._text = f"{text[start:]}\n"
            self._frames = main_thread_in(self._text)


def main_thread_in(dump: str) -> list[_Frame]:
    """faulthandler prints it last."""
    found = map(_FRAME.search, _THREAD.split(dump)[-1].split("  File ")[1:])
    return [_Frame(frame[1], int(frame[2]), frame[3]) for frame in found if frame]


class _PlainData(pickle.Unpickler):
    def find_class(self, *_: Any) -> NoReturn:
        raise pickle.UnpicklingError("a trace holds only plain data")


class Examination:
    """Of all the ranks under one child, which may have started several."""

    def __init__(self, rank: int, child: Child, host: str, attempt: AttemptFolder) -> None:
        family = dict.fromkeys([*child.members(), *processes.descendants(child.process.pid)])
        self._pythons = list(filter(processes.is_python, family))
        # Parents come first, so a rank is not taken for its loader's workers.
        by_rank = {_rank_of(pid): pid for pid in reversed(self._pythons or list(family))}
        named = {known: pid for known, pid in by_rank.items() if known is not None}
        pids = named or ({rank: by_rank[None]} if by_rank else {})
        self._subjects = [Subject(known, pid, child, host, attempt) for known, pid in pids.items()]

    def freeze(self) -> None:
        processes.in_parallel(Subject.look, self._subjects)
        processes.send(self._pythons, signal.SIGSTOP)

    def dump(self) -> Sequence[Stack]:
        return [subject.dump() for subject in self._subjects]  # One by one, since they may share a pipe.

    def thaw(self) -> None:
        processes.send(self._pythons, signal.SIGCONT)


def _rank_of(pid: int) -> int | None:
    env = processes.variables(pid)
    return next((int(env[name]) for name in _RANK_VARIABLES if env.get(name, "").isdigit()), None)
