"""Writes the batch script. The only place where an #SBATCH line is quoted."""

import math
import re
import shlex

from trainflow.backends.attempt import Attempt
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.resources import Accelerators, NodeResources

SCHEDULER_LOG = "slurm.out"
_PREAMBLE = """
set -euo pipefail
TRAINFLOW_HOSTS=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export TRAINFLOW_HOSTS"""


def batch_script(attempt: Attempt) -> str:
    model, folder = attempt.config.model, attempt.folder
    requests = _requests(model)
    options = requests | model.slurm
    if "gres" in requests and isinstance(model.slurm.get("gres"), str):
        options["gres"] = f"{requests['gres']},{model.slurm['gres']}"
    options |= {
        "job-name": attempt.name,
        "chdir": folder.path,
        "output": SCHEDULER_LOG,
        "open-mode": "append",
        "no-requeue": True,
    }
    agent = shlex.join(folder.agent_command(attempt.config.cluster.python))
    here = shlex.quote(folder.path)
    srun = 'srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1'
    srun += " \\\n  --export=ALL --cpu-bind=none --mpi=none --kill-on-bad-exit=0 --wait=0"
    if not model.launcher.is_batch_script:
        body = [
            "# One agent per node, with all of the node's share. It starts the ranks.",
            "unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK",
            f"{srun} \\\n  {agent} node {here}",
        ]
    elif attempt.scratch:
        body = [
            f'scratch() {{\n  {srun} \\\n  {agent} scratch "$1" {here}\n}}',
            "trap 'scratch clear' EXIT",
            "scratch fill",
            f"{agent} node {here}",
        ]
    else:
        body = [f"exec {agent} node {here}"]
    directives = [_directive(name, value) for name, value in options.items() if value is not False]
    return "\n".join(["#!/bin/bash", *directives, _PREAMBLE, *body, ""])


def _requests(model: Model) -> dict[str, str | bool]:
    """A script's own counts are left to Slurm's defaults unless the model gives them."""
    resources, explicit = model.resources, not model.launcher.is_batch_script
    kinds: list[NodeResources] = [resources, *filter(None, [model.launcher.needs.worker_resources])]
    devices = max(filter(None, (kind.devices for kind in kinds)), key=lambda found: found.number, default=None)
    memory = max(kind.memory or 0 for kind in kinds)
    wanted = {
        "nodes": model.nodes if explicit else resources.nodes,
        "ntasks-per-node": model.processes_per_node if explicit else resources.processes_per_node,
        "cpus-per-task": math.ceil(max(kind.cpus_per_process or 0 for kind in kinds)),
        "gres": devices and _gres(devices),
        "mem": memory and f"{math.ceil(memory / 2**20)}M",
        "time": resources.time_limit and _clock(math.ceil(resources.time_limit / 60)),
    }
    return {name: str(value) for name, value in wanted.items() if value}


def _gres(devices: Accelerators) -> str:
    return ":".join(filter(None, (devices.kind.rpartition("/")[2], devices.model, str(devices.number))))


def _clock(minutes: int) -> str:
    days, minutes = divmod(minutes, 24 * 60)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock


def _directive(name: str, value: str | bool) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
