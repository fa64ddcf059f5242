"""Builds launch.json: all that the agent needs to know, as data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainflow.agent.layout import FORMAT
from trainflow.artifacts.checkpoints import search_folder
from trainflow.launchers.attempt import Attempt
from trainflow.launchers.processes import LAUNCHERS
from trainflow.spec.config import Config

_DEVICE_FLAGS = {
    "gpu": ["--nv"],
    "nvidia.com/gpu": ["--nv"],
    "dcu": ["--rocm"],
    "amd.com/gpu": ["--rocm"],
    "npu": ["--bind", "/usr/local/Ascend/driver"],
}


@dataclass(frozen=True)
class Placement:
    """What a back end adds to a launch: how each agent learns who and where it is."""

    hosts: Sequence[str] = ()
    """Empty where the scheduler chooses them, and the job passes them in TRAINFLOW_HOSTS."""
    leader: Sequence[str] = ()
    """Addresses to try for the first node, if its name may not do."""
    index_variable: str = ""
    identity_variable: str = ""
    """Tells this job from a duplicate of the same name."""
    secrets: str | None = None
    shared: bool = True
    first_node_only: bool = False
    exclusive: bool = False
    """No scheduler hands out the hosts, so the agents must claim them."""
    resolve_hosts: bool = False
    ssh: bool = False
    time_left: Sequence[str] = ()
    signal_steps: Sequence[str] = ()
    path: str | None = None
    defaults: dict[str, str] = field(default_factory=dict)


def build_launch(attempt: Attempt, placement: Placement) -> dict[str, Any]:
    config, model = attempt.config, attempt.config.model
    launcher, resources = model.launcher, model.resources
    commands = {"command": model.command, "worker_command": launcher.worker_command}
    copies = [
        [staged.path, attempt.data_paths[name]]
        for name, staged in attempt.data.items()
        if staged.path != attempt.data_paths[name]
    ]
    table = config.rank_table and config.rank_table.model_dump(mode="json")
    return {
        "format": FORMAT,
        "job": attempt.name,
        "launcher": launcher.type,
        "agents": 1 if placement.first_node_only else model.nodes,
        "placement": vars(placement),
        "limits": {**dict(model.recovery), "time_limit": resources.time_limit},
        "code": attempt.code,
        "workdir": attempt.workdir,
        "outputs": sorted(
            {attempt.run.output, *([search_folder(attempt.run, model.checkpoints)] if model.checkpoints else [])}
        ),
        "scratch": {"folder": attempt.scratch, "copies": copies},
        "env": attempt.environment(),
        "setup": attempt.setup(),
        "commands": {name: attempt.command(command) for name, command in commands.items() if command},
        "container": _container(attempt) if uses_container(config) else None,
        "hostfile": {"style": "json" if launcher.type == "nodes" else "slots", "path": launcher.hostfile_path},
        "slots": model.processes_per_node,
        "cores_per_rank": int(resources.cpus_per_process or 0) if resources.bind_cpus else 0,
        "shims": launcher.type in ("torchrun", "msrun", "mpi")
        or (launcher.type == "script" and not placement.first_node_only),
        "ascend": {"table": table, "hccn_conf": launcher.hccn_conf or "/etc/hccn.conf"}
        if launcher.type == "ascend"
        else None,
        "stop_workers": launcher.stop_workers,
        "processes": [vars(process) for process in LAUNCHERS[launcher.type](attempt)],
    }


def uses_container(config: Config) -> bool:
    return bool(config.cluster.container and config.model.image and config.model.launcher.type != "script")


def _container(attempt: Attempt) -> dict[str, Any]:
    container, model = attempt.config.cluster.container, attempt.config.model
    assert container and model.image
    in_place = (staged.path for staged in attempt.data.values() if staged.path and not staged.tree)
    binds = [attempt.config.cluster.root, *in_place, *filter(None, [attempt.config.cluster.scratch]), *container.binds]
    devices = _DEVICE_FLAGS.get(model.resources.devices.kind, []) if model.resources.devices else []
    is_address = (
        not model.image.startswith(("/", ".")) and "://" not in model.image and not model.image.endswith(".sif")
    )
    return {
        # Without --no-eval, Apptainer runs arguments and variables through a shell.
        "argv": [
            container.runtime,
            "exec",
            "--no-eval",
            *devices,
            *(f"--bind={bind}" for bind in binds),
            *container.args,
        ],
        "image": f"docker://{model.image}" if is_address else model.image,
    }


def unused_settings(config: Config) -> Iterator[str]:
    """What the model says that has no effect on this cluster."""
    model, cluster = config.model, config.cluster
    if model.image and cluster.type != "kubernetes" and not uses_container(config):
        why = (
            "the script launcher runs outside it"
            if cluster.container
            else f"cluster '{model.cluster}' has no 'container'"
        )
        yield f"image {model.image} is not used: {why}"
    if not cluster.scratch and any(dataset.scratch for dataset in model.data.values()):
        yield f"data is read from the cluster's root: cluster '{model.cluster}' names no 'scratch'"
    devices = model.resources.devices
    if cluster.type == "kubernetes" and devices and devices.model:
        yield f"Kubernetes cannot ask for '{devices.model}' by name: select such nodes with kubernetes.node_selector"
    if cluster.type == "slurm" and model.launcher.worker_resources:
        yield "Slurm gives all nodes the same resources: the larger of resources and worker_resources"
