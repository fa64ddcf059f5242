"""The agent in a pod."""

import threading
import time
from collections.abc import Callable, Sequence

from trainflow.agent.protocol.requests import IDLE_SECONDS
from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.channel import Channel, Transport
from trainflow.transport.kubernetes.api import Api
from trainflow.transport.remote import Remote
from trainflow.transport.session import Session


class PodTransport(Transport):
    """Runs commands in a pod. `find` is called for each command, and returns the pod's name; it may start the pod."""

    def __init__(self, api: Api, container: str, find: Callable[[], str]) -> None:
        self.name = f"namespace {api.namespace}"
        self._api = api
        self._container = container
        self._find = find

    def open(self, argv: Sequence[str]) -> Channel:
        return self._api.execute(self._find(), self._container, argv)

    def explain(self, complaint: str) -> TrainflowError | None:
        return None if "this is Python" in complaint else Unreachable(f"the pod ended: {complaint[-200:]}")


class PodRemote(Remote):
    """Hangs up by itself once it is idle. A triggerer is not told that a pod is gone, and would keep its sockets."""

    _timed: Session | None = None

    def dial(self) -> Session:
        with self._lock:
            session = super().dial()
            if session is not self._timed:
                self._timed = session
                threading.Thread(target=self._hang_up_when_idle, args=[session], daemon=True).start()
            return session

    def _hang_up_when_idle(self, session: Session) -> None:
        while self._session is session:
            time.sleep(1)
            with self._lock:
                if self._session is session and time.monotonic() - session.used > IDLE_SECONDS:
                    self._hang_up()
