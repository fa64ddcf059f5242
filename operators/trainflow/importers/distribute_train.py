"""A DistributeTrain resource: the `nodes` launcher, set up to give what Dubhe's operator gave."""

import re
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

from trainflow.importers.draft import SECRET_NAME, Draft, identifier
from trainflow.importers.manifest import Fields
from trainflow.spec.keys.units import format_size
from trainflow.spec.templates.jinja import is_template

_POD_KEYS = {
    "nodeSelector": "node_selector",
    "tolerations": "tolerations",
    "volumes": "volumes",
    "volumeMounts": "volume_mounts",
    "imagePullPolicy": "image_pull_policy",
}
_SCALES = {
    "": Decimal(1),
    "m": Decimal("0.001"),
    **{unit: Decimal(1000) ** power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTP", 1)},
}
_QUANTITY = re.compile(rf"\+?((?:[0-9]{{1,20}}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?)({'|'.join(_SCALES)})")
_DEVICE = re.compile(r".+/(.*(gpu|npu|dcu|mlu|ascend|mig-).*)", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\$|\$\((\w+)\)")
_SAVES_TO = re.compile(r"--[\w-]*(?:save|output|snapshot)[\w-]*[= ]+[\"']?(/[\w./-]*)")


def fits(document: Fields) -> bool:
    return document.table.get("kind") == "DistributeTrain"


def convert(document: Fields, draft: Draft) -> None:
    document.skip("apiVersion", "kind")
    spec = document.section("spec")
    draft.cluster_type = "kubernetes"
    _metadata(document.section("metadata"), draft)
    if (size := spec.count("size", minimum=1)) is None:
        spec.required("size")
    draft.set("resources.nodes", size, spec.line("size"))
    draft.set("image", spec.required("image"), spec.line("image"))
    for theirs, ours in _POD_KEYS.items():
        draft.set(f"kubernetes.{ours}", spec.value(theirs), spec.line(theirs))
    draft.set("launcher.type", "nodes")
    draft.set("launcher.hostfile_path", "/home/hostfile.json")
    draft.set("launcher.ssh", True)
    draft.set("launcher.stop_workers", True)
    _commands(spec, size != 1, draft)
    container = {
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "env": _environment(spec, draft),
        "resources": _resources(spec, size != 1, draft),
    }
    draft.set("kubernetes.pod_template", {"containers": [{key: value for key, value in container.items() if value}]})
    spec.note("image", "the image needs bash, Python 3.8 or later, and sshd")


def _metadata(metadata: Fields, draft: Draft) -> None:
    metadata.skip("name", "namespace")
    name = metadata.table.get("name")
    draft.set("description", (f"{name}, imported" if name else "Imported") + f" from {draft.source.name}")
    draft.set("kubernetes.labels", metadata.value("labels"), metadata.line("labels"))
    if namespace := metadata.table.get("namespace"):
        metadata.note("namespace", f"write 'namespace: {namespace}' in the cluster file")


def _commands(spec: Fields, has_workers: bool, draft: Draft) -> None:
    master, line = spec.required("masterCmd").strip(), spec.line("masterCmd")
    worker = (spec.required("slaveCmd") if has_workers else spec.text("slaveCmd") or master).strip()
    draft.set("command", master, line)
    if worker != master:
        draft.set("launcher.worker_command", worker, spec.line("slaveCmd"))
    draft.note(line, "commands now stop at the first step that fails, and a worker that fails ends the run")
    if not re.search(r"\bcd +[\"']?/", master):
        draft.note(line, "commands no longer start in the image's WORKDIR; if they rely on it, give it as 'workdir'")
    draft.note(line, _about_snapshots(master, draft))


def _about_snapshots(command: str, draft: Draft) -> str:
    cure = "save under {{ output_dir }} and add 'checkpoints: auto'"
    if not (found := _SAVES_TO.search(command)):
        return f"snapshots outside output_dir are not collected, and die with the pod unless on a volume; {cure}"
    mounts = draft.keys["kubernetes"].get("volume_mounts", []) if "kubernetes" in draft.keys else []
    paths = [str(mount.get("mountPath")) for mount in mounts if isinstance(mount, dict)]
    if any(PurePosixPath(found[1]).is_relative_to(path) for path in paths):
        return f"snapshots in {found[1]} stay on its volume, and are neither collected nor resumed from; {cure}"
    return f"{found[1]} is on no volume, so its snapshots die with the pod; {cure}"


def _environment(spec: Fields, draft: Draft) -> list[Any]:
    """Fills `env` and `secrets`. Returns the entries that only Kubernetes can make."""
    known: dict[str, str] = {"NODE_NUM": "{{ nodes }}"}
    left = []
    for entry in spec.sections("env"):
        name, line = entry.required("name"), entry.line()
        if name == "NODE_NUM":
            entry.skip("value", "valueFrom")
            draft.note(line, "NODE_NUM is left out: the launcher sets it to the number of nodes, as the operator did")
        elif source := entry.value("valueFrom"):
            left.append({"name": name, "valueFrom": source})
        elif re.fullmatch(SECRET_NAME, name, re.IGNORECASE | re.ASCII) and entry.table.get("value"):
            entry.skip("value")
            connection = identifier(name)
            draft.set(f"secrets.{name}", {"connection": connection}, line)
            draft.note(line, f"{name} is not copied; create the Airflow connection '{connection}' with it as password")
        elif not (name.isidentifier() and name.isascii()):
            left.append({"name": name, "value": entry.text("value") or ""})
        else:
            known[name] = _expanded(entry.text("value") or "", known, line, draft)
            draft.set(f"env.{name}", known[name], line)
    return left


def _expanded(value: str, known: dict[str, str], line: int, draft: Draft) -> str:
    """Kubernetes replaces $(NAME) by an earlier variable, and $$ by $."""

    def expand(match: re.Match[str]) -> str:
        if match[1] and match[1] not in known:
            draft.note(line, f"{match[0]} is not expanded in 'env'; export this variable in 'setup' instead")
        return known.get(match[1], match[0]) if match[1] else "$"

    return _REFERENCE.sub(expand, value) if _REFERENCE.search(value) else value


def _resources(spec: Fields, has_workers: bool, draft: Draft) -> dict[str, Any]:
    """Fills `resources` and `worker_resources`. Returns the container's amounts that they have no key for."""
    master, extra = _node(spec.section("masterResources"))
    worker, worker_extra = _node(spec.section("slaveResources"))
    for key, value in master.items():
        draft.set(f"resources.{key}", value, spec.line("masterResources"))
    limits = worker_extra | extra
    line = spec.line("slaveResources")
    if has_workers or worker:
        if "accelerators" in master:
            worker.setdefault("accelerators", f"{master['accelerators'].partition(':')[0]}:0")
        differing = {key: worker[key] for key in worker if worker[key] != master.get(key)}
        draft.set("launcher.worker_resources", differing, line)
        for key in sorted(master.keys() - worker.keys()):
            draft.note(line, f"workers had no {key} of their own, and now get the master's")
        if extra != worker_extra:
            draft.note(line, f"all pods now get the same {', '.join(limits)}: the master's, if it had any")
    return {"limits": limits} if limits else {}


def _node(resources: Fields) -> tuple[dict[str, Any], dict[str, str]]:
    requests, limits = resources.section("requests"), resources.section("limits")
    keys: dict[str, Any] = {}
    extra = {}
    for name in {**requests.table, **limits.table}:
        requested, limit = _amount(requests, name), _amount(limits, name)
        if (amount := requested if limit is None else limit) is None:
            continue
        if requested not in (None, amount):
            requests.note(name, f"the request for {name} is raised to its limit: trainflow keeps them equal")
        exact = isinstance(amount, Decimal)
        if name == "cpu":
            keys["cpus_per_process"] = _number(amount) or None
        elif name == "memory":
            keys["memory"] = format_size(int(amount)) if exact else amount
        elif _DEVICE.fullmatch(name) and "accelerators" not in keys:
            keys["accelerators"] = f"{'gpu' if name == 'nvidia.com/gpu' else name}:{_number(amount)}"
        else:
            extra[name] = (requests if limit is None else limits).required(name)
    return {key: value for key, value in keys.items() if value is not None}, extra


def _amount(fields: Fields, name: str) -> Decimal | str | None:
    """The quantity as Kubernetes reads it, where 16G is less than 16Gi. A template is returned as it is."""
    if (text := fields.text(name)) is None or is_template(text):
        return text
    if not (match := _QUANTITY.fullmatch(text.strip())):
        raise fields.error(name, f"Kubernetes does not accept '{text}'; write it like 2, 500m or 16Gi")
    return Decimal(match[1]) * _SCALES[match[2]]


def _number(amount: Decimal | str) -> float | str:
    if isinstance(amount, str):
        return amount
    return int(amount) if amount == int(amount) else float(amount)
