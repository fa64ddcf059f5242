"""A copy of the objects of one kind, kept current by one watch, for everything in the process that polls them."""

import contextlib
import json
import threading
import time
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.transport.kubernetes.api import Api, Object


class Mirror:
    """Whenever the watch ends, the next reader lists the objects and starts another.

    That covers a cut, the server's time limit and 410 Gone alike, and no watch is renewed once nobody reads. For an
    account that may not watch, the readers share each list.
    """

    def __init__(self, api: Api, kind: str, watched: bool = True, **query: str) -> None:
        self._api = api
        self._kind = kind
        self._query = query
        self._watched = watched
        self._lock = threading.Lock()
        self._objects: dict[str, Object] = {}
        self._listed = float("-inf")
        self._failure: TrainflowError | None = None
        self._stream: Any = None

    def objects(self, max_age: float) -> list[Object]:
        with self._lock:
            if self._stream is None and time.monotonic() - self._listed > max_age:
                self._refresh()
            if self._failure:
                raise self._failure.with_traceback(None)
            return list(self._objects.values())

    def close(self) -> None:
        if (stream := self._stream) is not None:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It has just ended by itself.
                stream.shutdown()

    def _refresh(self) -> None:
        try:
            found, version = self._api.snapshot(self._kind, **self._query)
            self._objects = {item["metadata"]["uid"]: item for item in found}
            self._failure = None
        except TrainflowError as error:  # Kept, so that two hundred readers do not each wait out a timeout.
            self._failure = error
        if self._watched and not self._failure:
            with contextlib.suppress(TrainflowError):  # The list is good without it.
                self._stream = self._api.watch(self._kind, version, **self._query)
                self._watched = self._stream is not None
        self._listed = time.monotonic()
        if self._stream is not None:
            threading.Thread(target=self._follow, args=[self._stream], daemon=True).start()

    def _follow(self, stream: Any) -> None:
        from urllib3.exceptions import HTTPError

        try:
            with contextlib.suppress(HTTPError, OSError, ValueError), stream:
                for event in map(json.loads, stream):
                    if event["type"] == "ERROR":
                        break
                    self._apply(event["type"], event["object"])
        finally:
            stream.release_conn()
            self._stream = None

    def _apply(self, change: str, item: Object) -> None:
        with self._lock:
            if change == "DELETED":
                self._objects.pop(item["metadata"]["uid"], None)
            elif change != "BOOKMARK":
                self._objects[item["metadata"]["uid"]] = item
