"""The requests that start, watch and stop an attempt from outside."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from typing import Any

from trainflow.agent import files, processes, reservations
from trainflow.agent.protocol.layout import AttemptFolder

MAX_OUTPUT = 1 << 20


def poll(folder: str, offset: int | None) -> dict[str, Any]:
    """The leader's status, and whole lines of output from `offset`.

    A watcher that starts afresh gives None, and goes on from what the last one passed to `mark_shown`.
    """
    attempt = AttemptFolder(folder)
    status = files.read_json(attempt.status)  # First: once it says ended, the output read after it is all there is.
    if offset is None:
        offset = int(files.read_json(attempt.shown) or 0)
    data = b""
    with contextlib.suppress(FileNotFoundError), open(attempt.output, "rb") as file:
        file.seek(offset)
        data = file.read(MAX_OUTPUT)
    more = len(data) == MAX_OUTPUT
    data = data[: data.rfind(b"\n") + 1]
    return {
        "status": status,
        "text": data.decode(errors="replace"),
        "offset": offset + len(data),
        "more": more and bool(data),
    }


def mark_shown(folder: str, offset: int) -> None:
    with contextlib.suppress(OSError):  # On a full disk, lines may be shown twice.
        files.write_json(AttemptFolder(folder).shown, offset)


def request_stop(folder: str, reason: dict[str, Any], owner_file: str | None = None) -> bool:
    """Ask the agents to stop, unless the request comes from a replaced owner. The first reason stands."""
    if owner_file and files.read_json(owner_file) not in (None, reason["owner"]):
        return False
    if not os.path.exists(path := AttemptFolder(folder).stop):
        files.write_json(path, reason)
    return True


def leases(folder: str, lease: float) -> list[int]:
    """The nodes whose agents have neither ended nor let their lease run out."""
    attempt = AttemptFolder(folder)
    beats = {}
    for name in files.names(attempt.nodes):
        with contextlib.suppress(FileNotFoundError), open(attempt.heartbeat(int(name))) as file:
            beats[int(name)] = os.fstat(file.fileno()).st_mtime  # Opening makes NFS look again.
    if not beats:
        return []
    try:
        now = files.touch(attempt.claim)
    except OSError:  # A full disk.
        now = time.time()
    return sorted(node for node, beat in beats.items() if now - beat < lease)


def _pid_file(attempt: AttemptFolder, node: int) -> str:
    return os.path.join(attempt.path, f"started-{node}.json")


def start(folder: str, node: int, argv: list[str]) -> int:
    """Start a node's agent on this host, detached, unless it was started before. Returns its process id."""
    attempt = AttemptFolder(folder)
    with files.locked(attempt.claim):
        if not (started := files.read_json(_pid_file(attempt, node))):
            os.makedirs(attempt.logs, exist_ok=True)
            with open(attempt.log(f"agent-{node}"), "ab") as log:
                process = subprocess.Popen(
                    argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            started = {"pid": process.pid, "birth": processes.birth(process.pid)}
            files.write_json(_pid_file(attempt, node), started)
    return int(started["pid"])


def alive(folder: str, node: int) -> bool:
    started = files.read_json(_pid_file(AttemptFolder(folder), node))
    return bool(started and started["birth"] and processes.birth(started["pid"]) == started["birth"])


def busy() -> bool:
    return reservations.holder("host") is not None


def end(folder: str, node: int, job: str, gently: bool) -> None:
    """Kill a node's agent and all of the job on this host. With `gently`, only if the agent is dead already."""
    attempt = AttemptFolder(folder)
    if alive(folder, node):
        if gently:
            return
        keeper = files.read_json(_pid_file(attempt, node))["pid"]
        processes.kill_descendants(keeper)
    deadline = time.monotonic() + 30
    while (strays := processes.with_variable(f"{processes.JOB_VARIABLE}={job}")) and time.monotonic() < deadline:
        processes.send(strays, signal.SIGKILL)
    files.remove(attempt.heartbeat(node))


def started_as(folder: str) -> str | None:
    """The scheduler's id of the job that took the attempt's lock."""
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(AttemptFolder(folder).lock).partition(":")[2]
    return None


def save_once(path: str, value: Any) -> Any:
    """Save `value` unless something was saved before, and return whichever stands."""
    with contextlib.suppress(OSError):
        files.write(path, json.dumps(value).encode(), replace=False)
    return files.read_json(path) or value
