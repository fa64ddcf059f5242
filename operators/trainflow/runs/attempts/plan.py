"""Renders an attempt to the files that are submitted. `plan` prints these, and `submit` sends the same."""

import json
import posixpath
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainflow.agent.protocol.launch import Command, Launch, Process
from trainflow.agent.protocol.layout import Root
from trainflow.artifacts.datasets import Staged
from trainflow.backends.attempt import Attempt
from trainflow.plugins import BACKENDS
from trainflow.runs.attempts import in_place
from trainflow.runs.attempts.launch import build_launch
from trainflow.spec.config import Config


class Plan(NamedTuple):
    launch: Launch
    scheduler_files: dict[str, str]

    @property
    def files(self) -> dict[str, str]:
        return {**self.scheduler_files, "launch.json": json.dumps(self.launch.to_json())}

    @property
    def processes(self) -> list[dict[str, Any]]:
        return [self.describe(process) for process in self.launch.processes]

    def describe(self, process: Process) -> dict[str, Any]:
        """A process in full. A `$NAME` in it is filled in on the node."""
        launch, cores = self.launch, self.launch.cores_per_rank
        if process.command:
            command = launch.commands[process.command]
        else:
            command = Command([string.Template(word).safe_substitute() for word in process.argv])
        first = int(process.env.get("LOCAL_RANK", 0)) * cores
        env = {**launch.share(process.node).defaults, **launch.env}
        return {
            "node": process.node,
            "rank": process.rank,
            "name": process.name,
            "started_by": process.started_by,
            "argv": ["<script>", *command.argv] if command.script else command.argv,
            **({"script": command.script} if command.script else {}),
            "cwd": process.cwd or launch.workdir,
            "env": {**env, "TRAINFLOW_NODE_RANK": str(process.node), **process.env},
            "cpus": list(range(first, first + cores)) if cores and process.command else None,
        }


def plan(attempt: Attempt, hosts: Sequence[str] = (), leader: Sequence[str] = ()) -> Plan:
    placement, files = BACKENDS[attempt.config.cluster.type].render(attempt, hosts)
    return Plan(build_launch(attempt, placement._replace(leader=leader)), files)


def rehearsal(config: Config, resuming: bool = False) -> Attempt:
    """The first attempt as far as it can be known before anything is staged: hashes are shown as SHA256."""
    root, data = Root(config.cluster.root), {}
    for name, dataset in config.model.data.items():
        if dataset.in_place or not (dataset.source or dataset.model):
            data[name] = Staged(path=dataset.source or "", scratch=dataset.scratch)
        else:
            data[name] = Staged(path=root.tree(f"SHA256-OF-{name}"), scratch=dataset.scratch, tree=name)
    data |= {name: Staged(path=root.tree(f"SHA256-OF-{name}"), tree=name) for name in config.made}
    given = "checkpoint" if config.evaluates else "start_from" if config.model.start_from else None
    return Attempt(
        config,
        code_sha256="SHA256" if config.model.code else None,
        data=data,
        start_from=root.tree(f"SHA256-OF-{given}") if given else "",
        resume_from=posixpath.join(root.run(config.run.id).output, "CHECKPOINT") if resuming else "",
    )


def unused_settings(config: Config) -> Iterator[str]:
    """What the model says that has no effect on this cluster."""
    model, cluster, backend = config.model, config.cluster, BACKENDS[config.cluster.type]
    if model.image and not (backend.uses_images or config.container):
        if cluster.container:
            yield f"image {model.image} is not used: the {model.launcher.type} launcher runs outside it"
        else:
            yield f"image {model.image} is not used: cluster '{model.cluster}' has no 'container'"
    if not cluster.scratch and any(dataset.scratch for dataset in model.data.values()):
        yield f"data is read from the cluster's root: cluster '{model.cluster}' names no 'scratch'"
    if reason := in_place.obstacle(model):
        yield f"no attempt restarts in place: {reason}"
    yield from backend.ignored(config)
