"""The connection between a node and the leader: authenticated and ordered, with heartbeats both ways.

Hosts may share no file system, so the port cannot be passed in a file. The leader listens on the first free one
of a few ports derived from the job's name, and a node tries them in turn.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import queue
import socket
import time
from typing import Any, Callable, Dict

from trainflow.agent.files import AgentError
from trainflow.agent.processes import background

Message = Dict[str, Any]

BEAT_SECONDS = 1.0
_BACKLOG = 64


class Link:
    def __init__(self, connection: socket.socket, deliver: Callable[[Link, Message], None]) -> None:
        self.connection = connection
        self._heard = time.monotonic()
        self.open = True
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        connection.settimeout(None)
        background(self._read, deliver)
        background(self._write)

    @property
    def silence(self) -> float:
        """Seconds since the other side was heard. While a delivery is stuck on a file system, nobody is listening."""
        return max(0, time.monotonic() - self._heard)

    def send(self, kind: str, **fields: Any) -> None:
        self._outbox.put({"kind": kind, **fields})

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def wait_for_room(self) -> None:
        """Slows a program that prints faster than the leader can write."""
        while self.open and self._outbox.qsize() > _BACKLOG:
            time.sleep(0.005)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while self.open:
                try:
                    message = self._outbox.get(timeout=BEAT_SECONDS)
                except queue.Empty:
                    message = {"kind": "beat"}
                self.connection.sendall(json.dumps(message).encode() + b"\n")

    def _read(self, deliver: Callable[[Link, Message], None]) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self.connection.makefile("rb"):
                message = json.loads(line)
                if message["kind"] != "beat":
                    self._heard = float("inf")
                    deliver(self, message)
                self._heard = time.monotonic()
        self.open, self._heard = False, time.monotonic()
        deliver(self, {"kind": "closed"})


def _ports(job: str) -> list[int]:
    digest = hashlib.sha256(job.encode()).digest()
    return [12000 + int.from_bytes(digest[index : index + 4], "big") % 8000 for index in range(0, 32, 4)]


def _banner(job: str) -> bytes:
    return hashlib.sha256(f"trainflow {job}".encode()).digest()


def prove(connection: socket.socket, token: str, me: bytes, other: bytes) -> bool:
    """Each side shows that it knows the job's token, without sending it."""
    mine = os.urandom(32)
    connection.sendall(mine)
    connection.sendall(hmac.digest(token.encode(), me + _receive(connection), "sha256"))
    return hmac.compare_digest(_receive(connection), hmac.digest(token.encode(), other + mine, "sha256"))


def _receive(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < 32 and (more := connection.recv(32 - len(data))):
        data += more
    return data


def listen(job: str, token: str, interface: str, accept: Callable[[socket.socket], object]) -> None:
    def greet(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.settimeout(30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(_banner(job))
            if prove(connection, token, b"leader", b"node"):
                accept(connection)
                return
        connection.close()

    def serve(server: socket.socket) -> None:
        while True:
            background(greet, server.accept()[0])

    for port in _ports(job):
        with contextlib.suppress(OSError):
            background(serve, socket.create_server((interface, port), backlog=1024))
            return
    raise AgentError(f"none of the ports {_ports(job)} is free on the leader's node")


def connect(job: str, token: str, addresses: list[str]) -> socket.socket | None:
    """Try each address and port once. Nothing is sent to a port until it has identified itself as this job's."""
    for address in addresses:
        for port in _ports(job):
            try:
                connection = socket.create_connection((address, port), timeout=3)
            except ConnectionRefusedError:
                continue
            except OSError:
                break
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if _receive(connection) == _banner(job) and prove(connection, token, b"node", b"leader"):
                    return connection
            connection.close()
    return None


def resolves(host: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(socket.gethostbyname(host))
    return False
