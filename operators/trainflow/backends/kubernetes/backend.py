"""Kubernetes with built-in kinds only. Airflow mounts no storage: files move through a small pod."""

import contextlib
import json
import posixpath
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import yaml

from trainflow.agent import permissions
from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import Launch, Placement
from trainflow.backends.attempt import Attempt
from trainflow.backends.base import Backend, Caveat, Check, Job
from trainflow.backends.kubernetes import manifests, pods
from trainflow.backends.kubernetes.mover import Mover, remove_named
from trainflow.backends.kubernetes.namespace import open_namespace
from trainflow.errors import TrainflowError
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.credentials import Credentials
from trainflow.transport.kubernetes.api import Object
from trainflow.transport.kubernetes.remote import PodRemote, PodTransport
from trainflow.transport.remote import Remote

_MANIFEST = "job.yaml"
_MOVER_WATCH_SECONDS = 20
_SECOND_POD_SECONDS = 60
_FIRST_POD_AGE = 3
RIGHTS = {
    ("batch", "jobs"): ("create", "list", "watch", "delete"),
    ("", "pods"): ("list", "watch", "delete"),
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
        self._namespace = open_namespace(cluster, credentials)
        self.api = self._namespace.api
        self._mover = Mover(self._namespace, cluster, start_timeout)
        # By the pod's name. Each lives as long as its session, which ends once it is idle.
        self._first_pods: WeakValueDictionary[str, Remote] = WeakValueDictionary()
        self._made_room_for: set[str] = set()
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
            signal_means_preemption=True,
        )
        files = {_MANIFEST: yaml.dump_all(manifests.training_objects(attempt), Dumper=_PlainDumper, sort_keys=False)}
        return placement, files | ({manifests.HOSTFILE: ""} if model.launcher.needs.hostfile_path else {})

    @staticmethod
    def ignored(config: Config) -> Iterator[str]:
        devices = config.model.resources.devices
        if devices and devices.model:
            yield f"Kubernetes cannot ask for '{devices.model}' by name: select it with kubernetes.node_selector"

    def remotes(self, required: Sequence[str] = ()) -> list[Remote]:
        return [self._mover.remote]

    @contextlib.contextmanager
    def second_remote(self) -> Iterator[Remote | None]:
        first = self._mover.pod()
        second = Mover(self._namespace, self.cluster, _SECOND_POD_SECONDS, away_from=self._mover.name)
        with contextlib.closing(second):
            try:
                node = second.pod()["spec"]["nodeName"]
            except TrainflowError as error:
                raise Caveat(f"the root was not checked from a second node, since {error}") from None
            yield second.remote if node != first["spec"]["nodeName"] else None

    def submit(self, job: Job, files: Mapping[str, str], secrets: Secrets) -> str:
        service, *jobs = yaml.safe_load_all(files[_MANIFEST])
        same_user = manifests.has_the_movers_user(self.cluster, jobs[0])
        if not same_user:
            launch = Launch.from_json(json.loads(files["launch.json"]))
            rewritten = [posixpath.join(job.path, name) for name in files.keys() & {manifests.HOSTFILE}]
            admit = permissions.admit_another_user
            self._mover.remote.call(admit, job.path, launch.code, list(launch.outputs), rewritten)
        jobs[0]["metadata"]["annotations"][manifests.MOVER_ANNOTATION] = self._mover.name
        # The API server refuses a second object of a name, so submitting twice starts one job.
        for manifest in (manifests.secret(job.name, secrets), service, *jobs):
            self.api.create(manifest)
        # Another user could not replace the file that says how much of the log has been shown.
        self._mover_watches_until = time.monotonic() + (_MOVER_WATCH_SECONDS if same_user else 0)
        return f"{self.api.namespace}/{job.name}"

    def observe(self, job: Job, max_age: float = 0) -> JobState:
        jobs, found = (self._namespace.find(kind, job.name, max_age) for kind in ("jobs", "pods"))
        warnings, relaunch = partial(self._namespace.warnings, max_age), not job.name.endswith("-1")
        spares = job.spares if job.spares and self._has_had_a_leader(job, found) else 0
        seen = pods.assess(jobs, found, job.nodes + job.spares - spares, warnings, self.start_timeout, relaunch, spares)
        if seen.phase == "ended" and max_age:  # The watch may not have brought a new Job yet.
            return self.observe(job)
        if seen.phase == "queued" and "exceeded quota" in seen.detail:
            self._make_room(job, jobs)
        return seen

    def _has_had_a_leader(self, job: Job, found: list[Object]) -> bool:
        """No spare can stand in for a first pod that never ran."""
        if any(pod["spec"].get("hostname") == f"{job.name}-0" and "running" in pods.state_of(pod) for pod in found):
            return True
        remote = self.log_remote(job)
        return not remote or remote.exists(job.folder.status)

    def log_remote(self, job: Job) -> Remote | None:
        """The job's own first pod, so that no other need stay up for the weeks that it may run.

        Just after submitting, the pod that moved the files is still up, and sees a job start and end seconds before
        Kubernetes reports it.
        """
        if time.monotonic() < self._mover_watches_until:
            return self._mover.remote
        found = {pod["spec"].get("hostname"): pod for pod in self._namespace.find("pods", job.name, _FIRST_POD_AGE)}
        for index in range(job.spares + 1):
            if (pod := found.get(f"{job.name}-{index}")) and "running" in pods.state_of(pod):
                name = pod["metadata"]["name"]
                transport = PodTransport(self.api, manifests.CONTAINER, partial(str, name))
                return self._first_pods.setdefault(name, PodRemote(transport, self.cluster.python))
        return None

    def cancel(self, job: Job, gently: bool = False) -> None:
        self.api.delete("jobs", job.name)
        self.api.delete("jobs", job.name + manifests.WORKERS_SUFFIX)
        self.api.delete("services", job.name)
        self.api.delete("secrets", job.name)
        for pod in self._namespace.find("pods", job.name):
            options = {"gracePeriodSeconds": 0} if pods.is_abandoned(pod) else {}
            self.api.delete("pods", pod["metadata"]["name"], **options)

    def access_checks(self) -> Iterator[Check]:
        def rights() -> str:
            needed = (
                (group, kind, verb) for (group, kind), verbs in RIGHTS.items() for verb in verbs if verb != "watch"
            )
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

    def checks(self) -> Iterator[Check]:
        def watching() -> str:
            if not all(self.api.may("watch", *kind) for kind, verbs in RIGHTS.items() if "watch" in verbs):
                cure = "apply deploy/kubernetes/role.yaml again"
                raise Caveat(f"this account may not watch jobs and pods, so they are listed every few seconds; {cure}")
            return "one watch serves all jobs"

        yield "watch", watching

    def close(self) -> None:
        for remote in list(self._first_pods.values()):
            remote.close()
        self._mover.close()
        self._namespace.close()

    def _make_room(self, job: Job, jobs: list[Object]) -> None:
        """The pod that moved the job's files may hold the very part of the quota that the job waits for."""
        if job.name not in self._made_room_for:
            self._mover_watches_until = 0
            for name in {each["metadata"].get("annotations", {}).get(manifests.MOVER_ANNOTATION) for each in jobs}:
                if name == self._mover.name:
                    self._mover.remote.close()
                if name:
                    remove_named(self._namespace, name)
            self._made_room_for.add(job.name)
