"""Checks that involve several keys of a model, or a model and its cluster."""

import re
from collections.abc import Iterator, Mapping

from trainflow.errors import suggest
from trainflow.spec.hiding import has_password
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.results import Metric
from trainflow.spec.loading.nesting import nested_launchers
from trainflow.spec.loading.sweeps import sweep_problems
from trainflow.spec.loading.validation import Problem, at

_SLURM_EQUIVALENTS = {
    "nodes": "nodes",
    "ntasks-per-node": "processes_per_node",
    "cpus-per-task": "cpus_per_process",
    "mem": "memory",
    "time": "time_limit",
}


def conflicts(model: Model) -> Iterator[Problem]:
    yield from _outputs(model)
    yield from _passwords(model)
    yield from model.launcher.problems(model)
    yield from nested_launchers(model)
    yield from _passed_through(model)
    yield from _spares(model)
    required = [name for name, param in model.params.items() if param.required]
    if model.schedule and (model.schedule.cron or model.schedule.assets) and required:
        cure = "give it a default, or drop the schedule"
        yield at(("schedule",), f"nobody is there to give param '{required[0]}'; {cure}")
    for name in model.secrets.keys() & model.env.keys():
        yield at(("env", name), "this is also in 'secrets'; keep one")
    variables = [name.upper() for name in model.data]
    for name in model.data:
        if variables.count(name.upper()) > 1:
            yield at(("data", name), f"two datasets would both be TRAINFLOW_DATA_{name.upper()}; rename one")


def _passwords(model: Model) -> Iterator[Problem]:
    for name, dataset in model.data.items():
        if has_password(dataset.source or ""):
            yield at(("data", name), "the address holds a password; put the login in a 'connection'")
    if model.store and has_password(model.store.url):
        yield at(("store",), "the address holds a password; put the login in a 'connection'")
    if model.code and has_password(model.code.git or ""):
        yield at(("code", "git"), "the address holds a password; use SSH or a credential helper for git")


def _spares(model: Model) -> Iterator[Problem]:
    """A spare must be able to take any node's place."""
    where = ("recovery", "spares")
    if model.recovery.spares and model.launcher.needs.worker_resources:
        yield at(where, "with launcher.worker_resources the nodes differ, so none can replace another; remove one")
    if model.recovery.spares and (
        found := re.search(r"TRAINFLOW_NODE_RANK|SLURM_(NODE|PROC)ID", " ".join(model.setup))
    ):
        cure = "move that line to 'command', or set spares to 0"
        yield at(where, f"'setup' uses {found[0]}, but runs once, and a node's number may change later; {cure}")


def judging(model: Model, evaluated: Mapping[str, Metric] | None, run_id: str) -> Iterator[Problem]:
    """What keeps a model's runs from being evaluated or compared. `evaluated` are its evaluation's metrics."""
    metrics = {**model.metrics, **(evaluated or {})}
    if evaluated is not None and not model.checkpoints:
        yield at(("evaluate",), "there is nothing to evaluate; add 'checkpoints: auto'")
    if model.promote:
        name = model.promote.metric
        if name not in metrics:
            yield at(("promote", "metric"), f"'{name}' is not in 'metrics'; {suggest(name, metrics)}")
        elif not metrics[name].goal:
            where = ("evaluate", "metrics", name) if name in (evaluated or ()) else ("metrics", name)
            yield at(where, "say which way is better with 'goal: min' or 'goal: max'")
        if not model.checkpoints:
            yield at(("promote",), "there is nothing to promote; add 'checkpoints: auto'")
    yield from sweep_problems(model, metrics, run_id)


def _outputs(model: Model) -> Iterator[Problem]:
    for index, pattern in enumerate(model.outputs):
        if pattern.startswith("/") or ".." in pattern.split("/"):
            yield at(("outputs", index), "give a pattern inside output_dir, such as 'eval/*.json'")


def misfits(model: Model, cluster: Cluster) -> Iterator[Problem]:
    """What keeps a model from running on this cluster in particular."""
    yield from model.launcher.misfits(cluster)
    nodes = ("resources", "nodes")
    if cluster.type == "local" and model.nodes > 1:
        yield at(nodes, f"this machine is one node, not {model.nodes}; choose a cluster, or pass -p nodes=1")
    if cluster.type == "ssh" and model.nodes > len(cluster.hosts):
        yield at(nodes, f"cluster '{model.cluster}' has {len(cluster.hosts)} host(s), not {model.nodes}; ask for fewer")
    elif cluster.type == "ssh" and model.nodes + model.recovery.spares > len(cluster.hosts):
        left = len(cluster.hosts) - model.nodes
        yield at(("recovery", "spares"), f"cluster '{model.cluster}' has {left} host(s) left for spares; ask for fewer")
    if cluster.type == "slurm" and model.recovery.spares and model.launcher.is_batch_script:
        cure = "set spares to 0, or use another launcher"
        yield at(("recovery", "spares"), f"a script's own srun would train on the spares too; {cure}")
    if cluster.container and model.image and not model.launcher.is_batch_script:
        yield from _container_misfits(model, cluster, cluster.container.kind, model.image)
    if cluster.type == "kubernetes" and not (model.image or cluster.image):
        yield at(("image",), f"name an image here or in cluster '{model.cluster}'")


def _container_misfits(model: Model, cluster: Cluster, kind: str, image: str) -> Iterator[Problem]:
    if kind == "apptainer":
        return
    if image.endswith(".sif") or (image.endswith((".sqsh", ".squashfs")) and not image.startswith("/")):
        yield at(("image",), f"{kind} needs the absolute path of a squashfs file, which 'enroot import' makes")
    elif kind == "enroot" and not image.startswith("/") and re.search("[/:#]", image):
        yield at(("image",), "enroot fetches no image by itself; run 'enroot import', and give the path of its file")
    in_place = [dataset.source or "" for dataset in model.data.values() if dataset.in_place]
    for path in (cluster.root, cluster.scratch or "", *in_place):
        if re.search(r"[\s,:]", path):
            yield at(("image",), f"{kind} cannot mount '{path}'; use a path with no space, comma or colon")
    if kind == "pyxis" and model.launcher.calls_srun:
        yield at(("launcher",), "there is no srun inside the image; write 'launcher: mpi', which uses its mpirun")


def _passed_through(model: Model) -> Iterator[Problem]:
    volumes = [volume.get("name") for volume in model.kubernetes.volumes]
    for index, mount in enumerate(model.kubernetes.volume_mounts):
        if mount.get("name") not in volumes:
            yield at(("kubernetes", "volume_mounts", index), f"no volume is named '{mount.get('name')}'; add it")
    for option, key in _SLURM_EQUIVALENTS.items():
        if option in model.slurm and getattr(model.resources, key):
            yield at(("slurm", option), f"this is also set by resources.{key}; keep one")
    for option in model.slurm.keys() & {"nodes", "ntasks", "ntasks-per-node"}:
        if not model.launcher.is_batch_script:
            yield at(("slurm", option), "the launcher must know the ranks; use resources.nodes and processes_per_node")
