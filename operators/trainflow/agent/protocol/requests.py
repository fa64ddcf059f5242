"""How a request is declared, and how it travels between the controller and `serve`: a JSON header, then raw bytes.

A request is a function of the agent that is marked with `@request`. The controller calls it with
`remote.call(function, ...)`, so mypy checks the caller and the function against the same signature. Arguments travel
as JSON, with two exceptions among the positional ones: `bytes` travel raw, and a callback receives chunks of bytes.

A marked class is a conversation. `with remote.open(Class, ...)` makes an instance in the agent, and closes it at the
end. Its other methods that return None get no reply, so that an upload does not wait for each round trip.
"""

from __future__ import annotations

import json
import struct
from typing import IO, Any, Callable, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

QUICK = 180
"""Seconds for work on a few small files, or for one command."""
SCAN = 3600
"""Seconds for work that grows with the number of files."""
BULK_WORK = 24 * 3600
"""Seconds for work that grows with the size of the data, or that waits for such work in another process."""
IDLE_SECONDS = 60
"""An agent that is in no conversation exits after this long without a request."""

DEADLINES: dict[object, float] = {}
GREETING = b"trainflow agent ready\n"
"""Anything before this line was printed by the login shell."""

BODY = {"$": "body"}
CALLBACK = {"$": "callback"}
"""These two stand for a request's arguments that JSON cannot carry."""

_LENGTHS = struct.Struct(">II")


def request(deadline: float = QUICK) -> Callable[[F], F]:
    """After `deadline` seconds without a reply or a chunk, the controller hangs up and takes the cluster as away."""

    def declare(function: F) -> F:
        DEADLINES[function] = deadline
        return function

    return declare


def gets_reply(function: Callable[..., Any]) -> bool:
    method = function.__qualname__.partition(".")[2]
    return method in ("", "close") or function.__annotations__["return"] != "None"


def send(stream: IO[bytes], header: Any, body: bytes = b"") -> None:
    text = b"" if header is None else json.dumps(header, separators=(",", ":")).encode()
    stream.write(_LENGTHS.pack(len(text), len(body)) + text)
    stream.write(body)


def receive(stream: IO[bytes]) -> tuple[Any, bytes]:
    header_size, body_size = _LENGTHS.unpack(_exactly(stream, _LENGTHS.size))
    header = json.loads(_exactly(stream, header_size)) if header_size else None
    return header, _exactly(stream, body_size)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("the other side hung up")
    return data
