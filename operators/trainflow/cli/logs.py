"""`trainflow logs`: the output of a run's jobs on standard output, and their stage and cluster on standard error."""

import sys
import time

from trainflow.cli.terminal import complain
from trainflow.errors import ConfigError, suggest
from trainflow.runs.attempts.logs import LogReader
from trainflow.runs.state.run import Run
from trainflow.spec.config import TRAIN, step_task


def print_logs(run: Run, stage: str | None, rank: int | None, attempt: int | None, follow: bool) -> None:
    tasks = _tasks(run, stage or (TRAIN if (rank, attempt) != (None, None) else None))
    readers: dict[str, LogReader] = {}
    heading = last_shown = ""

    def write(chunk: bytes) -> None:
        nonlocal last_shown
        if heading != last_shown:
            sys.stdout.flush()
            complain(f"==> {(last_shown := heading)} <==")
        sys.stdout.buffer.write(chunk)

    while True:
        record = run.read()
        for task in tasks:
            if job := _job_of(run, task, or_its_maker=bool(stage)):
                reader = readers.setdefault(job.id, LogReader(job, rank, write))
                own = job.read()
                for entry in [entry for entry in own.attempts if attempt in (None, entry.number)]:
                    place = [f"attempt {entry.number} on {entry.cluster}"] if record.moves else []
                    heading = ", ".join([task] * (len(tasks) > 1) + place)
                    reader.copy_new(entry, own.collected)
        sys.stdout.flush()
        if not follow or record.state != "running":
            break
        time.sleep(1)
    if len(tasks) == 1 and (job := _job_of(run, tasks[0], or_its_maker=True)):
        _check_range(job, rank, attempt)
    for entry in [entry for entry in record.attempts if entry.abandoned and attempt in (None, entry.number)]:
        kept = f"{run.store.url(run.path)}/logs/attempt-{entry.number}-abandoned"
        where = f"are in {kept}" if entry.abandoned == "gone" else f"are only on {entry.cluster}"
        complain(f"the run went on without the job of attempt {entry.number}, whose logs {where}")
    if record.trials is not None:
        complain(f"{run.id} is a sweep, and each trial has its own logs; 'trainflow runs {run.model}' lists them")
    elif not any(reader.copied for reader in readers.values()):
        complain(f"{run.id} has printed nothing" + (f"; {record.error}" if record.error else ""))


def _tasks(run: Run, stage: str | None) -> list[str]:
    tasks = list(run.config.jobs)
    if not stage:
        return tasks
    if found := [task for task in tasks if task in (stage, step_task(stage))]:
        return found[:1]
    names = [job.makes or task for task, job in run.config.jobs.items()]
    raise ConfigError(f"{run.id} has no stage '{stage}'; {suggest(stage, names)}")


def _job_of(run: Run, task: str, or_its_maker: bool) -> Run | None:
    """A step that was skipped has no job in this run, but the one that made its output may be in the store."""
    if task == TRAIN:
        return run
    if (child := run.child(task)) or not or_its_maker:
        return child
    staged = run.read().data.get(run.config.stages[task].makes or "")
    maker = run.sibling(staged.origin) if staged and staged.origin else None
    return maker if maker and maker.exists() else None


def _check_range(job: Run, rank: int | None, attempt: int | None) -> None:
    if attempt and attempt > (count := len(job.read().attempts)):
        raise ConfigError(f"{job.id} has no attempt {attempt}; it has {count}")
    if rank and rank >= job.config.model.world_size:
        raise ConfigError(f"{job.id} has no rank {rank}; the last is {job.config.model.world_size - 1}")
