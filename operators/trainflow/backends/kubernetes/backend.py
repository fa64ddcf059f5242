"""Kubernetes with built-in kinds only. Airflow mounts no storage: files move through a short-lived pod."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import yaml

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import Placement
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend, Caveat, Check, Job
from trainflow.backends.kubernetes import manifests, pods
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.credentials import Credentials
from trainflow.transport.kubernetes import Api, Object, PodTransport
from trainflow.transport.remote import Remote

_MANIFEST = "job.yaml"
_MOVER_WATCH_SECONDS = 20
RIGHTS = {
    ("batch", "jobs"): ("create", "list", "delete"),
    ("", "pods"): ("list", "delete"),
    ("", "pods/exec"): ("create", "get"),
    ("", "services"): ("create", "delete"),
    ("", "secrets"): ("create", "delete"),
    ("", "events"): ("list",),
}


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class KubernetesBackend(Backend):
    signal_means_preemption = True
    uses_images = True

    def __init__(self, cluster: Cluster, credentials: Credentials, start_timeout: int) -> None:
        super().__init__(cluster, credentials, start_timeout)
        self.api = Api(credentials, cluster.connection, cluster.namespace)
        self._mover: str | None = None
        mover = PodTransport(self.api, manifests.CONTAINER, self._start_mover, self._stop_mover)
        # Models in one namespace may run as different users, and they share the cache on its volume.
        self._files = Remote(mover, cluster.python, umask=0)
        self._first_pods: dict[str, Remote] = {}
        self._mover_watches_until = 0.0

    @staticmethod
    def render(attempt: Attempt, hosts: Sequence[str]) -> tuple[Placement, dict[str, str]]:
        model = attempt.config.model
        placement = Placement(
            hosts=manifests.pod_names(attempt),
            index_variable="JOB_COMPLETION_INDEX",
            secrets=manifests.SECRETS_FILE,
            resolve_hosts=model.nodes > 1,
            ssh=model.launcher.needs.ssh,
        )
        files = {_MANIFEST: yaml.dump_all(manifests.training_objects(attempt), Dumper=_PlainDumper, sort_keys=False)}
        return placement, files | ({manifests.HOSTFILE: ""} if model.launcher.needs.hostfile_path else {})

    @staticmethod
    def ignored(config: Config) -> Iterator[str]:
        devices = config.model.resources.devices
        if devices and devices.model:
            yield f"Kubernetes cannot ask for '{devices.model}' by name: select it with kubernetes.node_selector"

    def remotes(self, required: Sequence[str] = ()) -> list[Remote]:
        return [self._files]

    def submit(self, job: Job, files: Mapping[str, str], secrets: Secrets) -> str:
        # The API server refuses a second object of a name, so submitting twice starts one job.
        for manifest in (manifests.secret(job.name, secrets), *yaml.safe_load_all(files[_MANIFEST])):
            self.api.create(manifest)
        self._mover_watches_until = time.monotonic() + _MOVER_WATCH_SECONDS
        return f"{self.api.namespace}/{job.name}"

    def observe(self, job: Job, max_age: float = 0) -> JobState:
        observation, found = self._observe(job.name, job.nodes)
        first = next((pod for pod in found if pod["spec"].get("hostname") == f"{job.name}-0"), None)
        if first and "running" in pods.state_of(first):
            if job.name not in self._first_pods:
                transport = PodTransport(self.api, manifests.CONTAINER, lambda: first["metadata"]["name"])
                self._first_pods[job.name] = Remote(transport, self.cluster.python)
        elif gone := self._first_pods.pop(job.name, None):
            gone.close()
        return observation

    def log_remote(self, job: Job) -> Remote | None:
        """The job's own first pod, so that no other need stay up for the weeks that it may run.

        Just after submitting, the pod that moved the files is still up, and sees a job start and end seconds before
        Kubernetes reports it.
        """
        if self._mover and time.monotonic() < self._mover_watches_until:
            return self._files
        return self._first_pods.get(job.name)

    def cancel(self, job: Job, gently: bool = False) -> None:
        self.api.delete("jobs", job.name)
        self.api.delete("jobs", job.name + manifests.WORKERS_SUFFIX)
        self.api.delete("services", job.name)
        self.api.delete("secrets", job.name)
        for pod in self._find("pods", job.name):
            options = {"gracePeriodSeconds": 0} if pods.is_abandoned(pod) else {}
            self.api.delete("pods", pod["metadata"]["name"], **options)

    def access_checks(self) -> Iterator[Check]:
        def rights() -> str:
            needed = ((group, kind, verb) for (group, kind), verbs in RIGHTS.items() for verb in verbs)
            denied = ", ".join(f"{verb} {kind}" for group, kind, verb in needed if not self.api.may(verb, group, kind))
            if denied:
                raise TrainflowError(f"this account may not {denied}; bind it to deploy/kubernetes/role.yaml")
            return f"all that is needed in namespace {self.api.namespace}"

        def image() -> str:
            if not self.cluster.image:
                raise Caveat("the cluster names no 'image', so its storage cannot be checked")
            return self.cluster.image

        yield "rights", rights
        yield "image", image

    def close(self) -> None:
        for host in (*self._first_pods.values(), self._files):
            host.close()

    def _find(self, kind: str, name: str) -> list[Object]:
        return self.api.find(kind, labelSelector=f"{manifests.JOB_LABEL}={name}")

    def _observe(self, name: str, size: int) -> tuple[JobState, list[Object]]:
        jobs, found = self._find("jobs", name), self._find("pods", name)
        warnings = partial(self.api.find, "events", fieldSelector="type=Warning")
        return pods.assess(jobs, found, size, warnings, self.start_timeout), found

    def _start_mover(self) -> str:
        if self._mover and self._observe(self._mover, 1)[0].phase != "running":
            self._stop_mover()
        if not self._mover:
            self._mover = f"trainflow-files-{os.urandom(5).hex()}"
            self.api.create(manifests.mover(self.cluster, self._mover))
        started, said = time.monotonic(), ""
        while True:
            observation, found = self._observe(self._mover, 1)
            if observation.phase == "running":
                return str(found[0]["metadata"]["name"])
            if observation.phase == "ended":
                self._stop_mover()
                problem = f"the pod that moves files did not start: {observation.detail or observation.log}"
                raise TrainflowError(problem) if observation.reason in ("cannot_start", None) else Unreachable(problem)
            waited = time.monotonic() - started
            if waited > 10 and observation.detail != said:
                said = observation.detail
                log.info("waiting for the pod that moves files: %s", said)
            time.sleep(min(0.1 + waited / 20, 3))

    def _stop_mover(self) -> None:
        name, self._mover = self._mover, None
        # If this fails, the pod ends by itself and its Job is removed with it.
        with contextlib.suppress(TrainflowError):
            if name:
                self.api.delete("jobs", name)
                for pod in self._find("pods", name):
                    self.api.delete("pods", pod["metadata"]["name"], gracePeriodSeconds=0)
