"""Reservations of a host or a port. They hold across all users of a machine, and end with their process.

A reservation is a name in Linux's abstract socket namespace, so no file is left behind and no root is shared.
"""

from __future__ import annotations

import contextlib
import random
import socket

from trainflow.agent.processes import background
from trainflow.agent.protocol.requests import request


class Reservation:
    def __init__(self, name: str, holder: str) -> None:
        """Raises OSError if the name is taken."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0trainflow-{name}")
        self._socket.listen()
        self._thread = background(self._answer, holder)

    def _answer(self, holder: str) -> None:
        while True:
            try:
                connection = self._socket.accept()[0]
            except OSError:
                return
            with contextlib.suppress(OSError), connection:
                connection.sendall(holder.encode())

    def release(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()


def holder(name: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(2)
        connection.connect(f"\0trainflow-{name}")
        return connection.recv(200).decode(errors="replace")
    return None


@request()
def reserve_port(job: str) -> int:
    """A free port that no other job on this node will be given. It is below those that the kernel hands out."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            Reservation(f"port-{port}", job)
            return port
