"""Pyxis adds options to srun that start a step in a container. The agents' own step is started that way."""

import re

from trainflow.backends.attempt import Attempt
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Container

ENDS_AT = """\
# The image has no squeue to ask.
TRAINFLOW_ENDS_AT=$(date +%s -d "$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)" \\
  2>/dev/null) || true
export TRAINFLOW_ENDS_AT"""
TIME_LEFT = ["bash", "-c", '(( end = TRAINFLOW_ENDS_AT )) && echo "0:$(( end - $(printf "%(%s)T" -1) ))"']
# For an image with PYTORCH_VERSION, Pyxis and enroot's hook set these as if each agent were a rank.
UNSET = [f"-u{name}" for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]


def container_of(config: Config) -> Container | None:
    return config.container if config.container and config.container.kind == "pyxis" else None


def srun_options(attempt: Attempt, container: Container) -> list[str]:
    cluster, image = attempt.config.cluster, attempt.config.model.image or ""
    # Before version 4, enroot takes a registry only with '#' after it.
    image = re.sub(r"^(docker://)?((?:[\w-]+(?:\.[\w-]+)+|localhost)(?::\d+)?|[\w-]+:\d+)/", r"\2#", image)
    return [
        f"--container-image={image}",
        f"--container-mounts={','.join(container.mounts(cluster.root, *attempt.in_place, cluster.scratch))}",
        f"--container-workdir={attempt.folder.path}",
        *container.args,
    ]
