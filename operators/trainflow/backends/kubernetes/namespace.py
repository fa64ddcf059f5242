"""trainflow's Jobs and pods in one namespace. Each model has its own back end, and they all share this."""

import os
import threading

from trainflow.backends.kubernetes.manifests import JOB_LABEL
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.credentials import Credentials
from trainflow.transport.kubernetes.api import Api, Object
from trainflow.transport.kubernetes.mirror import Mirror


class Namespace:
    def __init__(self, api: Api) -> None:
        self.api = api
        self._mirrors = {kind: Mirror(api, kind, labelSelector=JOB_LABEL) for kind in ("jobs", "pods")}
        self._warnings = Mirror(api, "events", watched=False, fieldSelector="type=Warning")

    def find(self, kind: str, job: str, max_age: float = 0) -> list[Object]:
        """The "jobs" or "pods" of one attempt or one moving pod. With no `max_age`, the server is asked."""
        if not max_age:
            return self.api.find(kind, labelSelector=f"{JOB_LABEL}={job}")
        return [item for item in self._mirrors[kind].objects(max_age) if item["metadata"]["labels"][JOB_LABEL] == job]

    def warnings(self, max_age: float = 0) -> list[Object]:
        return self._warnings.objects(max_age)

    def close(self) -> None:
        with _opening:
            for key in [key for key, namespace in _open.items() if namespace is self]:
                del _open[key]
        for mirror in self._mirrors.values():
            mirror.close()
        self.api.close()


_open: dict[tuple[int, str | None, str | None], Namespace] = {}
_opening = threading.Lock()


def open_namespace(cluster: Cluster, credentials: Credentials) -> Namespace:
    key = (os.getpid(), cluster.connection, cluster.namespace)
    with _opening:
        if key not in _open:
            _open[key] = Namespace(Api(credentials, cluster.connection, cluster.namespace))
        return _open[key]
