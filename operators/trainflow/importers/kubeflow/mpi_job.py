"""An MPIJob. Each Worker is a node. The Launcher gives the command, which runs on the first of them."""

import re
from functools import partial

from trainflow.importers.draft import Draft
from trainflow.importers.kubeflow import mpi
from trainflow.importers.kubeflow.jobs import open_job, read_roles, total
from trainflow.importers.kubernetes.amounts import set_resources
from trainflow.importers.kubernetes.pods import Pod
from trainflow.importers.kubernetes.variables import read_variables
from trainflow.importers.manifest import Fields


def fits(document: Fields) -> bool:
    return document.table.get("kind") == "MPIJob"


def convert(document: Fields, draft: Draft) -> None:
    spec = open_job(document, draft)
    container = spec.text("mainContainer") or ""
    roles = read_roles(spec, "mpiReplicaSpecs", ("Launcher", "Worker"), container, draft)
    if roles[0].name != "Launcher":
        raise spec.error("mpiReplicaSpecs", "the Launcher is required, since it has the command; add it")
    launcher, worker = roles[0].pod, roles[-1].pod
    nodes = total(*(role.replicas for role in roles[1:]), int(spec.flag("runLauncherAsWorker") or len(roles) == 1))
    slots = spec.count("slotsPerWorker", minimum=1) or 1
    draft.set("resources.nodes", nodes, spec.line("mpiReplicaSpecs"))
    draft.set("resources.processes_per_node", None if slots == 1 else slots, spec.line("slotsPerWorker"))
    worker.container.required("image")
    worker.carry_over({})
    worker.add_to_container(resources=set_resources(worker.resources, draft, ranks=slots))
    if launcher is not worker:
        _join(launcher, worker, draft)
    for key in ("sshAuthMountPath", "launcherCreationPolicy"):
        spec.drop(key, ": mpirun starts once all nodes are up, and needs no SSH")
    arguments = launcher.container.words("args")
    # The operator's images have an ENTRYPOINT that runs its arguments.
    words = launcher.words or (arguments if arguments[:1] in (["mpirun"], ["mpiexec"]) else [])
    mpi.set_command(words, partial(launcher.script, ()), spec.text("mpiImplementation"), launcher.line, draft)


def _join(launcher: Pod, worker: Pod, draft: Draft) -> None:
    """The command now runs in a Worker's pod."""
    for key in ("command", "args"):
        worker.container.drop(key, ": a worker needs no process of its own, such as sshd")
    theirs = {entry.table.get("name"): entry.table for entry in worker.container.sections("env")}
    for entry in launcher.container.sections("env"):
        name = entry.required("name")
        if name not in theirs and not re.match(r"NVIDIA_|\w+_VISIBLE_DEVICES", name):
            worker.add_to_container(env=read_variables([entry], {}, draft))
        elif theirs.get(name) != entry.table:
            entry.note("name", f"the Launcher's {name} is not carried over, since every rank would now get it")
        entry.skip("value", "valueFrom")
    draft.set("workdir", launcher.container.text("workingDir"), launcher.container.line("workingDir"))
    launcher.share_with(worker, "the command now runs in a Worker's pod", "command", "args", "env", "workingDir")
