"""Slurm started one agent per node. A program that reads its variables must find what srun would have given it."""

from __future__ import annotations

import os
from typing import Mapping

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL", "SLURM_STEP_GPUS")


def for_rank(env: Mapping[str, str], node: int, nodes: int, slots: int) -> dict[str, str]:
    rank, local = int(env["RANK"]), int(env["LOCAL_RANK"])
    return {**_task(rank, local, nodes, slots), **_gpus(env, f"{node}.{local}")}


def for_node(node: int, nodes: int) -> dict[str, str]:
    """For a command that starts its own ranks. The job's name is Lightning's switch for "srun did not start them"."""
    return {**_task(node, 0, nodes, 1), "SLURM_JOB_NAME": "interactive"}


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
