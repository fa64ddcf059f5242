"""When a run should leave its cluster, and which others it may go to."""

import time
from collections.abc import Mapping

from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.humanize import human_duration
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.following import status_of
from trainflow.runs.attempts.watch import is_waiting
from trainflow.runs.state.parts import AttemptRecord, Move, Why, now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run

RETRY_SECONDS = 120
"""How long after no cluster would take a run they are asked again."""
_WAITS: tuple[Why, ...] = ("full", "queued")
"""The job would start if the run stayed."""


class Moving(Exception):
    """The run's record asks for a move, so nothing more is done on this cluster."""


def check_staying(record: Record) -> None:
    if record.move:
        raise Moving


def why_of(error: TrainflowError) -> Why:
    return "full" if isinstance(error, Busy) else "unreachable" if isinstance(error, Unreachable) else "refused"


def none_takes_it(errors: Mapping[str, TrainflowError]) -> str:
    return "\n".join(f"{cluster} does not take the run: {error}" for cluster, error in errors.items())


def candidates(record: Record, why: Why) -> list[str]:
    """In order of preference. A run never trades one wait for another that it has left since it last trained."""
    trained = (each.number for each in record.attempts if "started" in each.times or each.verdict == "reopened")
    since = max(trained, default=0)
    spent = ("refused", "asked", *_WAITS) if why in _WAITS else ("refused",)
    left = {move.source for move in record.moves if move.after >= since and move.why in spent}
    return [name for name in record.config.get("clusters", ()) if name not in {*left, record.cluster}]


def leave(run: Run, why: Why, reason: str) -> None:
    """Raises Moving, unless the run has nowhere to go. A stage takes its run along."""

    def ask(record: Record) -> None:
        failed = record.failed_move
        is_too_soon = failed and (now() - failed.at).total_seconds() < RETRY_SECONDS
        if not (record.move or is_too_soon or record.is_called_off) and candidates(record, why):
            record.move = Move(source=record.cluster, why=why, reason=reason)

    if run.config.clusters:
        check_staying(_subject(run).update(ask))


def leave_if_refused(run: Run, record: Record) -> None:
    """For a run that has given up. What fails once an agent has started would probably fail elsewhere too."""
    if run.config.clusters and not record.is_called_off:
        last = record.attempts[-1]
        if reason := last.message if last.cause == "cannot_start" and not last.times else None:
            leave(run, "refused", reason)
        elif reason := ending.shortage(run.workspace(last), record.excluded):
            leave(run, "refused", reason.partition(";")[0])


def with_other_refusals(run: Run, error: str) -> str:
    """Adds to a run's error why no other cluster took it."""
    failed = _subject(run).read().failed_move if run.config.clusters else None
    if failed and failed.why == "refused" and not run.read().is_called_off and failed.warnings[0] not in error:
        run.set(error=(error := "\n".join([error, *failed.warnings])))
    return error


def leave_if_nothing_is_lost(run: Run, record: Record, silence: str) -> str:
    """For a run with no job on a cluster that does not answer. Returns why it waits instead."""
    newest = next((each.newest for each in reversed(record.stay) if each.newest and not record.has_left), None)
    if newest not in (None, *(save.label for save in record.checkpoints)):
        cure = f"To go on from the one in the store: trainflow move {run.id} CLUSTER"
        return f"{silence}; the newest checkpoint is only on {record.cluster}, so the run waits. {cure}"
    leave(run, "unreachable", silence)
    return silence


def leave_if_queued(run: Run, owner: Run, attempt: AttemptRecord) -> None:
    """`attempt` is of the run `owner`, for which `run` waits. They are the same unless a step is shared."""
    timeout = run.config.clusters and _queue_timeout(owner, _subject(run))
    if timeout and (now() - attempt.submitted_at).total_seconds() >= timeout:
        reason = f"job {attempt.job_id} did not start within {human_duration(timeout)} (queue_timeout)"
        if is_queued(owner, attempt):
            leave(run, "queued", reason)


def is_queued(run: Run, attempt: AttemptRecord) -> bool:
    workspace = run.workspace(attempt)
    backend, job = workspace.backend, workspace.job(attempt)
    return is_waiting(backend.observe(job), status_of(backend, job))


def queued_until(run: Run, attempt: AttemptRecord) -> float | None:
    """When `leave_if_queued` may next have something to do."""
    if not run.config.clusters:
        return None
    subject = _subject(run)
    record, timeout = subject.read(), _queue_timeout(run, subject)
    if not (timeout and candidates(record, "queued")):
        return None
    retry = record.failed_move.at.timestamp() + RETRY_SECONDS if record.failed_move else 0
    return max(attempt.submitted_at.timestamp() + timeout, retry, time.time() + 1)


def _queue_timeout(job: Run, subject: Run) -> int | None:
    """A stage has its model's, unless it names one."""
    return job.config.model.recovery.queue_timeout or subject.config.model.recovery.queue_timeout


def _subject(run: Run) -> Run:
    parent = run.read().parent if run.config.stage else None
    return Run(run.store, run.model, parent, run.credentials) if parent else run
