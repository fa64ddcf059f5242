"""Small programs that torchrun, msrun and mpirun start. Each asks the node's agent to start the real process.

`rank` is started in place of a rank. The agent starts the real one with the environment that the tool gave, so
logs, signals and exit records are the same under every launcher. `rsh` is started in place of ssh, so MPI needs no
login between nodes and its daemons inherit each node's `setup`.
"""

from __future__ import annotations

import array
import json
import os
import shlex
import socket
import struct
import sys
from typing import Any, Callable

from trainflow.agent import caching, files
from trainflow.agent.processes import background

RANK = "trainflow-rank"
RSH = "trainflow-rsh"


def rank(arguments: list[str]) -> int:
    # MPICH talks to its ranks over an inherited socket.
    descriptors = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    request = {"kind": "rank", "env": dict(os.environ), "cpus": list(os.sched_getaffinity(0))}
    return _ask(arguments[0], request, descriptors)


def rsh(arguments: list[str]) -> int:
    name, *words = arguments
    while words[0].startswith("-"):
        del words[0]
    return _ask(name, {"kind": "rsh", "host": words[0], "command": " ".join(words[1:])}, [])


def _ask(name: str, request: dict[str, Any], descriptors: list[int]) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{name}")
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        connection.sendmsg([b"!"], rights)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(16) or 1)


def install(folder: str, agent: str, token: str, handle: Callable[[dict[str, Any]], None]) -> None:
    """Write both shims into `folder`, and pass each request to `handle` with its `connection` and `descriptors`.

    They are the same on every node, since mpirun starts one path everywhere.
    """
    import hashlib

    server = socket.socket(socket.AF_UNIX)
    name = f"trainflow-shims-{hashlib.sha256(token.encode()).hexdigest()[:24]}"
    server.bind(f"\0{name}")
    server.listen(1024)
    for script, command in ((RANK, "rank"), (RSH, "rsh")):
        # Inside a container, the agent's own Python may not exist.
        text = f'#!/bin/sh\npython={shlex.quote(sys.executable)}\n[ -x "$python" ] || python=python3\n'
        text += f'exec "$python" -I -S {shlex.quote(agent)} {command} {name} "$@"\n'
        files.write(path := os.path.join(folder, script), os.fsencode(text), 0o755, replace=False)
        caching.await_name(path)

    def receive(connection: socket.socket) -> None:
        _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.getuid():
            _, rights, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(4))
            descriptors = [descriptor for _, _, data in rights for descriptor in array.array("i", data)]
            request = json.loads(connection.makefile("rb").readline())
            handle({**request, "connection": connection, "descriptors": descriptors})

    def serve() -> None:
        while True:
            background(receive, server.accept()[0])

    background(serve)
