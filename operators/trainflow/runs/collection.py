"""A run ends: its job is gone, what it made is verified in the store, and only then is its state final."""

import contextlib
import posixpath
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.layout import CODE_ARCHIVE
from trainflow.artifacts.checkpoints import Shelf
from trainflow.artifacts.download import Folder, Vanished, download
from trainflow.artifacts.patterns import rules
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import counted, log
from trainflow.runs import ending
from trainflow.runs.metrics import collect_metrics
from trainflow.runs.pointers import mark_latest
from trainflow.runs.record import Record, State, now
from trainflow.runs.run import Run, patiently
from trainflow.runs.shelving import bring_home, hosts_after, shelf_of
from trainflow.transport.host import Host


def collect(run: Run, why: str = "its training task has ended") -> Record:
    """Stop the job if it is still alive, and bring home all that it left. Never raises because the run failed."""
    return patiently(lambda: _collect(run, why))


def _collect(run: Run, why: str) -> Record:
    record = run.read()
    if record.state == "skipped" or not record.attempts:
        state: State = record.state if record.state in ("skipped", "cancelled") else "failed"
        return run.set(
            state=state, ended_at=now(), collected=True, error=record.error or "the run ended before training began"
        )
    if not record.collected:
        record = ending.stop(run, why, record.owner)
        if not record.attempts[-1].cause:
            raise TrainflowError(f"run {run.id} was started again meanwhile, so it is not collected now")
        record = _gather(run, record)
    if record.state == "succeeded":
        mark_latest(run.store, record)
    return record


def _gather(run: Run, record: Record) -> Record:
    last = record.attempts[-1]
    hosts = hosts_after(run, last)
    _fetch_logs(run, hosts)
    collect_metrics(run, hosts)
    error, whole = None, True
    try:
        if run.config.model.checkpoints:
            bring_home(run, shelf := shelf_of(run, last))
            _tidy(run)
            error = None if run.read().checkpoint else _no_checkpoint(shelf)
        _fetch_outputs(run, hosts)
        if record.code and run.store.names(f"{run.path}/{posixpath.dirname(CODE_ARCHIVE)}") == []:
            with contextlib.suppress(Vanished):
                download(hosts[0], run.folder.code_archive, run.store, f"{run.path}/{CODE_ARCHIVE}")
    except Unreachable:
        raise
    except TrainflowError as problem:
        error, whole = f"training ended, but collecting failed: {problem}", False
    state: State = "cancelled" if last.cause == "cancelled" else "failed"
    if last.cause != "completed":
        error = "\n".join(filter(None, (record.error or ending.describe_failure(last), None if whole else error)))
    elif not error:
        state = "succeeded"
    # Without a checkpoint, what the program did write is still wanted: `gc` must leave it.
    whole = whole and (state == "succeeded" or last.cause != "completed")
    for host in hosts if whole else ():
        host.write(run.folder.collected, "")
    return run.set(state=state, error=error, ended_at=now(), collected=whole)


def _no_checkpoint(shelf: Shelf) -> str:
    start = f"every rank exited 0, but there is no complete checkpoint under {shelf.folder.path}"
    if shelf.torn:
        return f"{start}: " + "; ".join(f"{found.path}: {found.flaw}" for found in shelf.torn[-3:])
    if names := sorted(shelf.folder.copies):
        return f"{start}. It holds {', '.join(names[:5])}; describe your layout with checkpoints.pattern"
    return f"{start}; have the program save to {{{{ output_dir }}}}, or set checkpoints.path"


def _tidy(run: Run) -> None:
    """Remove what a killed collection left, and any checkpoint beyond `keep` that was held for resuming."""
    assert run.config.model.checkpoints
    kept = run.set(checkpoints=run.read().checkpoints[-run.config.model.checkpoints.keep :]).checkpoints
    for name in set(run.store.names(f"{run.path}/checkpoints")) - {checkpoint.label for checkpoint in kept}:
        run.store.remove(f"{run.path}/checkpoints/{name}")


def _fetch_logs(run: Run, hosts: Sequence[Host]) -> None:
    for host in hosts:
        for name, (size, *_) in host.call("requests.survey", folder=run.folder.attempts).items():
            number, _, rest = name.partition("/")
            if size and (
                rest.startswith("logs/") or ("/" not in rest and rest.endswith((".log", ".out", ".sbatch", ".yaml")))
            ):
                with contextlib.suppress(Vanished):
                    target = f"{run.path}/logs/attempt-{number}/{posixpath.basename(rest)}"
                    download(host, posixpath.join(run.folder.attempts, name), run.store, target)


def _fetch_outputs(run: Run, hosts: Sequence[Host]) -> None:
    if not (patterns := run.config.model.outputs):
        return
    folder, selection = Folder(hosts, run.folder.output), rules(patterns)
    names = [name for name in sorted(folder.copies) if files.selected(name, selection)]
    run.set(outputs={name: folder.fetch(name, run.store, f"{run.path}/outputs/{name}") for name in names})
    if names:
        log.info("%s in the store", counted(len(names), "output file"))
    else:
        log.warning("no file in output_dir matches 'outputs' (%s)", ", ".join(patterns))


def cancel(run: Run) -> Record:
    """Stop a run for good, from outside Airflow. Its tasks then fail, and `collect` brings home what it saved."""
    message = "cancelled with 'trainflow cancel'"
    if (record := run.read()).state != "running" or (record.attempts and record.attempts[-1].cause == "completed"):
        return record
    run.set(state="cancelled", error=message)
    record = ending.stop(run, message)
    if record.attempts and record.attempts[-1].cause == "completed":
        return run.set(state="running", error=None)
    return run.set(ended_at=now())
