"""Gives a run the output of one preprocessing step: from the cluster's cache, from another run's job, or its own."""

import contextlib
import functools
import time

from trainflow.agent import trees
from trainflow.artifacts.datasets import Staged
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import counted, human_size
from trainflow.runs import children, retrying
from trainflow.runs.attempts import meanwhile
from trainflow.runs.attempts.restaging import check_made, output_of_step, recall_made
from trainflow.runs.attempts.submission import remotes_of
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.children import Driver
from trainflow.runs.moves import asking
from trainflow.runs.stages import lifecycle, turns
from trainflow.runs.stages.keys import key_of
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, assign
from trainflow.runs.steps import train
from trainflow.runs.steps.collect import collect
from trainflow.runs.steps.prepare import child_stamp, open_folder, recording_failure
from trainflow.spec.hiding import FOR_LAUNCHING

_LOOK_UP_SECONDS = 60
"""How often a run that follows another's job looks whether it is still wanted itself."""


def begin(run: Run, task: str, driver: Driver) -> None:
    """Once for each try of the task."""
    retrying.until_reachable(lambda: _begin(run, task, driver))


def _begin(run: Run, task: str, driver: Driver) -> None:
    was_cleared, name = lifecycle.take_over(run, task, driver), _name(run, task)
    record = run.read()
    if (record.unfinished or record.trained) and _is_whole(run, record.data.get(name)):
        log.info("keeping the %s that attempt %d was given", name, len(record.attempts))
        return

    def reopen(record: Record) -> None:
        record.data.pop(name, None)
        if not record.trained and (was_cleared or record.collected):
            assign(record, state="running", error=None, ended_at=None, collected=False)

    run.update(reopen)
    if record.collected:
        open_folder(run, run.workspace(), record.started_at)  # `gc` may have taken it.


def advance(run: Run, task: str, driver: Driver) -> Watch | None:
    """Do whatever the step needs now. Returns what to wait for, or None once the run has the dataset."""
    with recording_failure(run):
        return retrying.until_reachable(lambda: _advance(run, task, driver))


def _advance(run: Run, task: str, driver: Driver) -> Watch | None:
    name, has_turn = _name(run, task), False
    while name not in (record := run.read()).data:
        lifecycle.check_wanted(record)
        asking.check_staying(record)
        key = _key(run, record, task)
        if (own := run.child(task)) and own.read().key not in (None, key):
            lifecycle.discard(run, task, "its inputs have changed")
        elif staged := recall_made(run, key):
            _accept(run, task, staged)
        elif has_turn or (own and own.read().has_given_up):
            child = lifecycle.ready_child(run, task, driver, functools.partial(_give_inputs, run, key))
            if watch := lifecycle.drive(child, driver):
                return watch
            _publish(run, child)
        elif other := turns.take_turn(run, key, child_stamp(run, task).id):
            if watch := _follow(run, other, name, driver):
                return watch
        else:
            has_turn = True  # The cache is asked once more, since the last turn may have just ended.
    return None


def _name(run: Run, task: str) -> str:
    name = run.config.stages[task].makes
    assert name
    return name


def _is_whole(run: Run, staged: Staged | None) -> bool:
    if not (staged and staged.tree):
        return False
    remotes, root = run.workspace().backend.remotes(), run.config.cluster.root
    return not any(remote.call(trees.incomplete, root, [staged.tree]) for remote in remotes)


def _key(run: Run, record: Record, task: str) -> str:
    step = run.with_credentials(run.config.stages[task], FOR_LAUNCHING, task)
    check_made(step, record)
    if lacking := step.model.data.keys() - record.data.keys():
        raise TrainflowError(f"'{min(lacking)}' has not been staged; clear 'stage_data'")
    return key_of(step, record.code, record.data)


def _give_inputs(run: Run, key: str, child: Run) -> None:
    children.inherit_data(child, run)
    children.inherit_code(child, run)
    child.set(key=key)


def _publish(run: Run, step: Run) -> None:
    """`step` has completed. If its output is no use, it is recorded as failed."""
    record = step.read()
    assert record.key
    remotes = remotes_of(run.workspace().backend, record.attempts[-1].hosts_with_files)
    try:
        inputs = [staged.tree for staged in record.data.values() if staged.tree]
        output_of_step(run, record.key).publish(remotes, step.id, inputs)
        if not recall_made(run, record.key):
            raise TrainflowError("its output changed while it was being kept; stop whatever writes to it")
    except Unreachable:
        raise
    except TrainflowError as error:
        if not recall_made(run, record.key):
            collect(step)
            raise lifecycle.failure(step.set(state="failed", error=str(error))) from None


def _accept(run: Run, task: str, staged: Staged) -> None:
    name, own = _name(run, task), run.child(task)
    is_own = own and own.id == staged.origin
    if own and is_own:
        collect(own)
    else:
        lifecycle.discard(run, task, "another run has made its output")
    run.update(lambda record: record.data.update({name: staged}))
    how = "made now" if is_own else f"kept from {staged.origin}"
    log.info("%s: %s, %s, %s", name, counted(staged.files, "file"), human_size(staged.bytes), how)


def _follow(run: Run, other: Run, name: str, driver: Driver) -> Watch | None:
    """None if there is no more to wait for. The other run's driver may be gone, so its output is published here."""
    record = other.read() if other.exists() else None
    if record and record.trained:
        with contextlib.suppress(TrainflowError):  # Then this run's own job is next, and says what is wrong.
            retrying.until_reachable(lambda: _publish(run, other))
            return None
    if driver.deadline and time.time() > driver.deadline:
        raise TrainflowError(train.TIMED_OUT)
    attempt = record.unfinished if record else None
    if attempt and meanwhile.is_alive(other, attempt):
        asking.leave_if_queued(run, other, attempt)
        log.info("%s is being made by %s, so this run waits for it", name, other.id)
        watch = meanwhile.watch_of(other, attempt, driver.owner, time.time() + _LOOK_UP_SECONDS)
        return watch.model_copy(update={"relays": False, "may_cancel": False, "announced": True})
    waited = record.waiting.seconds if record and record.waiting else 0
    return meanwhile.pause(run, driver.owner, retrying.pause_for_room(waited))
