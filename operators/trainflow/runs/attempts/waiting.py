"""Waits that hold no worker, and that the record shows: for room on a cluster, and for word of a job."""

from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.humanize import human_duration
from trainflow.runs import retrying
from trainflow.runs.attempts import ending, meanwhile
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.state.parts import AttemptRecord, Waiting, now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run


def for_room(run: Run, reason: str, owner: str, deadline: float | None) -> Watch:
    """An attempt that is open stays so, and counts for nothing."""
    waited = _note(run, reason, owner)
    if waited > retrying.ROOM_SECONDS:
        message = f"{reason}; gave up after {human_duration(retrying.ROOM_SECONDS)}"
        if run.read().unfinished:
            ending.stop(run, message, owner)
        run.set(error=message)
        raise TrainflowError(message)
    pause = retrying.pause_for_room(waited)
    log.warning("%s; waited %s so far, and trying again in %s", reason, human_duration(waited), human_duration(pause))
    return meanwhile.pause(run, owner, pause, deadline)


def for_word(run: Run, attempt: AttemptRecord, silence: str, owner: str, deadline: float | None) -> Watch:
    """There is no limit, since the job may well be training."""
    record = run.read()
    subject = record.parent if run.config.stage else run.id
    target = next((name for name in run.config.clusters if name != attempt.cluster), "CLUSTER")
    reason = (
        f"{silence}; job {attempt.job_id} may still be running on {attempt.cluster}, so the run waits. "
        f"To go on without it: trainflow move {subject} {target}"
    )
    log.warning("%s", reason)
    _note(run, reason, owner)
    return meanwhile.watch_of(run, attempt, owner, deadline)


def _note(run: Run, reason: str, owner: str) -> float:
    """Returns how long the run has been waiting."""

    def note(record: Record) -> None:
        if not record.trained:  # An evaluation's task waits without owning the run.
            record.check_owner(owner)
        record.waiting = Waiting(since=record.waiting.since if record.waiting else now(), reason=reason)

    waiting = run.update(note).waiting
    assert waiting
    return waiting.seconds
