"""Slurm started one agent per node. A program that reads its variables must find what srun would have given it."""

from __future__ import annotations

import os
import re
import subprocess
import time
from typing import Mapping, Sequence

from trainflow.agent.files import AgentError

_STEP_SECONDS = 60
_OF_A_STEP = re.compile(r"SRUN_|SLURM_(?!JOB_?ID$|CONF|CLUSTER_NAME|WORKING_CLUSTER|PMI|NETWORK)")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL", "SLURM_STEP_GPUS")


def for_rank(env: Mapping[str, str], node: int, nodes: int, slots: int) -> dict[str, str]:
    rank, local = int(env["RANK"]), int(env["LOCAL_RANK"])
    return {**_task(rank, local, nodes, slots), **_gpus(env, f"{env.get('SLURM_NODEID', node)}.{local}")}


def for_node(node: int, nodes: int) -> dict[str, str]:
    """For a command that starts its own ranks. The job's name is Lightning's switch for "srun did not start them"."""
    return {**_task(node, 0, nodes, 1), "SLURM_JOB_NAME": "interactive"}


def without_spares(node: int, hosts: Sequence[str]) -> dict[str, str]:
    """The allocation as it would be if it held only the nodes that train."""
    return {
        "SLURM_NODEID": str(node),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), str(len(hosts))),
        **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), ",".join(hosts)),
    }


def on_each_node(argv: Sequence[str], nodes: int) -> list[str]:
    """For a job whose other nodes run no agent."""
    sizes = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    options = ["--export=ALL", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0"]
    return ["env", "-u", "SLURM_NTASKS_PER_GPU", "srun", *sizes, *options, *argv]


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """Without what describes the agents' own step, which srun would take as requests."""
    return {name: value for name, value in env.items() if not _OF_A_STEP.match(name)}


def end_steps() -> None:
    """Kill what a script's own srun started. Those tasks outlive an srun that was killed."""
    job, deadline = os.environ["SLURM_JOB_ID"], time.monotonic() + _STEP_SECONDS
    while time.monotonic() < deadline:
        argv = ["squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i"]
        listed = subprocess.run(argv, capture_output=True, text=True, timeout=_STEP_SECONDS, check=True).stdout
        if not (steps := re.findall(rf"^{job}\.\d+$", listed, re.MULTILINE)):
            return
        subprocess.run(["scancel", "--signal=KILL", *steps], capture_output=True, timeout=_STEP_SECONDS)
        time.sleep(0.2)
    raise AgentError(f"the job's steps were still there {_STEP_SECONDS} s after they were killed")


def _task(rank: int, local: int, nodes: int, slots: int) -> dict[str, str]:
    spread = f"{slots}(x{nodes})" if nodes > 1 else str(slots)
    return {
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local),
        "SLURM_GTIDS": ",".join(str(rank - local + each) for each in range(slots)),
        "SLURM_NTASKS_PER_NODE": str(slots),
        "SLURM_DISTRIBUTION": "block",
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(slots * nodes)),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), spread),
    }


def _gpus(env: Mapping[str, str], task: str) -> dict[str, str]:
    """Narrow the node's GPUs to those that srun named for `task` when the batch script asked it.

    They are matched by position, since under cgroups a step numbers its devices from 0. A variable that the user
    has set is left alone.
    """
    named = dict(word.partition("=")[::2] for word in env.get("TRAINFLOW_TASK_GPUS", "").split())
    ours, its = env.get("SLURM_STEP_GPUS", "").split(","), named.get(task, "").split(",")
    if not any(its) or not set(its) <= set(ours):
        return {}
    lists = {name: env[name].split(",") for name in _VISIBLE if name in env and env[name] == os.environ.get(name)}
    return {name: ",".join(ids[ours.index(gpu)] for gpu in its) for name, ids in lists.items() if len(ids) == len(ours)}
