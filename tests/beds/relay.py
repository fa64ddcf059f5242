"""Carries TCP connections between this machine's loopback and a bed, which has no route in or out."""

import contextlib
import ctypes
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

_CLONE_NEWNET = 0x40000000


def _socket_in(network):
    """A socket stays in the namespace in which it was made, so only a passing thread has to enter that."""

    def make():
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return socket.socket()

    if not network:
        return socket.socket()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


@contextlib.contextmanager
def relay(port, from_network=None, to_network=None, address="127.0.0.1"):
    """From `address` in one namespace to loopback in another, on one port. What it yields counts the `bytes`."""
    seen = SimpleNamespace(bytes=0)

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                seen.bytes += len(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def carry(client):
        with client, _socket_in(to_network) as server, contextlib.suppress(OSError):
            server.connect(("127.0.0.1", port))
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(client, server), daemon=True).start()
            pump(server, client)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=carry, args=listener.accept()[:1], daemon=True).start()

    with _socket_in(from_network) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(128)
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield seen
        finally:
            listener.shutdown(socket.SHUT_RDWR)
