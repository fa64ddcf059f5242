"""Builds an attempt's launch.json: the part that all launchers share, which the launcher then completes."""

import posixpath
import re
import shlex

from trainflow.agent.checkpoints.areas import search_folders
from trainflow.agent.protocol.launch import Launch, Limits, Placement
from trainflow.agent.protocol.recovery import Rule
from trainflow.artifacts.search import search_for
from trainflow.backends.attempt import Attempt, shares
from trainflow.runs.attempts import in_place
from trainflow.runs.attempts.containers import container_of
from trainflow.runs.attempts.environments import recipe_of
from trainflow.runs.tracking.variables import trackers


def build_launch(attempt: Attempt, placement: Placement) -> Launch:
    launch = _for_one_attempt(attempt, placement)
    return launch._replace(restart=in_place.restart(attempt, lambda other: _for_one_attempt(other, placement)))


def _for_one_attempt(attempt: Attempt, placement: Placement) -> Launch:
    config, model = attempt.config, attempt.config.model
    launcher, resources, metrics = model.launcher, model.resources, model.metrics.values()
    commands = {"command": model.command, "worker_command": launcher.needs.worker_command}
    recovery = {key: value for key, value in model.recovery if key in Limits._fields}
    launch = Launch(
        job=attempt.name,
        launcher=launcher.type,
        agents=1 if placement.first_node_only else model.nodes,
        slots=model.processes_per_node,
        cores_per_rank=int(resources.cpus_per_process or 0) if resources.bind_cpus else 0,
        placement=placement,
        limits=Limits(resources.time_limit, cache_timeout=config.cluster.cache_seconds, **recovery),
        code=attempt.code,
        workdir=attempt.workdir,
        outputs=sorted({attempt.run.output, *search_folders(attempt.run, search_for(model, [attempt.code]))}),
        hostfile=launcher.needs.hostfile_path,
        env=attempt.environment(),
        setup=attempt.setup(),
        commands={name: attempt.command(command) for name, command in commands.items() if command},
        scratch=attempt.scratch,
        trees=_trees(attempt),
        container=container_of(config, attempt.in_place),
        environment=recipe_of(config, attempt.run.code_archive),
        environment_key=attempt.environment_key if model.environment else "",
        trackers=trackers(config),
        shares=shares(model),
        attempt=attempt.number,
        resumed_from=attempt.resume_from or None,
        spares=model.recovery.spares,
        makes_data=bool(config.makes),
        health_check=shlex.join(check) if isinstance(check := model.recovery.health_check, tuple) else check,
        rules=[Rule(rule.then, rule.log, rule.exit_code) for rule in model.recovery.rules],
        step_patterns=[
            each.pattern for each in metrics if each.pattern and "step" in re.compile(each.pattern).groupindex
        ],
        step_files=sorted({posixpath.join(attempt.run.output, each.file) for each in metrics if each.file}),
    )
    return launcher.configure(launch, config, attempt.folder)


def _trees(attempt: Attempt) -> list[str]:
    start_from = attempt.start_from.removeprefix(f"{attempt.run.root.trees}/").partition("/")[0]
    return sorted(filter(None, {start_from, *(staged.tree for staged in attempt.data.values())}))
