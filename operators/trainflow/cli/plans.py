"""A plan as text for people."""

import shlex

from trainflow.backends.attempt import BASH
from trainflow.runs.attempts.plan import Plan

_PROCESSES_SHOWN = 16


def print_plan(plan: Plan) -> None:
    launch = plan.launch
    for name, text in plan.scheduler_files.items():
        if text:
            print(f"\n# {name}\n{text.rstrip()}")
    print("\n# Environment of every process")
    print(*(f"{name}={shlex.quote(value)}" for name, value in launch.env.items()), sep="\n")
    if launch.setup:
        print("\n# Setup, on each node", *launch.setup, sep="\n")
    if launch.container:
        print("\n# Each command runs under", shlex.join([*launch.container.argv, launch.container.image]), sep="\n")
    print(f"\n# Processes, in {launch.workdir}")
    _print_processes(plan)


def _print_processes(plan: Plan) -> None:
    """A command is shown under the first of the processes that share it."""
    shown = None
    for process in plan.launch.processes[:_PROCESSES_SHOWN]:
        full = plan.describe(process)
        details = [f"{name}={value}" for name, value in process.env.items()]
        details += [f"cpus {full['cpus'][0]}-{full['cpus'][-1]}"] if full["cpus"] else []
        tool = f" (by {process.started_by})" if process.started_by else ""
        print(f"node {process.node}, {process.name}{tool}:", *details)
        argv = full["argv"]
        command = full.get("script") or (argv[-1] if argv[:-1] == BASH else shlex.join(argv))
        if command != shown:
            print("    " + command.rstrip().replace("\n", "\n    "))
        shown = command
    if (more := len(plan.launch.processes) - _PROCESSES_SHOWN) > 0:
        print(f"... and {more:,} more; --json lists them all")
