"""A job that a person had its run go on without. It is stopped once it can be, and what it wrote is never used."""

import time
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints import resuming
from trainflow.agent.protocol.documents import StopRequest
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.serve import attempts, storage
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.attempts import ending
from trainflow.runs.results.checkpoints import inventory_on
from trainflow.runs.results.logs import collect_logs
from trainflow.runs.state.record import AttemptRecord, Record, now
from trainflow.runs.state.run import Run, assign
from trainflow.transport.remote import Remote


def abandon(run: Run, why: str) -> None:
    def change(record: Record) -> None:
        last = record.attempts[-1]
        if not last.cause:
            assign(last, cause="moved", message=why, verdict="relaunch", ended_at=now())
        last.abandoned = last.abandoned or "unseen"

    run.update(change)


def unseen(record: Record) -> list[AttemptRecord]:
    return [attempt for attempt in record.attempts if attempt.abandoned == "unseen"]


def warning(attempt: AttemptRecord) -> str:
    cure = f"once that answers, 'trainflow gc {attempt.cluster}' stops it"
    return f"the job of attempt {attempt.number} may still be running on {attempt.cluster}; {cure}"


def stop_all(run: Run) -> None:
    """Those whose cluster answers again."""
    for attempt in unseen(run.read()):
        try:
            stop(run, attempt)
        except TrainflowError as error:
            log.debug("%s still does not answer: %s", attempt.cluster, error)


def clear_the_way(run: Run) -> None:
    """Before an attempt. No abandoned job may write to its folder, which two clusters can share."""
    here = run.workspace()
    for attempt in unseen(run.read()):
        job, remotes = here.job(attempt), here.backend.remotes()
        if attempt.cluster == here.config.model.cluster:
            stop(run, attempt)
        elif remotes[0].exists(job.folder.launch):
            reason = StopRequest(cause="killed", message="its run has moved", at_once=True)
            remotes[0].call(attempts.request_stop, job.path, reason)
            while remotes[0].call(attempts.leases, job.path, run.workspace(attempt).config.model.recovery.lease):
                time.sleep(1)
            _set_aside(run, attempt, remotes, here.folder)


def stop(run: Run, attempt: AttemptRecord) -> None:
    workspace = run.workspace(attempt)
    ending.confirm_gone(workspace.backend, workspace.job(attempt), workspace.config.model.recovery.lease)
    _set_aside(run, attempt, workspace.backend.remotes(attempt.hosts), workspace.folder)
    log.info("the job that attempt %d left on %s is gone now", attempt.number, attempt.cluster)


def _set_aside(run: Run, attempt: AttemptRecord, remotes: Sequence[Remote], folder: RunFolder) -> None:
    collect_logs(run, remotes, attempt, folder)
    inventory, target = inventory_on(remotes, folder, run, attempt), f"{folder.abandoned}/{attempt.number}"
    # First the saves, which may lie outside the run's folder.
    resuming.set_aside(inventory, [*inventory.complete, *inventory.torn], f"{target}/saves")
    for remote in remotes:
        later = [name for name in remote.call(files.names, folder.attempts) if int(name) > attempt.number]
        written = [
            name for name in remote.call(files.names, folder.path) if name.startswith(("output", "code", "kept"))
        ]
        remote.call(storage.move, folder.path, target, [*written, *(f"attempts/{name}" for name in later)])

    def change(record: Record) -> None:
        for each in record.attempts[: attempt.number]:
            each.logs_stored |= each.cluster == attempt.cluster
        record.attempts[attempt.number - 1].abandoned = "gone"
        record.warnings = [each for each in record.warnings if each != warning(attempt)]

    run.update(change)
