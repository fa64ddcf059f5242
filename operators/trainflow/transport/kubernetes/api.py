"""The Kubernetes API as plain JSON.

It uses the library's dynamic client. The typed clients refuse manifests that the API server accepts, such as one with
`cpu: 1` or with a field that is newer than the library.
"""

import functools
import json
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from trainflow.errors import Unreachable
from trainflow.transport.channel import Channel
from trainflow.transport.credentials import Credentials
from trainflow.transport.kubernetes.refusals import refusal, status_of
from trainflow.transport.kubernetes.stream import PodChannel

Object = dict[str, Any]

_HANDSHAKE_SECONDS = 60
_WATCH_SECONDS = 600
_SILENT_WATCH_SECONDS = 150  # The server sends a bookmark about once a minute.
_THROTTLED_TRIES = 3
_LONGEST_RETRY_AFTER = 60
_GROUPS = {"jobs": "batch", "selfsubjectaccessreviews": "authorization.k8s.io"}


class Api:
    """One namespace."""

    def __init__(self, credentials: Credentials, connection: str | None, namespace: str | None) -> None:
        self._authenticate = functools.partial(credentials.kubernetes, connection)
        self._not_before = 0.0
        default_namespace = self._log_in()
        self.namespace = namespace or default_namespace or "default"

    def find(self, kind: str, **query: str) -> list[Object]:
        return self.snapshot(kind, **query)[0]

    def snapshot(self, kind: str, **query: str) -> tuple[list[Object], str]:
        """The objects, and the version from which to watch them."""
        answer = self._call("get", kind, query_params=list(query.items()))
        return list(answer["items"]), answer.get("metadata", {}).get("resourceVersion", "")

    def watch(self, kind: str, version: str, **query: str) -> Any:
        """An open urllib3 response with one JSON event on each line. None if this account may not watch."""
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        parameters = list({**query, **options, "resourceVersion": version}.items())
        return self._request("get", kind, ("Forbidden",), _SILENT_WATCH_SECONDS, query_params=parameters)

    def create(self, manifest: Object) -> None:
        """Does nothing if an object of that name exists."""
        kind = f"{manifest['kind'].lower()}s"
        self._call("create", kind, ("AlreadyExists",), body=manifest, query_params=[("fieldValidation", "Strict")])

    def delete(self, kind: str, name: str, **options: Any) -> None:
        """Does nothing if there is no such object, or it does not meet the `preconditions`."""
        body = {"propagationPolicy": "Background", **options}
        self._call("delete", kind, ("NotFound", "Conflict"), name=name, body=body)

    def may(self, verb: str, group: str, kind: str) -> bool:
        resource, _, subresource = kind.partition("/")
        asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = {"spec": {"resourceAttributes": {"namespace": self.namespace, **asked}}}
        return bool(self._call("create", "selfsubjectaccessreviews", body=review)["status"]["allowed"])

    def execute(self, pod: str, container: str, argv: Sequence[str]) -> Channel:
        """Avoids `kubernetes.stream.stream`, which hides the HTTP status and patches a client that threads share."""
        import websocket
        from kubernetes.stream.ws_client import create_websocket

        self._await_turn()
        path = f"{self._resource('pods').path(pod, self.namespace)}/exec"
        query = {"container": container, "command": list(argv), "stdin": True, "stdout": True, "stderr": True}
        _, url, headers, *_ = self._dynamic.client.param_serialize(
            "GET", path, query_params=query, collection_formats={"command": "multi"}, auth_settings=["BearerToken"]
        )
        address = url.replace("http", "ws", 1)
        try:
            return PodChannel(_with_timeout(lambda: create_websocket(self._dynamic.configuration, address, headers)))
        except websocket.WebSocketBadStatusException as error:
            if error.status_code == 429:
                self._slow_down(error.resp_headers)
            if error.status_code in (403, 429):
                raise refusal(error.status_code, error.resp_body) from None
            if error.status_code == 401:  # A watch goes on with a token that has expired, so nothing else renews it.
                self._log_in()
            raise Unreachable(f"cannot enter pod {pod}: HTTP {error.status_code}") from None
        except (OSError, websocket.WebSocketException) as error:
            raise Unreachable(f"cannot enter pod {pod}: {error}") from None

    def close(self) -> None:
        """Closes the idle connections. A later call opens new ones."""
        self._dynamic.client.rest_client.pool_manager.clear()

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

    def _call(self, verb: str, kind: str, tolerated: Sequence[str] = (), **arguments: Any) -> Any:
        from urllib3.exceptions import HTTPError

        response = self._request(verb, kind, tolerated, 30, **arguments)
        try:
            return None if response is None else json.loads(response.data)
        except (HTTPError, ValueError) as error:
            raise self._unreachable(f"its answer was cut short ({type(error).__name__})") from None

    def _request(self, verb: str, kind: str, tolerated: Sequence[str], silence: float, **arguments: Any) -> Any:
        """The response, or None for a refusal whose reason is `tolerated`."""
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError, ProtocolError

        tries = 0
        while True:
            tries += 1
            self._await_turn()
            call = getattr(self._resource(kind), verb)
            try:
                return call(namespace=self.namespace, serialize=False, _request_timeout=(10, silence), **arguments)
            except ApiException as error:
                if error.status == 0:  # The library's status for a TLS error.
                    raise self._unreachable(" ".join(error.reason.split())) from None
                if status_of(error.status, error.body).reason in tolerated:
                    return None
                if error.status == 429:
                    self._slow_down(error.headers)
                if error.status == 401 and tries == 1:
                    self._log_in()  # The token may have been renewed.
                elif error.status != 429 or tries >= _THROTTLED_TRIES:
                    raise refusal(error.status, error.body) from None
            except HTTPError as error:
                if tries > 1 or not isinstance(error, ProtocolError):  # The server may have closed an idle connection.
                    raise self._unreachable(str(error).rpartition(">: ")[2]) from None

    def _slow_down(self, headers: Any) -> None:
        """Holds back the requests of every thread for as long as the server asks."""
        asked = next((value for name, value in (headers or {}).items() if name.lower() == "retry-after"), "")
        self._not_before = time.monotonic() + min(int(asked) if asked.isdecimal() else 1, _LONGEST_RETRY_AFTER)

    def _await_turn(self) -> None:
        if (left := self._not_before - time.monotonic()) > 0:
            time.sleep(left)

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
        result.add_done_callback(lambda late: late.exception() or late.result().shutdown())
        raise TimeoutError(f"no answer within {_HANDSHAKE_SECONDS} s")
    return result.result()
