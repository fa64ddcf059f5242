"""Builds an attempt's launch.json: the part that all launchers share, which the launcher then completes."""

import posixpath
import re
import shlex

from trainflow.agent.checkpoints.areas import search_folders
from trainflow.agent.protocol.launch import Container, Launch, Limits, Placement
from trainflow.agent.protocol.recovery import Rule
from trainflow.artifacts.search import search_for
from trainflow.backends.attempt import Attempt, shares
from trainflow.runs.attempts import in_place
from trainflow.spec.config import Config

_DEVICE_FLAGS = {
    "gpu": ["--nv"],
    "nvidia.com/gpu": ["--nv"],
    "dcu": ["--rocm"],
    "amd.com/gpu": ["--rocm"],
    "npu": ["--bind", "/usr/local/Ascend/driver"],
}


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
        container=_container(attempt) if uses_container(config) else None,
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


def uses_container(config: Config) -> bool:
    return bool(config.cluster.container and config.model.image and not config.model.launcher.is_batch_script)


def _trees(attempt: Attempt) -> list[str]:
    start_from = attempt.start_from.removeprefix(f"{attempt.run.root.trees}/").partition("/")[0]
    return sorted(filter(None, {start_from, *(staged.tree for staged in attempt.data.values())}))


def _container(attempt: Attempt) -> Container:
    cluster, model = attempt.config.cluster, attempt.config.model
    container, image = cluster.container, model.image
    assert container and image
    in_place = (staged.path for staged in attempt.data.values() if not staged.tree)
    binds = [f"--bind={path}" for path in (cluster.root, *in_place, cluster.scratch, *container.binds) if path]
    devices = _DEVICE_FLAGS.get(model.resources.devices.kind, []) if model.resources.devices else []
    is_complete = image.startswith(("/", ".")) or "://" in image or image.endswith(".sif")
    # Without --no-eval, Apptainer runs arguments and variables through a shell.
    argv = [container.runtime, "exec", "--no-eval", *devices, *binds, *container.args]
    return Container(argv, image if is_complete else f"docker://{image}")
