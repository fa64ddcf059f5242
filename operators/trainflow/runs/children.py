"""What a run hands to a child run, which is a stage or a sweep's trial, and who may drive that child."""

import uuid
from collections.abc import Mapping
from typing import NamedTuple

from trainflow.agent.protocol.layout import CODE_ARCHIVE
from trainflow.artifacts.datasets import Staged
from trainflow.runs.inputs import choose_datasets
from trainflow.runs.state.run import Run
from trainflow.runs.steps import package
from trainflow.runs.steps.stage import Stager


class Driver(NamedTuple):
    """One try of a task. It owns the runs whose jobs it starts."""

    owner: str
    generation: int
    """Changes when a person clears the task, and not on a retry after a crash."""
    deadline: float | None = None
    """When the task's execution_timeout passes."""
    times_out_at: float | None = None
    """When its DAG run's timeout does."""

    @classmethod
    def new(cls, generation: int = 0, deadline: float | None = None, times_out_at: float | None = None) -> "Driver":
        return cls(uuid.uuid4().hex, generation, deadline, times_out_at)


def inherit_data(child: Run, parent: Run, given: Mapping[str, Staged] | None = None) -> None:
    """Give the child what its parent has staged. A dataset that it describes differently is staged for it."""
    config, record, given = child.config, parent.read(), given or {}
    wanted = config.model.data
    same = [name for name in wanted if wanted[name] == parent.config.model.data.get(name) and name in record.data]
    made = [name for name in config.made if config.stage and name in record.data]
    data = {name: record.data[name] for name in (*same, *made)} | dict(given)
    inputs = {name: record.inputs[name] for name in same if name in record.inputs}
    if others := [name for name in wanted if name not in data]:
        stager = Stager.of(child)
        inputs |= choose_datasets(config, parent.store_of, child.credentials, others)
        data |= {name: stager.dataset(name, stager.config.model.data[name], inputs.get(name)) for name in others}
    child.set(data=data, inputs=inputs)


def inherit_code(child: Run, parent: Run) -> None:
    if child.config.model.code != parent.config.model.code:
        package.package_code(child)
        return
    if archive := parent.store.read(f"{parent.path}/{CODE_ARCHIVE}"):
        child.store.write(f"{child.path}/{CODE_ARCHIVE}", archive)
    child.set(code=parent.read().code)
