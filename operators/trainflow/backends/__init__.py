"""Where a job runs. A back end renders, submits idempotently, observes and cancels; `base.Backend` is the contract."""

import os
import threading

from trainflow.backends.base import Backend
from trainflow.plugins import BACKENDS
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.credentials import Credentials

_open: dict[tuple[int, str, int], Backend] = {}
_opening = threading.Lock()


def open_backend(cluster: Cluster, credentials: Credentials, start_timeout: int = 600) -> Backend:
    """One per cluster and process, so that all the jobs there share its connections and its polls."""
    # Only Kubernetes uses the timeout, for the pod that moves files. Elsewhere, jobs with any timeout share one.
    key = (os.getpid(), cluster.model_dump_json(), start_timeout if cluster.type == "kubernetes" else 0)
    with _opening:
        if key not in _open:
            _open[key] = BACKENDS[cluster.type](cluster, credentials, start_timeout)
        return _open[key]


def close_backends() -> None:
    while _open:
        (owner, _, _), backend = _open.popitem()
        if owner == os.getpid():
            backend.close()
