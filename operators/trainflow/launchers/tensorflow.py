"""Ranks with a TF_CONFIG each. In the order of their ranks they are the chief, workers, servers and the evaluator."""

import json
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import ranks
from trainflow.spec.config import Config
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at


class Tensorflow(Launcher):
    starts_every_rank = False  # Servers and the evaluator write no shard.
    takes_bare_script = True

    chief: bool = False
    """In TF_CONFIG, rank 0 is the chief, and not the first worker."""
    parameter_servers: Annotated[int, Field(ge=0)] = 0
    """How many of the ranks are parameter servers. With any, the job ends when rank 0 exits 0."""
    evaluator: bool = False
    """In TF_CONFIG, the last rank is the evaluator."""

    def problems(self, model: Model) -> Iterator[Problem]:
        if model.world_size <= (others := self.parameter_servers + self.evaluator):
            cure = f"ask for more than {others} in 'resources'"
            yield at(("launcher",), f"servers and the evaluator count as ranks, and none is left to train; {cure}")
        if "TF_CONFIG" in model.env:
            yield at(("env", "TF_CONFIG"), "the launcher gives each rank its own; remove it")

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        workers = config.model.world_size - self.chief - self.parameter_servers - self.evaluator
        counts = {"chief": self.chief, "worker": workers, "ps": self.parameter_servers, "evaluator": self.evaluator}
        tasks = [(role, index) for role, count in counts.items() for index in range(count)]
        processes = [
            process._replace(env={**process.env, **_variables(*task)})
            for process, task in zip(ranks(config.model), tasks, strict=True)
        ]
        roles = [role for role, _ in tasks]
        return launch._replace(processes=processes, roles=roles, stop_workers=bool(self.parameter_servers))


def _variables(role: str, index: int) -> dict[str, str]:
    task = json.dumps({"type": role, "index": index})
    return {"TF_CONFIG": f'{{"cluster": ${{ADDRESSES_BY_ROLE}}, "task": {task}}}', "TRAINFLOW_ROLE": role}
