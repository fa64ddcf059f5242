"""Renders an attempt to the files that are submitted. `plan` prints these, and `submit` sends the same."""

import dataclasses
import json
import posixpath
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainflow.agent.layout import Root
from trainflow.artifacts.datasets import Staged
from trainflow.backends import BACKENDS
from trainflow.launchers.attempt import Attempt
from trainflow.launchers.launch import build_launch
from trainflow.spec.config import Config


class Plan(NamedTuple):
    launch: dict[str, Any]
    scheduler_files: dict[str, str]

    @property
    def files(self) -> dict[str, str]:
        return {**self.scheduler_files, "launch.json": json.dumps(self.launch)}

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Each process in full. A `$NAME` in it is filled in on the node."""
        launch = self.launch
        cores = launch["cores_per_rank"]

        def describe(process: dict[str, Any]) -> dict[str, Any]:
            command = launch["commands"].get(process["command"], {})
            first = int(process["env"].get("LOCAL_RANK", 0)) * cores
            return {
                **{key: process[key] for key in ("node", "rank", "name", "started_by")},
                "argv": command.get("argv")
                or [string.Template(word).safe_substitute() for word in process["argv"]]
                or ["<script>"],
                **({"script": command["script"]} if "script" in command else {}),
                "cwd": process["cwd"] or launch["workdir"],
                "env": {**launch["env"], "TRAINFLOW_NODE_RANK": str(process["node"]), **process["env"]},
                "cpus": list(range(first, first + cores)) if cores and command else None,
            }

        return [describe(process) for process in launch["processes"]]


def plan(attempt: Attempt, hosts: Sequence[str] = (), leader: Sequence[str] = ()) -> Plan:
    placement, files = BACKENDS[attempt.config.cluster.type].render(attempt, hosts)
    return Plan(build_launch(attempt, dataclasses.replace(placement, leader=leader)), files)


def rehearsal(config: Config, resuming: bool = False) -> Attempt:
    """The first attempt as far as it can be known before anything is staged: hashes are shown as SHA256."""
    data = {}
    for name, dataset in config.model.data.items():
        path = dataset.source if dataset.in_place else Root(config.cluster.root).tree(f"SHA256-OF-{name}")
        present = dataset.source or dataset.model
        data[name] = Staged(
            path=path or "" if present else "", scratch=dataset.scratch, tree=None if dataset.in_place else name
        )
    return Attempt(
        config,
        code_sha256="SHA256" if config.model.code else None,
        data=data,
        start_from=Root(config.cluster.root).tree("SHA256-OF-start_from") if config.model.start_from else "",
        resume_from=posixpath.join(Attempt(config).run.output, "CHECKPOINT") if resuming else "",
    )
