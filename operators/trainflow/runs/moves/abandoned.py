"""A job that a person had its run go on without. It is stopped once it can be, and what it wrote is never used."""

import time
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints import resuming
from trainflow.agent.protocol.documents import StopRequest
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.serve import attempts, storage
from trainflow.backends.attempt import job_name
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.claims import outer_folders
from trainflow.runs.results.checkpoints import inventory_on
from trainflow.runs.results.logs import collect_logs
from trainflow.runs.state.parts import AttemptRecord, now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, Workspace, assign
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


def with_stages(run: Run) -> list[tuple[Run, AttemptRecord]]:
    """The unseen attempts of a run and of the stages that it has left behind."""
    stages = (Run(run.store, run.model, id, run.credentials) for id in run.read().abandoned_stages)
    return [(each, attempt) for each in (run, *stages) for attempt in unseen(each.read())]


def warnings(run: Run) -> list[str]:
    return [_warning(*pair) for pair in with_stages(run)]


def _warning(run: Run, attempt: AttemptRecord) -> str:
    cure = f"once that answers, 'trainflow gc {attempt.cluster}' stops it"
    return (
        f"job {job_name(run.id, attempt.in_job_of or attempt.number)} may still be running on {attempt.cluster}; {cure}"
    )


def shares_folder(workspace: Workspace, cluster: str) -> bool:
    return workspace.backend.remotes()[0].exists(f"{workspace.folder.clusters}/{cluster}")


def stop_all(run: Run) -> None:
    """Those whose cluster answers again."""
    for each, attempt in with_stages(run):
        try:
            stop(each, attempt)
        except TrainflowError as error:
            log.debug("%s still does not answer: %s", attempt.cluster, error)


def clear_the_way(run: Run) -> None:
    """Before an attempt. No abandoned job may write to its folder, which two clusters can share."""
    here = run.workspace()
    for attempt in unseen(run.read()):
        job, remotes = here.job(attempt), here.backend.remotes()
        if attempt.cluster == here.config.model.cluster:
            stop(run, attempt)
        elif shares_folder(here, attempt.cluster):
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
    # First the saves, which may lie outside the run's folder. There a later attempt's may lie among them.
    record = run.read()
    in_use = {path for each in record.attempts[attempt.number :] for path in outer_folders(run.workspace(each))}
    saves = [save for save in (*inventory.complete, *inventory.torn) if save.area not in in_use]
    resuming.set_aside(inventory, saves, f"{target}/saves")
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

    def forget(record: Record) -> None:
        record.warnings = [each for each in record.warnings if each != _warning(run, attempt)]

    run.update(change)
    parent = Run(run.store, run.model, record.parent, run.credentials) if record.parent and run.config.stage else None
    (parent if parent and parent.exists() else run).update(forget)
