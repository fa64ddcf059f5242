"""Runs `setup` in a login shell, and adopts the state that it leaves: variables, directory, limits and umask."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import resource
import shlex
import sys
from typing import Any, Mapping, Sequence

from trainflow.agent import permissions

_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]

# A login profile may reset PATH and anything else, so what the job was given is put back after it.
_BEFORE = """\
for trainflow_name in ${!TRAINFLOW_SET_@}; do
  export "${trainflow_name#TRAINFLOW_SET_}=${!trainflow_name}"; unset "$trainflow_name"
done
IFS=: read -ra trainflow_folders <<< "$TRAINFLOW_PATH"; trainflow_lost=
for trainflow_name in "${trainflow_folders[@]}"; do
  [[ :$PATH: == *:"$trainflow_name":* ]] || trainflow_lost+=$trainflow_name:
done
PATH=$trainflow_lost$PATH; cd "$TRAINFLOW_START"; unset TRAINFLOW_PATH TRAINFLOW_START
# `conda init` defines this function in .bashrc, which most sites skip unless the shell is interactive.
if [[ $(type -t conda) != function ]]; then
  conda() { unset -f conda; eval "$(command conda shell.bash hook)"; conda "$@"; }
fi
set -eo pipefail
"""
_REPORT = """\
import json, os, resource, sys
limits = [[kind, resource.getrlimit(kind)] for kind in json.loads(sys.argv[2])]
with open(int(sys.argv[1]), "w") as out:
    print(json.dumps({"env": dict(os.environ), "cwd": os.getcwd(), "umask": os.umask(0), "limits": limits}), file=out)
"""


def inherited(defaults: Mapping[str, str]) -> dict[str, str]:
    env = {**defaults, **os.environ}
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # A pod's user often has no name and no home, which makes PyTorch fail.
        env.setdefault("USER", "trainflow")
        if not os.access(env.get("HOME", "/"), os.W_OK):
            env["HOME"] = "/tmp"
    return env


def setup_command(
    steps: Sequence[str], base: dict[str, str], wanted: dict[str, str], cwd: str, report: int
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `steps`, then describe the shell on the descriptor `report`."""
    finish = shlex.join([sys.executable, "-I", "-S", "-c", _REPORT, str(report), json.dumps(_LIMITS)])
    # `set -e` alone lets `a && b` fail unnoticed, so each step's status is checked too.
    checked = "".join(
        f'{step}\ntrainflow_status=$?; [[ $trainflow_status == 0 ]] || exit "$trainflow_status"\n' for step in steps
    )
    env = {**base, **wanted, **{f"TRAINFLOW_SET_{name}": value for name, value in wanted.items()}}
    env.update(TRAINFLOW_PATH=env.get("PATH", ""), TRAINFLOW_START=cwd)
    return ["bash", "-l", "-c", f"{_BEFORE}{checked}set +x\n{finish}", "setup"], env


def adopt(report: dict[str, Any]) -> None:
    os.umask(report["umask"])
    permissions.guard_umask()
    for kind, limit in report["limits"]:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, tuple(limit))


def raise_process_limit() -> None:
    for limit in (resource.RLIM_INFINITY, resource.getrlimit(resource.RLIMIT_NPROC)[1]):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
            return
