"""Requests that describe this machine, and run a command on it."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Sequence

from trainflow.agent import devices, permissions
from trainflow.agent.protocol.replies import Completed, Machine
from trainflow.agent.protocol.requests import QUICK, request

_COMMAND_SECONDS = QUICK - 60


@request()
def describe() -> Machine:
    python = ".".join(map(str, sys.version_info[:3]))
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    return Machine(python, os.uname().nodename, os.getuid(), len(os.sched_getaffinity(0)), address)


@request()
def count_devices(kind: str) -> int | None:
    """None if this machine has no way to count them."""
    found = devices.available(kind, os.environ)
    return None if found is None else len(found)


@request()
def run(argv: Sequence[str], cwd: str | None = None) -> Completed:
    try:
        # In a session of its own, so that a dropped connection cannot end sbatch half way.
        done = subprocess.run(
            argv,
            cwd=cwd,
            timeout=_COMMAND_SECONDS,
            input=b"",
            capture_output=True,
            start_new_session=True,
            preexec_fn=permissions.restore_umask,
        )
    except FileNotFoundError as error:
        return Completed(127, "", f"{error.filename}: not found")
    except subprocess.TimeoutExpired:
        return Completed(124, "", f"{argv[0]} timed out after {_COMMAND_SECONDS} s")
    return Completed(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))
