"""Makes the moves that a run's record asks for, between the steps of training or of an evaluation."""

import contextlib
import time
from collections.abc import Callable, Iterator

from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.runs.attempts import waiting
from trainflow.runs.attempts.submission import expire_at
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.children import Driver
from trainflow.runs.moves import arriving, asking
from trainflow.runs.moves.making import make_move
from trainflow.runs.retrying import until_reachable
from trainflow.runs.state.run import Run
from trainflow.runs.steps import evaluate, preprocess, train
from trainflow.runs.steps.prepare import reach, recording_failure


def advance_training(run: Run, driver: Driver) -> Watch | None:
    """`train.advance`, on whichever cluster the run is."""

    def work() -> Watch | None:
        expire_at(run, driver.times_out_at)
        return train.advance(run, driver.owner, driver.deadline)

    return _carry_on(run, driver, work, is_for_training=True)


def advance_evaluation(run: Run, task: str, driver: Driver) -> Watch | None:
    def work() -> Watch | None:
        return evaluate.advance(run, task, driver) if task in run.config.stages else None

    return _carry_on(run, driver, work, is_for_training=False)


@contextlib.contextmanager
def or_elsewhere(run: Run) -> Iterator[None]:
    """For a task before training. If the run is to move, the task ends well and leaves its work to `train`."""
    try:
        try:
            yield
        except Unreachable:
            _leave_if_silent(run)
            raise
    except asking.Moving:
        log.info("the run is to leave %s, so this is left to the task that trains", run.config.model.cluster)


def _leave_if_silent(run: Run) -> None:
    """What did not answer may also have been a dataset's source."""
    record = run.read()
    if run.config.clusters and record.trials is None and not record.attempts:
        try:
            reach(run, run.workspace())
        except TrainflowError as error:
            asking.leave(run, "unreachable", str(error))


def _carry_on(run: Run, driver: Driver, work: Callable[[], Watch | None], is_for_training: bool) -> Watch | None:
    def step() -> Watch | None:
        record = run.read()
        if is_for_training:
            record.check_owner(driver.owner)
        if record.is_called_off or (is_for_training and record.trained):
            return work()
        if record.move and driver.deadline and time.time() > driver.deadline:
            run.set(move=None)  # So that the work can say that its time is up.
        elif record.move and (obstacle := make_move(run, record.move)):
            return waiting.for_room(run, obstacle, driver.owner, driver.deadline)
        return _supply(run, driver) or work()

    while True:
        with contextlib.suppress(asking.Moving):
            return until_reachable(step)


def _supply(run: Run, driver: Driver) -> Watch | None:
    """A step's output stays on the cluster that made it, so after a move the steps run again."""
    record = run.read()
    if record.unfinished or not (record.moves or record.failed_move):
        return None
    with recording_failure(run, unless=(Unreachable,)):
        arriving.stage_what_is_lacking(run)
    for task in run.config.steps:
        if run.config.stages[task].makes not in run.read().data:
            if not (child := run.child(task)) or child.read().owner != driver.owner:
                preprocess.begin(run, task, driver)
            if watch := preprocess.advance(run, task, driver):
                return watch
    return None
