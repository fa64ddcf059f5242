"""Writes the Kubernetes objects: an attempt's Indexed Job, Service and Secret, and the pod that moves files."""

import base64
import json
import posixpath
from collections.abc import Sequence
from typing import Any

from trainflow.agent.protocol.documents import Secrets
from trainflow.agent.protocol.launch import MACHINE_VARIABLE
from trainflow.agent.protocol.pods import EXIT_FILE, EXIT_FOLDER, EXIT_VOLUME, EXIT_VOLUME_BYTES
from trainflow.backends.attempt import Attempt
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.fields import without_nulls
from trainflow.spec.keys.resources import NodeResources
from trainflow.spec.keys.units import format_size
from trainflow.transport.kubernetes.api import Object

CONTAINER = "trainflow"
JOB_LABEL = "trainflow/job"
MOVER_ANNOTATION = "trainflow/files"
SECRETS_FILE = "/var/run/trainflow/secrets.json"
HOSTFILE = "hostfile.json"
WORKERS_SUFFIX = "-w"

_DEVICES = {"gpu": "nvidia.com/gpu", "npu": "huawei.com/Ascend910", "dcu": "hygon.com/dcu"}
_NON_ROOT_ID = 1000
_TRAIN = """\
import sys
sys.path.insert(0, sys.argv[1])
from trainflow.agent.job import pod
sys.exit(pod.main(sys.argv[2:]))
"""
# Ends once no session has been in its container for a while, so a worker that was killed leaves nothing behind.
_WHILE_IN_USE = f"""\
import os, signal, sys, time
def container(pid):
    try:
        return os.readlink("/proc/%s/ns/mnt" % pid)
    except OSError:
        return None
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
idle, own = 0, container("self")
while idle < int(sys.argv[1]):
    time.sleep(1)
    idle = 0 if sum(container(name) == own for name in os.listdir("/proc") if name.isdigit()) > 1 else idle + 1
with open("{EXIT_FILE}", "wb") as file:
    file.write(os.urandom({2 * EXIT_VOLUME_BYTES}))
"""
# For one that never starts, and so cannot end by itself.
_MOVER_LIFE_SECONDS = 7 * 24 * 3600


def groups(attempt: Attempt) -> list[tuple[str, int, NodeResources]]:
    """Each Job's name, size and resources. Workers need a second Job only when their resources differ."""
    model = attempt.config.model
    workers = model.launcher.needs.worker_resources
    if model.nodes == 1 or not workers:
        return [(attempt.name, model.nodes + model.recovery.spares, model.resources)]
    merged = model.resources.model_copy(update={key: value for key, value in workers if value is not None})
    return [(attempt.name, 1, model.resources), (attempt.name + WORKERS_SUFFIX, model.nodes - 1, merged)]


def pod_names(attempt: Attempt) -> list[str]:
    return [f"{name}-{index}.{attempt.name}" for name, size, _ in groups(attempt) for index in range(size)]


def training_objects(attempt: Attempt) -> list[Object]:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: attempt.name}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(attempt.name, attempt.name), "spec": spec}
    return [service, *(_training_job(attempt, first, *group) for first, group in enumerate(groups(attempt)))]


def _training_job(attempt: Attempt, first: int, name: str, size: int, resources: NodeResources) -> Object:
    cluster, model = attempt.config.cluster, attempt.config.model
    mounts = [{"name": "trainflow-secrets", "mountPath": posixpath.dirname(SECRETS_FILE), "readOnly": True}]
    volumes: list[Object] = [{"name": "trainflow-secrets", "secret": {"secretName": attempt.name}}]
    if not any(mount.get("mountPath") == "/dev/shm" for mount in cluster.kubernetes.volume_mounts):
        mounts.append({"name": "trainflow-shm", "mountPath": "/dev/shm"})
        volumes.append({"name": "trainflow-shm", "emptyDir": {"medium": "Memory"}})
    if path := model.launcher.needs.hostfile_path:  # Mounted, since its folder may not be writable by the pod.
        inside = posixpath.relpath(f"{attempt.folder.path}/{HOSTFILE}", cluster.root)
        mounts.append({"name": "trainflow-root", "mountPath": path, "subPath": inside})
    amounts = _amounts(resources, model.processes_per_node)
    command = [cluster.python, "-I", "-S", "-c", _TRAIN, attempt.folder.agent, attempt.folder.path, str(first)]
    pod = _pod(cluster, model.image or cluster.image, command, attempt.name)
    container = {"name": CONTAINER, "volumeMounts": mounts, "resources": {"requests": amounts, "limits": dict(amounts)}}
    container["env"] = [{"name": MACHINE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    own = {"subdomain": attempt.name, "terminationGracePeriodSeconds": model.recovery.grace + 10, "volumes": volumes}
    options = cluster.kubernetes
    pod = _overlay(pod, {"spec": {**own, "containers": [container]}})
    template = _without_nodes(_with_template(pod, options.pod_template), attempt.excluded)
    spares = model.recovery.spares
    job = {
        "completionMode": "Indexed",
        "completions": size,
        "parallelism": size,
        # No pod is ever replaced alone. The Job fails once it has lost more than its spares.
        **({"backoffLimitPerIndex": 0, "maxFailedIndexes": spares} if spares else {"backoffLimit": 0}),
        "suspend": options.suspend,
        "template": template,
    }
    return _job(cluster, name, attempt.name, job)


def _without_nodes(pod: Object, names: Sequence[str]) -> Object:
    """A node need only match one of the user's terms, so the names are added to each."""
    if not names:
        return pod
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(key, {}).get("nodeSelectorTerms") or [{}]
    apart = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in names]}
    for value in (None, {"nodeSelectorTerms": [_overlay(term, apart) for term in terms]}):
        pod = _overlay(pod, {"spec": {"affinity": {"nodeAffinity": {key: value}}}})
    return pod


def has_the_movers_user(cluster: Cluster, job: Object) -> bool:
    """Where the pod names no user, each image has its own."""
    spec = job["spec"]["template"]["spec"]
    container = spec["containers"][0]
    is_named = any("runAsUser" in part.get("securityContext", {}) for part in (spec, container))
    return is_named or container["image"] == mover(cluster, "", 0)["spec"]["template"]["spec"]["containers"][0]["image"]


def secret(name: str, values: Secrets) -> Object:
    data = {posixpath.basename(SECRETS_FILE): base64.b64encode(json.dumps(values).encode()).decode()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(name, name), "immutable": True, "data": data}


def mover(cluster: Cluster, name: str, idle_seconds: int, away_from: str | None = None) -> Object:
    """A small pod that sees what the training pods will see, as the same user. `away_from` names another one."""
    command = [cluster.python, "-c", _WHILE_IN_USE, str(idle_seconds)]
    pod = _with_template(_pod(cluster, cluster.image, command, name), cluster.kubernetes.pod_template)
    # Staging takes 1.4 KB for each file of a dataset, and 0.4 KB for each other file in the cache.
    amounts = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "3Gi"}}
    spec = pod["spec"]
    spec.update(containers=[{**spec["containers"][0], "resources": amounts}], terminationGracePeriodSeconds=1)
    unwanted = ["initContainers", "hostPID", "shareProcessNamespace", "resourceClaims", "schedulerName"]
    # It should not occupy an accelerator node, or make an autoscaler start one, unless the files are there.
    if not any("hostPath" in volume for volume in spec["volumes"]):
        unwanted += ["nodeSelector", "affinity"]
    pod["spec"] = {key: value for key, value in spec.items() if key not in unwanted}
    if away_from:
        term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {JOB_LABEL: away_from}}}
        apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
        pod = _overlay(pod, {"spec": {"affinity": {"podAntiAffinity": apart}}})
    ending = {"backoffLimit": 0, "ttlSecondsAfterFinished": 0, "activeDeadlineSeconds": _MOVER_LIFE_SECONDS}
    return _job(cluster, name, name, {**ending, "template": pod})


def _job(cluster: Cluster, name: str, job: str, spec: Object) -> Object:
    metadata = {"name": name, **_site_metadata(cluster, job)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _site_metadata(cluster: Cluster, job: str) -> Object:
    options = cluster.kubernetes
    return {"labels": {**options.labels, **_metadata(job, job)["labels"]}, "annotations": dict(options.annotations)}


def _metadata(name: str, job: str) -> Object:
    return {"name": name, "labels": {"app.kubernetes.io/managed-by": "trainflow", JOB_LABEL: job}}


def _pod(cluster: Cluster, image: str | None, command: list[str], job: str) -> Object:
    options = cluster.kubernetes
    assert cluster.storage
    container: Object = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": options.image_pull_policy,
        "command": [word.replace("$", "$$") for word in command],  # Kubernetes expands $(NAME).
        "volumeMounts": [
            {"name": "trainflow-root", "mountPath": cluster.root},
            {"name": EXIT_VOLUME, "mountPath": EXIT_FOLDER},
            *options.volume_mounts,
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "automountServiceAccountToken": bool(options.service_account),
        "serviceAccountName": options.service_account,
        "nodeSelector": options.node_selector or None,
        "tolerations": list(options.tolerations) or None,
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets] or None,
        "volumes": [
            {"name": "trainflow-root", **cluster.storage},
            {"name": EXIT_VOLUME, "emptyDir": {"sizeLimit": str(EXIT_VOLUME_BYTES)}},
            *options.volumes,
        ],
    }
    if _runs_as_non_root(cluster):
        spec["securityContext"] = {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _NON_ROOT_ID),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec["containers"] = [without_nulls(container)]
    return {"metadata": _site_metadata(cluster, job), "spec": without_nulls(spec)}


def _runs_as_non_root(cluster: Cluster) -> bool:
    """By default only where Kubernetes can give the volumes to that user, which it cannot for a host's folder."""
    options = cluster.kubernetes
    if options.run_as_non_root is not None:
        return options.run_as_non_root
    on_claim = "persistentVolumeClaim" in (cluster.storage or {})
    return on_claim and not any("hostPath" in volume for volume in options.volumes)


def _amounts(resources: NodeResources, processes: int) -> dict[str, str]:
    amounts = {}
    if resources.cpus_per_process:
        amounts["cpu"] = f"{resources.cpus_per_process * processes:g}"
    if resources.memory:
        amounts["memory"] = format_size(resources.memory).removesuffix("B")
    if devices := resources.devices:
        amounts[_DEVICES.get(devices.kind, devices.kind)] = str(devices.number)
    return amounts


def _with_template(pod: Object, template: Object) -> Object:
    """A template is a PodTemplateSpec, or just its `spec`."""
    merged: Object = _overlay(pod, template if template.keys() & {"metadata", "spec"} else {"spec": template})
    return merged


def _overlay(base: Any, over: Any, key: str = "") -> Any:
    """Mappings merge, null removes, and lists grow. A container with no name, or ours, merges into ours."""
    if isinstance(base, dict) and isinstance(over, dict):
        merged = {**base, **{name: _overlay(base.get(name), value, name) for name, value in over.items()}}
        return without_nulls(merged)
    if not (isinstance(base, list) and isinstance(over, list)) or key in ("command", "args", "drop"):
        return over
    items = list(base)
    for item in over:
        if key == "containers" and isinstance(item, dict) and item.get("name", CONTAINER) == CONTAINER:
            items[0] = _overlay(items[0], item)
        else:
            items.append(item)
    return items
