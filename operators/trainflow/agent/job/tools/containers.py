"""Starts one process in a container, under Apptainer or enroot. Under Pyxis the agent is inside already."""

from __future__ import annotations

import os
import re
from typing import Collection, Sequence

from trainflow.agent.protocol.environments import Container

SET_BY_CONTAINER = ("PATH", "LD_", "APPTAINER", "SINGULARITY", "HOME", "PS1", "PROMPT_COMMAND")
PACKED = "TRAINFLOW_VARIABLES"
_NOT_FOR_ENROOT = re.compile(rf"({'|'.join(SET_BY_CONTAINER)}|ENROOT_|BASH|SHELL|(OLD)?PWD$|_$|.*\W)")
_INSIDE_ENROOT = """\
for trainflow_pair in $TRAINFLOW_VARIABLES; do
  printf -v trainflow_pair %b "$trainflow_pair"; trainflow_name=${trainflow_pair%%=*}
  if [[ $trainflow_name == +* || -z ${!trainflow_name+set} ]]; then export "${trainflow_pair#+}"; fi
done
unset TRAINFLOW_VARIABLES; cd "$0" && exec "$@\""""


def entering(
    container: Container, argv: Sequence[str], env: dict[str, str], cwd: str, forced: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `argv` inside. The image's variables win over all but those `forced`."""
    if not container.is_enroot:
        own = {f"APPTAINERENV_{name}": env[name] for name in forced if name in env}
        return [*container.argv, "--pwd", cwd, container.image, *argv], {**env, **own}
    # enroot passes on no variable unasked, and those that it does lose their quotes and line ends.
    passed = [name for name in env if name in forced or not _NOT_FOR_ENROOT.match(name)]
    wins = {name for name in passed if name in forced or env[name] != os.environ.get(name)}
    packed = " ".join(_escaped(f"{'+' * (name in wins)}{name}={env[name]}") for name in passed)
    inside = ["bash", "-c", _INSIDE_ENROOT, cwd, *argv]
    return [*container.argv, "--env", PACKED, container.image, *inside], {**env, PACKED: packed}


def _escaped(text: str) -> str:
    """As one plain word, which printf's %b reads."""
    return re.sub(rb"[^\w/=+:.,-]", lambda byte: b"\\x%02x" % ord(byte[0]), os.fsencode(text)).decode()
