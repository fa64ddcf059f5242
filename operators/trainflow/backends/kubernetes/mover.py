"""The pod that moves files, since Airflow mounts no storage.

The tasks of a DAG run find the same pod by its name, and the last one removes it. Any other process has its own. A pod
that nobody removes ends by itself once it is idle.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from trainflow.agent import permissions
from trainflow.agent.observations import JobState
from trainflow.backends import series
from trainflow.backends.kubernetes import manifests, pods
from trainflow.backends.kubernetes.namespace import Namespace
from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.events import log
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.kubernetes.api import Object
from trainflow.transport.kubernetes.remote import PodRemote, PodTransport

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30
_IDLE_SECONDS_IN_A_SERIES = 900  # Longer than the time between two collections of metrics.


class Mover:
    def __init__(self, namespace: Namespace, cluster: Cluster, patience: float, away_from: str | None = None) -> None:
        self._namespace = namespace
        self._cluster = cluster
        self._patience = patience
        self._away_from = away_from
        self._series = None if away_from else series.key
        same = json.dumps([self._series, manifests.mover(cluster, "", 0)], sort_keys=True).encode()
        self.name = f"trainflow-files-{(hashlib.sha256(same).digest() if self._series else os.urandom(8))[:8].hex()}"
        self.started = False
        transport = PodTransport(namespace.api, manifests.CONTAINER, lambda: self.pod()["metadata"]["name"])
        self.remote = _SharingRemote(transport, cluster)

    def pod(self) -> Object:
        """The running pod, which is started if need be."""
        began, said, created = time.monotonic(), "", False
        self.started = True
        while True:
            jobs = self._namespace.find("jobs", self.name)
            found = [pod for pod in self._namespace.find("pods", self.name) if _belongs(pod, jobs)] if jobs else []
            seen = pods.assess(jobs, found, 1, self._namespace.warnings, self._patience)
            if seen.phase == "running" and "running" in pods.state_of(found[0]):
                return found[0]
            waited = time.monotonic() - began
            limit = self._patience * (2 if found else 1)  # A pod has that long to get a node, and again to start.
            if seen.phase == "ended" and not created:  # There is none, or one that an earlier task left has ended.
                remove(self._namespace, jobs, found)
                idle = _IDLE_SECONDS_IN_A_SERIES if self._series else _IDLE_SECONDS
                self._namespace.api.create(manifests.mover(self._cluster, self.name, idle, self._away_from))
                created = True
            elif seen.phase == "ended":
                remove(self._namespace, jobs, found)
                raise _failure(seen)
            elif waited > limit + pods.SLACK:  # It keeps its place in a queue for the next call.
                raise Busy(f"the pod that moves files has not started: {seen.detail}")
            elif waited > 10 and seen.detail != said:
                said = seen.detail
                log.info("waiting for the pod that moves files: %s", said)
            time.sleep(min(0.1 + waited / 20, 3))

    def close(self) -> None:
        self.remote.close()
        if (self._series and not series.continues) or (self.started and not self._series):
            with contextlib.suppress(TrainflowError):  # Then it ends by itself.
                remove_named(self._namespace, self.name)
        self.started = False


def remove_named(namespace: Namespace, name: str) -> None:
    remove(namespace, namespace.find("jobs", name), [])
    remove(namespace, [], namespace.find("pods", name))


def remove(namespace: Namespace, jobs: Sequence[Object], their_pods: Sequence[Object]) -> None:
    """Exactly these, since another task may have made a new Job of the same name by now."""
    for job in jobs:
        namespace.api.delete("jobs", job["metadata"]["name"], preconditions={"uid": job["metadata"]["uid"]})
    for pod in their_pods:
        namespace.api.delete("pods", pod["metadata"]["name"], gracePeriodSeconds=0)


def _belongs(pod: Object, jobs: Sequence[Object]) -> bool:
    return any(owner["uid"] == jobs[0]["metadata"]["uid"] for owner in pod["metadata"].get("ownerReferences", ()))


def _failure(seen: JobState) -> TrainflowError:
    problem = f"the pod that moves files did not start: {seen.detail or seen.log}"
    is_final = seen.reason in ("cannot_start", None) and "Unschedulable" not in seen.detail
    return TrainflowError(problem) if is_final else Unreachable(problem)


class _SharingRemote(PodRemote):
    """Models in one namespace may run as different users, and they share the cache on its volume.

    A request that is given the root itself works on that cache, and runs under umask 0. No other request does.
    """

    def __init__(self, transport: PodTransport, cluster: Cluster) -> None:
        super().__init__(transport, cluster.python, umask=0o022)
        self._root = cluster.root

    def call(self, request: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._sharing_if_given_the_root(*args, *kwargs.values()):
            return super().call(request, *args, **kwargs)

    @contextlib.contextmanager
    def open(self, kind: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        with self._sharing_if_given_the_root(*args, *kwargs.values()), super().open(kind, *args, **kwargs) as opened:
            yield opened

    @contextlib.contextmanager
    def _sharing_if_given_the_root(self, *arguments: Any) -> Iterator[None]:
        if self._root not in [argument for argument in arguments if isinstance(argument, str)]:
            yield
            return
        with self._lock:
            super().call(permissions.share_cache, self._root)
            yield  # An error ends the session, and its umask with it.
            super().call(permissions.protect_cache, self._root)
