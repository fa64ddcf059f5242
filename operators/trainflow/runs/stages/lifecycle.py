"""Opens, drives and replaces the child run of one stage."""

from collections.abc import Callable

from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.attempts.submission import expire_at
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.children import Driver
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps import train
from trainflow.runs.steps.collect import collect
from trainflow.runs.steps.prepare import open_child
from trainflow.spec.config import Config, RunStamp


def take_over(run: Run, task: str, driver: Driver) -> bool:
    """Returns whether a person has cleared the task. The stage then starts anew; a retry goes on with its job."""
    was_cleared = run.read().generations.get(task) not in (None, driver.generation)
    if was_cleared:
        discard(run, task, "its task was cleared")
    elif (child := run.child(task)) and child.read().owner:
        train.take_over(child, driver.generation, driver.owner)
    run.update(lambda record: record.generations.update({task: driver.generation}))
    return was_cleared


def discard(run: Run, task: str, why: str) -> None:
    if child := run.child(task):
        collect(child, why)
    run.update(lambda record: record.children.pop(task, None))


def check_wanted(record: Record) -> None:
    if record.is_called_off:
        raise TrainflowError(record.error or f"the run was {record.state}")


def ready_child(run: Run, task: str, driver: Driver, give_inputs: Callable[[Run], None]) -> Run:
    """The stage's run. It gets an owner only once it has its inputs."""
    if not ((child := run.child(task)) and child.read().owner):
        child = open_child(run, task, lambda stamp: _stamped(run.config, task, stamp))
        check_wanted(run.read())  # A cancel that came before this child was there has not reached it.
        _lend_files(run, task, child)
        give_inputs(child)
        train.take_over(child, driver.generation, driver.owner)
    return _lend_files(run, task, child)


def drive(child: Run, driver: Driver) -> Watch | None:
    """As `train.advance`. A stage that has failed is collected at once, so that its logs are in the store."""
    expire_at(child, driver.times_out_at)
    try:
        return train.advance(child, driver.owner, driver.deadline)
    except TrainflowError as error:
        if child.read().owner != driver.owner or child.read().unfinished:
            raise
        raise failure(collect(child), str(error)) from None


def failure(child: Record, error: str | None = None) -> TrainflowError:
    return TrainflowError(child.failure_as_a_stage(error))


def _stamped(config: Config, task: str, stamp: RunStamp) -> Config:
    if task not in config.stages:
        raise ConfigError(f"{config.places.get('', config.name)}: the file no longer has the stage '{task}'")
    return config.stages[task].model_copy(update={"run": stamp})


def _lend_files(run: Run, task: str, child: Run) -> Run:
    read_again = run.read_again
    child.read_again = read_again and (
        lambda: _stamped(read_again().on(run.config.model.cluster), task, child.config.run)
    )
    return child
