"""Answers requests from Airflow's side on standard input and output, one at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
from importlib import import_module
from typing import IO, Any

from trainflow.agent import files
from trainflow.agent.protocol import wire

IDLE_SECONDS = 60
_SET_PIPE_SIZE = 1031  # Named in Python from 3.10.


class Peer:
    """The other end, for requests that stream."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.reader = reader
        self.writer = writer
        self.body = b""
        self.held = contextlib.ExitStack()
        self.holding = False

    def send(self, header: Any, body: bytes = b"") -> None:
        wire.send(self.writer, header, body)

    def reply(self, value: Any, body: bytes = b"") -> None:
        self.send({"value": value}, body)
        self.writer.flush()

    def receive(self) -> tuple[Any, bytes]:
        return wire.receive(self.reader)


def serve() -> None:
    peer = Peer(sys.stdin.buffer, open(os.dup(1), "wb", 1 << 16))  # noqa: SIM115
    for pipe in (0, 1):
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, _SET_PIPE_SIZE, 1 << 20)  # Fewer switches between this process and sshd.
    os.dup2(2, 1)
    peer.writer.write(b"\n" + wire.GREETING)
    peer.writer.flush()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while _answer(peer):
            pass


def _answer(peer: Peer) -> bool:
    # The alarm ends a session that was forgotten, and with it a pod that exists only to serve it.
    signal.alarm(0 if peer.holding else IDLE_SECONDS)
    request, peer.body = peer.receive()
    signal.alarm(0)
    module, name = request["call"].split(".")
    module = {"requests": "storage", "sweeping": "cleanup"}.get(module, module)
    package = "checkpoints.reading" if module in ("probes", "scores", "written") else "serve"
    function = getattr(import_module(f"trainflow.agent.{package}.{module}"), name)
    wants_peer = function.__code__.co_varnames[:1] == ("peer",)
    try:
        value = function(peer, **request["with"]) if wants_peer else function(**request["with"])
    except (EOFError, BrokenPipeError):
        raise
    except Exception as error:
        peer.send({"error": files.explain(error)})
        peer.writer.flush()
        # What is still on its way of a stream cannot be told from the next request.
        return not request.get("streams")
    peer.reply(value)
    return True
