"""Copies datasets to a node's own disk for the length of a job."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

from . import files
from .layout import AttemptFolder


def fill(launch: dict[str, Any]) -> None:
    for source, target in launch["scratch"]["copies"]:
        try:
            os.makedirs(launch["scratch"]["folder"], 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.isdir(source):
                for name, _ in files.walk(source):
                    os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
                    shutil.copyfile(os.path.join(source, name), os.path.join(target, name))
            else:
                shutil.copyfile(source, target)
        except OSError as error:
            raise files.AgentError(f"cannot copy to scratch: {files.explain(error)}") from None


def clear(launch: dict[str, Any]) -> None:
    if launch["scratch"]["copies"]:
        files.remove(launch["scratch"]["folder"])


def main(arguments: list[str]) -> None:
    """For nodes that run no agent: those of a Slurm job under the script launcher."""
    action, folder = arguments
    try:
        {"fill": fill, "clear": clear}[action](files.read_json(AttemptFolder(folder).launch))
    except files.AgentError as error:
        sys.exit(str(error))
