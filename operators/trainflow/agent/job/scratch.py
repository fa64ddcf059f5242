"""Copies datasets to a node's own disk for the length of a job."""

from __future__ import annotations

import os
import shutil
import sys

from trainflow.agent import files
from trainflow.agent.protocol.launch import Launch, Scratch
from trainflow.agent.protocol.layout import AttemptFolder


def fill(scratch: Scratch) -> None:
    for target, source in scratch.copies.items():
        try:
            os.makedirs(scratch.folder, 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.isdir(source):
                for name, _ in files.walk(source):
                    os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
                    shutil.copyfile(os.path.join(source, name), os.path.join(target, name))
            else:
                shutil.copyfile(source, target)
        except OSError as error:
            raise files.AgentError(f"cannot copy to scratch: {files.explain(error)}") from None


def main(arguments: list[str]) -> None:
    """`scratch fill|clear ATTEMPT_FOLDER`, for the nodes of a Slurm job that run no agent."""
    action, folder = arguments
    scratch = Launch.from_json(files.read_json(AttemptFolder(folder).launch)).scratch
    assert scratch
    try:
        if action == "fill":
            fill(scratch)
        else:
            files.remove(scratch.folder)
    except files.AgentError as error:
        sys.exit(str(error))
