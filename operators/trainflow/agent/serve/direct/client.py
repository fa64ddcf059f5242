"""HTTP for many threads at once: each keeps its connections open, and repeats a request that met a passing fault."""

from __future__ import annotations

import base64
import contextlib
import errno
import http.client
import os
import re
import socket
import ssl
import threading
import urllib.request
from typing import Callable, Mapping, TypeVar
from urllib.parse import unquote, urlsplit

from trainflow.agent.files import AgentError
from trainflow.agent.protocol.transfers import Network

T = TypeVar("T")

CURE = "let the nodes reach it, name a proxy as https_proxy in the cluster's 'env', or set 'transfer: worker'"
_PAUSES = (0, 0.1, 0.5, 1, 2)
_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_PASSING_CODES = ("RequestTimeout", "BadDigest", "NoSuchUpload", "ExpiredToken", "IncompleteBody")


class _Again(Exception):
    """The server has answered that it cannot now."""


class Client:
    def __init__(self, network: Network) -> None:
        os.environ.update(network.env)
        self._network = network
        self._own = threading.local()
        self._all: list[http.client.HTTPConnection] = []
        self._context: ssl.SSLContext | None = None
        self.closed = threading.Event()

    def close(self) -> None:
        """Also ends the requests that are under way."""
        self.closed.set()
        for connection in self._all:
            with contextlib.suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def request(
        self,
        method: str,
        url: Callable[[], str],
        headers: Mapping[str, str],
        read: Callable[[http.client.HTTPResponse], T],
        write: Callable[[socket.socket], object] | None = None,
    ) -> T:
        """`url` is asked at each try, since it may have been renewed."""
        problem: object = "it was stopped"
        for pause in _PAUSES:
            scheme, _, host, target = url().split("/", 3)
            if self.closed.wait(pause) if pause else self.closed.is_set():
                break
            connection, prefix, extra = self._connection(scheme[:-1], host)
            try:
                response = self._send(connection, method, f"{prefix}/{target}", {**headers, **extra}, write)
                if response.status >= 300 and response.status != 416:
                    raise _refusal(response, f"{host}/{unquote(target.partition('?')[0])}")
                return read(response)
            except ssl.SSLCertVerificationError as error:
                cure = "name its authority's file as 'verify' in the connection, or set 'transfer: worker'"
                raise AgentError(f"cannot trust {host}: {error.verify_message}; {cure}") from None
            except (OSError, http.client.HTTPException, _Again) as error:
                connection.close()
                problem = error if isinstance(error, _Again) else f"cannot reach {host} ({_words(error)}); {CURE}"
        raise OSError(errno.EHOSTUNREACH, str(problem))

    def _send(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        target: str,
        headers: Mapping[str, str],
        write: Callable[[socket.socket], object] | None,
    ) -> http.client.HTTPResponse:
        if not connection.sock:
            connection.connect()
            connection.sock.settimeout(_READ_SECONDS)
        connection.putrequest(method, target)
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.endheaders()
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # Its answer says why it hung up.
            if write:
                write(connection.sock)
        return connection.getresponse()

    def _connection(self, scheme: str, host: str) -> tuple[http.client.HTTPConnection, str, dict[str, str]]:
        """Also what a proxy needs before the path of each request, and among its headers."""
        known: dict[str, tuple[http.client.HTTPConnection, str, dict[str, str]]] = vars(self._own)
        if host not in known:
            known[host] = self._connect(scheme, host)
            self._all.append(known[host][0])
        return known[host]

    def _connect(self, scheme: str, host: str) -> tuple[http.client.HTTPConnection, str, dict[str, str]]:
        named = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
        proxy = urlsplit(named if "://" in named else f"//{named}") if named else None
        first = proxy.netloc.rpartition("@")[2] if proxy else host
        login = {}
        if proxy and proxy.username:
            pair = unquote(f"{proxy.username}:{proxy.password or ''}")
            login["Proxy-Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        if scheme == "http":
            return http.client.HTTPConnection(first, timeout=_CONNECT_SECONDS), f"http://{host}" if proxy else "", login
        connection = http.client.HTTPSConnection(first, timeout=_CONNECT_SECONDS, context=self._tls())
        if proxy:
            connection.set_tunnel(host, headers=login)
        return connection, "", {}

    def _tls(self) -> ssl.SSLContext:
        if not self._context:
            context = ssl.create_default_context(cadata=self._network.authority)
            if not self._network.verifies:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self._context = context
        return self._context


def _words(error: Exception) -> str:
    """Some of http.client's errors repeat the request."""
    return (error.strerror or str(error)) if isinstance(error, OSError) else type(error).__name__


def _refusal(response: http.client.HTTPResponse, what: str) -> Exception:
    """Only the code of S3's error is shown, since the rest may repeat the signature."""
    text = response.read(4096).decode(errors="replace")
    code = next(iter(re.findall(r"<Code>(\w+)</Code>", text)), "")
    answer = f"{what} answered {response.status} {code or response.reason}"
    is_busy = (response.status in (408, 429) or response.status >= 500) and response.status != 501
    if is_busy or code in _PASSING_CODES or "has expired" in text:
        return _Again(answer)
    if response.status == 404:
        return AgentError(f"{answer}; it may have been deleted meanwhile, so run again")
    return AgentError(f"{answer}; check the keys in its 'connection' and what the bucket allows, or {CURE}")
