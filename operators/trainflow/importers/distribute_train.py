"""A DistributeTrain resource: the `nodes` launcher, set up to give what Dubhe's operator gave."""

import re
from pathlib import PurePosixPath

from trainflow.importers.draft import Draft
from trainflow.importers.kubernetes.amounts import set_resources
from trainflow.importers.kubernetes.pods import describe
from trainflow.importers.kubernetes.variables import read_variables
from trainflow.importers.manifest import Fields

_POD_KEYS = {
    "nodeSelector": "node_selector",
    "tolerations": "tolerations",
    "volumes": "volumes",
    "volumeMounts": "volume_mounts",
    "imagePullPolicy": "image_pull_policy",
}
_SAVES_TO = re.compile(r"--[\w-]*(?:save|output|snapshot)[\w-]*[= ]+[\"']?(/[\w./-]*)")


def fits(document: Fields) -> bool:
    return document.table.get("kind") == "DistributeTrain"


def convert(document: Fields, draft: Draft) -> None:
    document.skip("apiVersion", "kind")
    spec = document.section("spec")
    draft.cluster_type = "kubernetes"
    describe(document.section("metadata"), draft)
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
    workers = spec.section("slaveResources")
    container = {
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "env": read_variables(spec.sections("env"), {"NODE_NUM": "{{ nodes }}"}, draft),
        "resources": set_resources(
            spec.section("masterResources"), draft, workers if size != 1 or workers.table else None
        ),
    }
    draft.set("kubernetes.pod_template", {"containers": [{key: value for key, value in container.items() if value}]})
    spec.note("image", "the image needs bash, Python 3.8 or later, and sshd")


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
