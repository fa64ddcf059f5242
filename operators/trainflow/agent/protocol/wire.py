"""How messages travel between the controller and `serve`: a JSON header, then raw bytes."""

from __future__ import annotations

import json
import struct
from typing import IO, Any

GREETING = b"trainflow agent ready\n"
"""Anything before this line was printed by the login shell."""

BODY = {"$": "body"}
CALLBACK = {"$": "callback"}
"""These two stand for a request's arguments that JSON cannot carry."""

_LENGTHS = struct.Struct(">II")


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
