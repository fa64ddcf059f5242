#!/usr/bin/python3
"""Installed as `srun` and `enroot`, it stands in for Pyxis 0.24 and enroot 4, with Apptainer for the container.

The image X.sqsh, or REGISTRY#X:TAG, is the beds' sandbox X. It does what their source does to a program's variables.
"""

import os
import re
import sys

TOOLS = "@TOOLS@"


def contained(image, mounts, workdir):
    name = re.fullmatch(r"/.*/(\w+)\.sqsh|[\w.]+#(\w+):\w+", image)
    if not name or not all(re.fullmatch(r"[^\s:]+:[^\s:]+(:\S+)?", mount) for mount in mounts):
        sys.exit(f"pyxis: failed to import docker image: {image}")
    options = ["--no-eval", "--no-home", "--no-mount=cwd", f"--pwd={workdir}", *(f"--bind={each}" for each in mounts)]
    return [f"{TOOLS}/services/bin/apptainer", "--quiet", "exec", *options, f"{TOOLS}/rootfs/{name[1] or name[2]}"]


def srun(words):
    if words == ["--help"]:
        sys.exit(print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
    count = next(index for index, word in enumerate(words) if not word.startswith("-"))
    own = dict(word.removeprefix("--container-").split("=", 1) for word in words[:count] if "--container-" in word)
    inside = contained(own["image"], own["mounts"].split(","), own["workdir"]) if own else []
    as_for_pytorch = ["sh", "-c", 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"', "sh"] if own else []
    usual = [word for word in words[:count] if "--container-" not in word]
    return ["/usr/bin/srun", *usual, *inside, *as_for_pytorch, *words[count:]]


def enroot(words):
    if words.pop(0) == "version":
        sys.exit(print("4.0.0"))
    mounts, variables = [], ["PATH=/usr/bin:/bin"]
    while (word := words.pop(0)).startswith("-"):
        option, _, value = word.partition("=")
        value = value or words.pop(0)
        if option == "--mount":
            mounts.append(value)
        else:
            variables.append(f"{value}={os.environ[value].splitlines()[0]}")
    return [*contained(word, mounts, "/"), "env", "-i", *variables, *words]


argv = {"srun": srun, "enroot": enroot}[os.path.basename(sys.argv[0])](sys.argv[1:])
os.execve(argv[0], argv, {**os.environ, "PATH": f"{os.environ['PATH']}:{TOOLS}/services/bin"})
