"""When a job's ranks must be warned, so that they can save before its time limit."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from typing import Sequence

from trainflow.agent.protocol.launch import Launch


def warning_time(launch: Launch, born: float) -> float:
    """On the monotonic clock, for a job that began at `born`. Infinite if it has no limit."""
    limit = launch.limits.time_limit
    ends = [born + limit] if limit else []
    left = _ask_time_left(launch.placement.time_left) if launch.placement.time_left else None
    if left is not None:
        # Slurm counts in whole minutes; a limit given in seconds is the stricter.
        ends = [time.monotonic() + left, *(ends if (limit or 0) % 60 else ())]
    end = min(ends, default=float("inf"))
    return end - min(launch.limits.grace, (end - born) / 2)


def _ask_time_left(argv: Sequence[str]) -> int | None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run([os.path.expandvars(word) for word in argv], capture_output=True, timeout=20).stdout
        if match := re.fullmatch(rb"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", answer.strip()):
            days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None
