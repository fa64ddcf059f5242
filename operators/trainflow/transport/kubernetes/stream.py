"""A command's standard input and output in a pod, over the API server's websocket."""

import contextlib
import json
import selectors
import socket
import ssl
import threading
from typing import IO, Any

from trainflow.transport.channel import Channel

_QUIET_SECONDS = 15


class PodChannel(Channel):
    """Presents an exec stream as a pair of pipes. Each frame starts with its channel.

    0 to 2 are stdin, stdout and stderr, and 3 has the server's Status of the command.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._stream.settimeout(4 * _QUIET_SECONDS)
        self._errors = b""
        self._ours, self._theirs = socket.socketpair()
        self.reader: IO[bytes] = self._ours.makefile("rb")
        self.writer: IO[bytes] = self._ours.makefile("wb")
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def _pump(self) -> None:
        """One thread for both directions, since a TLS connection is not safe with two."""
        import websocket

        with (
            contextlib.suppress(OSError, ValueError, websocket.WebSocketException),
            selectors.DefaultSelector() as selector,
        ):
            server = self._stream.sock
            selector.register(server, selectors.EVENT_READ)
            selector.register(self._theirs, selectors.EVENT_READ)
            unanswered = 0
            while unanswered < 3:
                buffered = isinstance(server, ssl.SSLSocket) and server.pending()
                ready = [server] if buffered else [key.fileobj for key, _ in selector.select(_QUIET_SECONDS)]
                unanswered = 0 if ready else unanswered + 1
                if not ready:
                    self._stream.ping()
                elif server in ready:
                    opcode, data = self._stream.recv_data(control_frame=True)
                    if opcode == websocket.ABNF.OPCODE_CLOSE:
                        break
                    if opcode == websocket.ABNF.OPCODE_BINARY:
                        self._deliver(data[0], data[1:])
                elif data := self._theirs.recv(1 << 18):
                    self._stream.send_binary(b"\0" + data)
                else:
                    break
        self._stream.shutdown()
        self.interrupt()

    def _deliver(self, channel: int, data: bytes) -> None:
        if channel == 1:
            self._theirs.sendall(data)
            return
        if channel == 3 and data:
            data = json.loads(data).get("message", "").encode()
        self._errors = (self._errors + data)[-4000:]

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._theirs.shutdown(socket.SHUT_RDWR)

    def close(self) -> str:
        self.interrupt()
        self._thread.join(2)
        for part in (self.writer, self.reader, self._ours, self._theirs):
            with contextlib.suppress(OSError):
                part.close()
        return self._errors.decode(errors="replace")
