"""Decides which of several failed processes is the cause, and what kind of failure it was."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import Any

# What the survivors print when another rank has died.
_ECHO = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|ncclRemoteError|remote process exited|Read error \[",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|MemoryError|ResourceExhaustedError|std::bad_alloc", re.IGNORECASE
)


def is_echo(failure: dict[str, Any]) -> bool:
    """Whether this may only be the consequence of another process's failure."""
    return failure["rank"] is None or (
        _signal(failure["code"]) != signal.SIGKILL and bool(_ECHO.search(failure["tail"]))
    )


def judge(failures: list[dict[str, Any]]) -> dict[str, Any]:
    first = min(failures, key=lambda failure: (is_echo(failure), failure["rank"] is None, failure["at"]))
    code, number = first["code"], _signal(first["code"])
    if (number == signal.SIGKILL and first["oom_killed"]) or _OUT_OF_MEMORY.search(
        "\n".join(first["tail"].split("\n")[-5:])
    ):
        cause = "out_of_memory"
    elif number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        cause = "killed"
    elif code in (126, 127) or (first["rank"] is None and not first["ranks_started"]):
        cause = "cannot_start"
    else:
        cause = "program_error"
    how = f"was killed by {signal.Signals(number).name}" if number else f"exited with status {code}"
    return {
        "cause": cause,
        "message": f"{first['label']} on node {first['node']} ({first['host']}) {how}",
        "failed_rank": first["rank"],
        "failed_node": first["host"],
        "tail": first["tail"],
    }


def _signal(code: int) -> int | None:
    """The signal behind an exit status, whether it hit the process or the program under its shell."""
    number = -code if code < 0 else code - 128
    return number if 0 < number < 32 else None


def oom_kills() -> int:
    """How many processes the kernel has killed for memory in this process's control group."""
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for _, controllers, path in (line.rstrip("\n").split(":", 2) for line in groups):
            base, name = ("/memory", "oom_control") if controllers == "memory" else ("", "events")
            for folder in (path, "") if controllers in ("memory", "") else ():
                with contextlib.suppress(OSError), open(f"/sys/fs/cgroup{base}{folder}/memory.{name}") as counters:
                    return int(dict(line.split() for line in counters).get("oom_kill", 0))
    return 0
