"""Answers the controller's requests on standard input and output, one at a time."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import signal
import sys
from importlib import import_module
from typing import IO, Any

from trainflow.agent import files, permissions
from trainflow.agent.protocol import wire
from trainflow.agent.protocol.requests import IDLE_SECONDS, gets_reply

_SET_PIPE_SIZE = 1031  # Named in Python from 3.10.


def serve() -> None:
    """Ends at the first error, since the rest of an upload may still be on its way. The controller connects again."""
    permissions.guard_umask()
    writer = open(os.dup(1), "wb", 1 << 16)  # noqa: SIM115
    for pipe in (0, 1):
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, _SET_PIPE_SIZE, 1 << 20)  # Fewer switches between this process and sshd.
    os.dup2(2, 1)
    writer.write(b"\n" + wire.GREETING)
    conversations: dict[str, Any] = {}
    try:
        while True:
            writer.flush()
            _answer(writer, conversations)
    except Exception as error:
        for conversation in reversed(conversations.values()):
            conversation.close()
        with contextlib.suppress(BrokenPipeError), writer:
            wire.send(writer, {"error": files.explain(error), "passing": files.is_passing(error)})


def _answer(writer: IO[bytes], conversations: dict[str, Any]) -> None:
    # The alarm ends a session that was forgotten, and with it a pod that exists only to serve it.
    signal.alarm(0 if conversations else IDLE_SECONDS)
    (module, name, args, kwargs), body = wire.receive(sys.stdin.buffer)
    signal.alarm(0)
    owner, _, method = name.partition(".")
    function = getattr(conversations[owner], method) if method else getattr(import_module(module), owner)
    if wire.BODY in args:
        args[args.index(wire.BODY)] = body
    if wire.CALLBACK in args:
        args[args.index(wire.CALLBACK)] = functools.partial(_send_chunk, writer)
    value = function(*args, **kwargs)
    if isinstance(function, type):
        conversations[owner], value = value, None
    elif method == "close":
        del conversations[owner]
    if gets_reply(function):
        wire.send(writer, {"value": value})


def _send_chunk(writer: IO[bytes], chunk: bytes) -> None:
    """An empty one is a sign of life, and takes along what was buffered."""
    wire.send(writer, None, chunk)
    if not chunk:
        writer.flush()
