"""One file system on a cluster, reached through a session with the agent that is opened on demand and reused."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple, TypeVar

from trainflow.agent.protocol import wire
from trainflow.agent.serve.server import IDLE_SECONDS
from trainflow.errors import TrainflowError, Unreachable, last_line
from trainflow.transport import bundle
from trainflow.transport.channel import Channel, Transport

T = TypeVar("T")
U = TypeVar("U")

_GREETING_SECONDS = 90
_REMEMBER_FAILURE_SECONDS = 1


class Completed(NamedTuple):
    code: int
    out: str
    err: str


class Session:
    """A conversation in progress. Only streaming requests need more than `Remote.call`."""

    def __init__(self, channel: Channel, name: str) -> None:
        self.channel = channel
        self.name = name
        self.greeted = False
        self.in_step = True
        self.used = time.monotonic()

    def ask(self, call: str, arguments: dict[str, Any], body: bytes = b"", streams: bool = False) -> None:
        self.in_step = False
        self.send({"call": call, "with": arguments, "streams": streams}, body)

    def send(self, header: Any, body: bytes = b"") -> None:
        try:
            wire.send(self.channel.writer, header, body)
        except OSError:
            self.reply()  # The agent may have said why it hung up.
            raise

    def reply(self, on_chunk: Callable[[bytes], object] | None = None) -> Any:
        with contextlib.suppress(OSError):
            self.channel.writer.flush()
        while True:
            try:
                header, body = wire.receive(self.channel.reader)
            except (OSError, EOFError):
                raise Unreachable(f"lost the connection to {self.name}") from None
            if header is not None:
                break
            assert on_chunk
            on_chunk(body)
        if "error" in header:
            raise TrainflowError(f"on {self.name}: {header['error']}")
        return header["value"]


class Remote:
    def __init__(self, transport: Transport, python: str, umask: int | None = None) -> None:
        self._prelude = "" if umask is None else f"import os;os.umask({umask});"
        self.transport = transport
        self.python = python
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._failure: tuple[float, TrainflowError] | None = None

    @property
    def name(self) -> str:
        return self.transport.name

    def call(self, call: str, body: bytes = b"", /, **arguments: Any) -> Any:
        """Run the agent's function `module.name`."""
        with self.session() as session:
            session.ask(call, arguments, body)
            return session.reply()

    def run(self, *argv: str, cwd: str | None = None, timeout: float = 120) -> Completed:
        return Completed(**self.call("requests.run", argv=argv, cwd=cwd, timeout=timeout))

    def write(self, path: str, content: str | bytes, mode: int = 0o666, replace: bool = True) -> None:
        body = content.encode() if isinstance(content, str) else content
        self.call("requests.write", body, path=path, mode=mode, replace=replace)

    def read_tail(self, path: str, limit: int = 4000) -> str | None:
        text: str | None = self.call("requests.read_tail", path=path, limit=limit)
        return text

    def read_json(self, path: str) -> Any:
        return json.loads(self.read_tail(path, 64 << 20) or "null")

    def missing(self, paths: Sequence[str]) -> list[str]:
        absent: list[str] = self.call("requests.missing", paths=paths)
        return absent

    def exists(self, path: str) -> bool:
        return not self.missing([path])

    def remove(self, path: str) -> None:
        self.call("requests.remove", path=path)

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = self.call("requests.describe")
        return facts

    def download(self, path: str, on_chunk: Callable[[bytes], object], offset: int = 0) -> str | None:
        """Returns the SHA-256 of what the agent sent, or None if there is no such file."""
        with self.session() as session:
            session.ask("requests.send_file", {"path": path, "offset": offset})
            sha256: str | None = session.reply(on_chunk)
            return sha256

    @contextlib.contextmanager
    def locked(self, path: str) -> Iterator[None]:
        with self._lock:
            self.call("requests.lock", path=path)
            try:
                yield
            finally:
                if self._session:
                    self.call("requests.unlock")

    def dial(self) -> None:
        """Start connecting, so that other work can go on meanwhile."""
        with self._lock:
            if self._session and (
                not self._session.in_step or time.monotonic() - self._session.used > IDLE_SECONDS - 10
            ):
                self._hang_up()
            if not self._session:
                # Two hundred watchers of a cluster that is down must not each wait out a timeout.
                if self._failure and time.monotonic() < self._failure[0]:
                    raise self._failure[1].with_traceback(None)
                program, payload = bundle.bootstrap()
                self._session = Session(
                    self.transport.open([self.python, "-I", "-S", "-c", self._prelude + program]), self.name
                )
                with contextlib.suppress(OSError):
                    self._session.channel.writer.write(payload)
                    self._session.channel.writer.flush()

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        with self._lock:
            self.dial()
            session = self._session
            assert session
            if not session.greeted:
                self._await_greeting(session)
            try:
                yield session
            except BaseException:
                self._hang_up()
                raise
            session.in_step, session.used = True, time.monotonic()

    def close(self) -> None:
        with self._lock:
            self._hang_up()
            self.transport.close()

    def _hang_up(self) -> str:
        session, self._session = self._session, None
        return session.channel.close() if session else ""

    def _await_greeting(self, session: Session) -> None:
        started = time.monotonic()
        session.in_step = False
        watchdog = threading.Timer(_GREETING_SECONDS, session.channel.interrupt)
        watchdog.daemon = True
        watchdog.start()
        try:
            session.greeted = session.in_step = any(line == wire.GREETING for line in session.channel.reader)
        finally:
            watchdog.cancel()
        if session.greeted:
            session.channel.established()
            return
        complaint = self._hang_up().strip()
        error = self.transport.explain(complaint) or TrainflowError(
            f"cannot run '{self.python}' on {self.name} ({last_line(complaint)}); "
            "set the cluster's 'python' to a Python 3.8 or later"
        )
        took = time.monotonic() - started
        self._failure = (time.monotonic() + took + _REMEMBER_FAILURE_SECONDS, error)
        raise error


def in_parallel(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`work` on every item, sixteen at a time."""
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(16) as pool:
        return [future.result() for future in [pool.submit(copy_context().run, work, item) for item in items]]
