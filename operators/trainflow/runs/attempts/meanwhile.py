"""While a job runs: what a watcher is told, and what a worker collects each time that it is woken."""

import time

from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.moves import abandoned, asking
from trainflow.runs.results import checkpoints
from trainflow.runs.results.metrics import collect_metrics
from trainflow.runs.retrying import only_warning
from trainflow.runs.state.parts import AttemptRecord, now
from trainflow.runs.state.run import Run
from trainflow.runs.tracking.mlflow_copy import tell_mlflow


def is_alive(run: Run, attempt: AttemptRecord) -> bool:
    workspace = run.workspace(attempt)
    return bool(attempt.job_id) and not ending.is_over(workspace.backend, workspace.job(attempt))


def pause(run: Run, owner: str, seconds: float, deadline: float | None = None) -> Watch:
    """A wait with no job to look at, as a watch, so that it can be left to the triggerer."""
    record = run.read()
    attempt = record.unfinished or AttemptRecord(number=len(record.attempts) + 1, cluster=record.cluster)
    return watch_of(run, attempt, owner, deadline).model_copy(update={"submit_at": time.time() + seconds})


def watch_of(run: Run, attempt: AttemptRecord, owner: str, deadline: float | None) -> Watch:
    workspace = run.workspace(attempt)
    model, submitted_at = workspace.config.model, attempt.submitted_at.timestamp()
    periods = [_checkpoint_period(run, attempt)] if model.checkpoints else []
    record = run.read()
    age = time.time() - submitted_at  # Curves are looked at less often as the job gets older.
    if model.metrics or record.metrics or abandoned.with_stages(run):
        periods.append(min(max(age / 10, 20), 600))
    elif not workspace.config.makes:  # The program may never write any.
        periods.append(min(max(age / 2, 20), 1800))
    return Watch(
        cluster=workspace.config.cluster,
        start_timeout=model.recovery.start_timeout,
        job=workspace.job(attempt),
        owner=owner,
        owner_file=workspace.folder.owner,
        submitted_at=submitted_at,
        wake_at=time.time() + min(periods) if periods else None,
        queued_until=asking.queued_until(run, attempt),
        patience=min(max(record.waiting.seconds / 4 if record.waiting else 0, 10 if run.config.clusters else 240), 300),
        deadline=deadline,
    )


def _checkpoint_period(run: Run, attempt: AttemptRecord) -> float:
    assert run.config.model.checkpoints
    age = (now() - attempt.submitted_at).total_seconds()
    return run.config.model.checkpoints.collect_every or min(max(age / 4, 60), 1800)


def collect(run: Run, attempt: AttemptRecord) -> None:
    """Nothing here may fail the task: the job is alive, and `collect` will try again."""
    settings, last = run.config.model.checkpoints, run.read().checkpoints_sought_at or attempt.submitted_at
    abandoned.stop_all(run)
    with only_warning("could not collect metrics"):
        collect_metrics(run, run.workspace(attempt).backend.remotes())
    tell_mlflow(run)
    if settings and (now() - last).total_seconds() >= _checkpoint_period(run, attempt):
        with only_warning("could not collect checkpoints during training"):
            run.set(checkpoints_sought_at=now())
            inventory = checkpoints.take_inventory(run, attempt)
            saves = checkpoints.worth_storing(run, inventory)
            # A save with no number is overwritten by the next, and a run with several clusters may lose this one.
            wanted = [save for save in saves if settings.collect_every or save.step is None or run.config.clusters]
            checkpoints.store(run, inventory, wanted, live=True)
