"""`trainflow plan`: as JSON, or as text for people."""

import shlex
from typing import Any

from trainflow.backends.attempt import BASH
from trainflow.cli.terminal import complain, print_json
from trainflow.runs.attempts.plan import Plan, plan, rehearsal, unused_settings
from trainflow.spec.config import TRAIN, Config

_PROCESSES_SHOWN = 16


def print_plans(config: Config, as_json: bool) -> None:
    plans = {each.model.cluster: _plans_on(each) for each in config.on_each}
    if as_json:
        others = {cluster: _as_json(by_task) for cluster, by_task in plans.items()}
        print_json(others.pop(config.model.cluster) | ({"clusters": others} if others else {}))
        return
    for index, each in enumerate(config.on_each):
        opening = "\n\n# Or else " if index else f"# {config.name} "
        print(f"{opening}on {each.model.cluster} ({each.cluster.type}). SHA256 stands for a hash.")
        for task, planned in plans[each.model.cluster].items():
            if each.stages:
                print(f"\n######## {task}")
            _print_plan(planned)


def _plans_on(config: Config) -> dict[str, Plan]:
    plans = {task: plan(rehearsal(job)) for task, job in config.jobs.items()}
    for note in dict.fromkeys(note for job in config.jobs.values() for note in unused_settings(job)):
        complain(f"note: {note}")
    return plans


def _as_json(plans: dict[str, Plan]) -> dict[str, Any]:
    parts = {task: {"files": planned.files, "processes": planned.processes} for task, planned in plans.items()}
    return parts.pop(TRAIN) | ({"stages": parts} if parts else {})


def _print_plan(plan: Plan) -> None:
    launch = plan.launch
    for name, text in plan.scheduler_files.items():
        if text:
            print(f"\n# {name}\n{text.rstrip()}")
    print("\n# Environment of every process")
    print(*(f"{name}={shlex.quote(value)}" for name, value in launch.env.items()), sep="\n")
    if recipe := launch.environment:
        print(f"\n# A virtual environment from {recipe.file}, built {'in' if recipe.in_job else 'before'} the job")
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
        script, extra = (argv[4], argv[6:]) if argv[:4] == BASH and argv[4:] else (full.get("script"), argv[1:])
        command = script.rstrip() + f'\n# "$@" is {shlex.join(extra)}' * bool(extra) if script else shlex.join(argv)
        if command != shown:
            print("    " + command.rstrip().replace("\n", "\n    "))
        shown = command
    if (more := len(plan.launch.processes) - _PROCESSES_SHOWN) > 0:
        print(f"... and {more:,} more; --json lists them all")
