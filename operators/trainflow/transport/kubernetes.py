"""The Kubernetes API as plain JSON, and commands in a pod."""

import contextlib
import functools
import json
import selectors
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any
from urllib.parse import urlencode

from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.channel import Channel
from trainflow.transport.credentials import Credentials

Object = dict[str, Any]

_QUIET_SECONDS = 15


class Refused(TrainflowError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """One namespace. Nothing is watched and every call stands alone, so there is no stream to break."""

    def __init__(self, credentials: Credentials, connection: str | None, namespace: str | None) -> None:
        self._login = functools.partial(credentials.kubernetes, connection)
        self._client, default_namespace = self._login()
        self.namespace = namespace or default_namespace or "default"

    def find(self, kind: str, **query: str) -> list[Object]:
        found: list[Object] = json.loads(self._request("GET", self._path(kind), query))["items"]
        return found

    def create(self, manifest: Object) -> None:
        """Does nothing if an object of that name exists."""
        with _tolerating(409):
            self._request("POST", self._path(f"{manifest['kind'].lower()}s"), {"fieldValidation": "Strict"}, manifest)

    def delete(self, kind: str, name: str, **options: Any) -> None:
        with _tolerating(404):
            self._request("DELETE", f"{self._path(kind)}/{name}", {}, {"propagationPolicy": "Background", **options})

    def may(self, verb: str, group: str, kind: str) -> bool:
        resource, _, subresource = kind.partition("/")
        asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = {"spec": {"resourceAttributes": {"namespace": self.namespace, **asked}}}
        answer = self._request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {}, review)
        return bool(json.loads(answer)["status"]["allowed"])

    def _request(
        self, method: str, path: str, query: dict[str, str], body: Object | None = None, retry: bool = True
    ) -> bytes:
        import urllib3

        server = self._client.configuration.host
        try:
            response = self._client.rest_client.pool_manager.request(
                method,
                f"{server}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers={**self._authorization(), "Content-Type": "application/json"},
                timeout=urllib3.Timeout(connect=10, read=30),
                retries=False,
            )
        except urllib3.exceptions.HTTPError as error:
            if retry and isinstance(error, urllib3.exceptions.ProtocolError):  # A kept connection had gone stale.
                return self._request(method, path, query, body, retry=False)
            raise Unreachable(f"cannot reach Kubernetes at {server}: {str(error).rpartition('>: ')[2]}") from None
        if response.status == 401 and retry:
            self._client, _ = self._login()
            return self._request(method, path, query, body, retry=False)
        if response.status >= 300:
            raise _refusal(response.status, response.data)
        return bytes(response.data)

    def execute(self, pod: str, container: str, argv: Sequence[str]) -> Channel:
        import websocket
        from kubernetes.stream.ws_client import create_websocket

        query = urlencode({"container": container, "command": argv, "stdin": 1, "stdout": 1, "stderr": 1}, doseq=True)
        url = f"ws{self._client.configuration.host.removeprefix('http')}{self._path('pods')}/{pod}/exec?{query}"
        try:
            return _PodChannel(create_websocket(self._client.configuration, url, self._authorization()))
        except websocket.WebSocketBadStatusException as error:
            if error.status_code == 403:
                raise _refusal(403, error.resp_body or b"") from None
            raise Unreachable(f"cannot enter pod {pod}: HTTP {error.status_code}") from None
        except (OSError, websocket.WebSocketException) as error:
            raise Unreachable(f"cannot enter pod {pod}: {error}") from None

    def _authorization(self) -> dict[str, str]:
        settings = self._client.configuration.auth_settings().values()
        return {setting["key"]: setting["value"] for setting in settings if setting["value"]}

    def _path(self, kind: str) -> str:
        return f"{'/apis/batch/v1' if kind == 'jobs' else '/api/v1'}/namespaces/{self.namespace}/{kind}"


@contextlib.contextmanager
def _tolerating(status: int) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status != status:
            raise


def _refusal(status: int, data: bytes) -> TrainflowError:
    try:
        message = json.loads(data)["message"]
    except (ValueError, LookupError, TypeError):
        message = f"HTTP {status}"
    if status >= 500 or status == 429:
        return Unreachable(f"Kubernetes is not ready: {message}")
    if status == 401:
        cure = "renew the token or certificate in the cluster's connection"
    elif "quota" in message:
        cure = "ask for less, or have the namespace's quota raised"
    elif status == 403:
        cure = "bind trainflow's Role (deploy/kubernetes/role.yaml) to this account"
    else:
        cure = "check the namespace, 'storage' and the keys under 'kubernetes'"
    return Refused(status, f"Kubernetes refused: {message}; {cure}")


class _PodChannel:
    """An exec stream, whose frames start with a channel number, made to look like a pair of pipes."""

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

        with contextlib.suppress(OSError, websocket.WebSocketException), selectors.DefaultSelector() as selector:
            selector.register(remote := self._stream.sock, selectors.EVENT_READ)
            selector.register(self._theirs, selectors.EVENT_READ)
            unanswered = 0
            while unanswered < 3:
                buffered = isinstance(remote, ssl.SSLSocket) and remote.pending()
                ready = [remote] if buffered else [key.fileobj for key, _ in selector.select(_QUIET_SECONDS)]
                unanswered = 0 if ready else unanswered + 1
                if not ready:
                    self._stream.ping()
                elif remote in ready:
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
        else:
            self._errors = (self._errors + data)[-4000:]

    def established(self) -> None:
        pass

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


class PodTransport:
    """Commands in a pod that `find` names, or starts, each time one is needed."""

    def __init__(
        self, api: Api, container: str, find: Callable[[], str], release: Callable[[], None] | None = None
    ) -> None:
        self.name = f"namespace {api.namespace}"
        self._api = api
        self._container = container
        self._find = find
        self._release = release

    def open(self, argv: Sequence[str]) -> Channel:
        return self._api.execute(self._find(), self._container, argv)

    def explain(self, complaint: str) -> TrainflowError | None:
        return None if "this is Python" in complaint else Unreachable(f"the pod ended: {complaint[-200:]}")

    def close(self) -> None:
        if self._release:
            self._release()
