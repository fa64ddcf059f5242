"""The Kubernetes API as plain JSON, and commands in a pod.

It uses the library's dynamic client. The typed clients refuse manifests that the API server accepts, such as one with
`cpu: 1` or with a field that is newer than the library.
"""

import contextlib
import functools
import json
import selectors
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import IO, Any

from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.channel import Channel, Transport
from trainflow.transport.credentials import Credentials

Object = dict[str, Any]

_QUIET_SECONDS = 15
_HANDSHAKE_SECONDS = 60
_GROUPS = {"jobs": "batch", "selfsubjectaccessreviews": "authorization.k8s.io"}


class Api:
    """One namespace. Every call is a single request, so there is no watch stream that could break."""

    def __init__(self, credentials: Credentials, connection: str | None, namespace: str | None) -> None:
        self._authenticate = functools.partial(credentials.kubernetes, connection)
        default_namespace = self._log_in()
        self.namespace = namespace or default_namespace or "default"

    def find(self, kind: str, **query: str) -> list[Object]:
        return list(self._call("get", kind, query_params=list(query.items()))["items"])

    def create(self, manifest: Object) -> None:
        """Does nothing if an object of that name exists."""
        kind = f"{manifest['kind'].lower()}s"
        self._call("create", kind, tolerated=409, body=manifest, query_params=[("fieldValidation", "Strict")])

    def delete(self, kind: str, name: str, **options: Any) -> None:
        """Does nothing if there is no such object."""
        self._call("delete", kind, tolerated=404, name=name, body={"propagationPolicy": "Background", **options})

    def may(self, verb: str, group: str, kind: str) -> bool:
        resource, _, subresource = kind.partition("/")
        asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = {"spec": {"resourceAttributes": {"namespace": self.namespace, **asked}}}
        return bool(self._call("create", "selfsubjectaccessreviews", body=review)["status"]["allowed"])

    def execute(self, pod: str, container: str, argv: Sequence[str]) -> Channel:
        """Avoids `kubernetes.stream.stream`, which hides the HTTP status and patches a client that threads share."""
        import websocket
        from kubernetes.stream.ws_client import create_websocket

        path = f"{self._resource('pods').path(pod, self.namespace)}/exec"
        query = {"container": container, "command": list(argv), "stdin": True, "stdout": True, "stderr": True}
        _, url, headers, *_ = self._dynamic.client.param_serialize(
            "GET", path, query_params=query, collection_formats={"command": "multi"}, auth_settings=["BearerToken"]
        )
        try:
            return _PodChannel(
                _with_timeout(
                    lambda: create_websocket(self._dynamic.configuration, url.replace("http", "ws", 1), headers)
                )
            )
        except websocket.WebSocketBadStatusException as error:
            if error.status_code == 403:
                raise _refusal(403, error.resp_body) from None
            raise Unreachable(f"cannot enter pod {pod}: HTTP {error.status_code}") from None
        except (OSError, websocket.WebSocketException) as error:
            raise Unreachable(f"cannot enter pod {pod}: {error}") from None

    def _log_in(self) -> str | None:
        from kubernetes.client import ApiClient
        from kubernetes.dynamic import DynamicClient

        client, namespace = self._authenticate()
        client.configuration.retries = False  # The callers decide how long to keep trying.
        # Only built-in kinds are used, so the server need not be asked which kinds it has.
        self._dynamic = DynamicClient(ApiClient(client.configuration), discoverer=lambda *_: None)
        return namespace

    def _resource(self, kind: str) -> Any:
        from kubernetes.dynamic import Resource

        group, namespaced = _GROUPS.get(kind), kind != "selfsubjectaccessreviews"
        return Resource("apis" if group else "api", group, "v1", kind, namespaced, name=kind, client=self._dynamic)

    def _call(self, verb: str, kind: str, tolerated: int | None = None, retry: bool = True, **arguments: Any) -> Any:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError, ProtocolError

        call = getattr(self._resource(kind), verb)
        try:
            response = call(namespace=self.namespace, serialize=False, _request_timeout=(10, 30), **arguments)
            return json.loads(response.data)
        except ApiException as error:
            if error.status == tolerated:
                return None
            if error.status == 0:  # The library's status for a TLS error.
                raise self._unreachable(" ".join(error.reason.split())) from None
            if error.status != 401 or not retry:
                raise _refusal(error.status, error.body) from None
            self._log_in()  # The token may have been renewed.
        except HTTPError as error:
            if not (retry and isinstance(error, ProtocolError)):  # The server may have closed an idle connection.
                raise self._unreachable(str(error).rpartition(">: ")[2]) from None
        return self._call(verb, kind, tolerated, retry=False, **arguments)

    def _unreachable(self, reason: str) -> Unreachable:
        return Unreachable(f"cannot reach Kubernetes at {self._dynamic.configuration.host}: {reason}")


def _with_timeout(connect: Callable[[], Any]) -> Any:
    """The library's handshake takes no timeout, so it runs in a thread that can be left behind."""
    result: Future[Any] = Future()

    def work() -> None:
        try:
            result.set_result(connect())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([result], _HANDSHAKE_SECONDS).done:
        raise TimeoutError(f"no answer within {_HANDSHAKE_SECONDS} s")
    return result.result()


def _refusal(status: int, body: Any) -> TrainflowError:
    try:
        message = json.loads(body)["message"]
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
    return TrainflowError(f"Kubernetes refused: {message}; {cure}")


class _PodChannel(Channel):
    """Presents an exec stream as a pair of pipes. Each frame starts with its channel: 0 is stdin and 1 is stdout."""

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
        else:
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


class PodTransport(Transport):
    """Runs commands in a pod. `find` is called for each command, and returns the pod's name; it may start the pod."""

    def __init__(self, api: Api, container: str, find: Callable[[], str], release: Callable[[], None] = lambda: None):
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
        self._release()
