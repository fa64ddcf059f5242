"""Ends a run: makes sure that its job is gone, copies its files to the store, and only then sets its final state."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.areas import Folder
from trainflow.agent.protocol.layout import CODE_ARCHIVE, RunFolder
from trainflow.agent.serve import storage
from trainflow.artifacts.download import Vanished, download, fetch
from trainflow.artifacts.patterns import rules
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import counted
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.following import describe_failure
from trainflow.runs.results.checkpoints import remotes_after, take_inventory
from trainflow.runs.results.evaluations import judge
from trainflow.runs.results.last_checkpoints import collect_checkpoints, unreplaced_torn
from trainflow.runs.results.metrics import collect_metrics, divergence, mismatches
from trainflow.runs.results.side_files import collect_side_files
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.state.bookmarks import mark_latest
from trainflow.runs.state.record import Record, State, now
from trainflow.runs.state.run import Run, assign
from trainflow.runs.sweeps.outcome import end_sweep
from trainflow.transport.remote import Remote

_LOG = re.compile(r"logs/.+|[^/]+\.(log|out|sbatch|yaml)")
"""In an attempt's folder: what was printed, and what was submitted."""


def collect(run: Run, why: str | None = None) -> Record:
    """Stop any job of a run or its children, and copy their files to the store. Never raises because one failed."""
    trials = until_reachable(run.read).trials
    for_children = why or f"its {'run' if trials is None else 'sweep'} has ended"
    ended = {trial.run_id for trial in trials or () if trial.has_ended}
    ending.each_child(run, lambda child: collect(child, for_children), without=ended)
    record = store_results(run, why)
    if record.verified and record.state == "running":
        return until_reachable(lambda: judge(run, is_final=True))
    return record


def store_results(run: Run, why: str | None = None) -> Record:
    """`collect` for training alone. A run that is still to be evaluated stays running."""
    return until_reachable(lambda: _collect(run, why or "its training task has ended"))


def _collect(run: Run, why: str) -> Record:
    record = run.read()
    if record.trials is not None and record.state != "skipped":
        return end_sweep(run)
    if record.state == "succeeded" and not record.attempts:  # It only held a step of a hand-written DAG.
        return record
    if record.state == "skipped" or not record.attempts:
        state: State = record.state if record.state in ("skipped", "cancelled") else "failed"
        error = record.error or "the run ended before training began"
        return run.set(state=state, ended_at=now(), collected=True, error=error, waiting=None)
    if not record.collected:
        record = ending.stop(run, why, record.owner)
        if not record.attempts[-1].cause:
            raise _restarted(run)
        record = _gather(run, record)
    if record.state == "succeeded" and not record.parent:
        mark_latest(run.store, record)
    return record


def _gather(run: Run, record: Record) -> Record:
    last = record.attempts[-1]
    workspace, remotes = run.workspace(last), remotes_after(run, last)
    warnings: list[str] = []
    try:
        has_checkpoints = run.config.model.checkpoints
        inventory, error = collect_checkpoints(run, last) if has_checkpoints else (take_inventory(run, last), None)
        warnings += [f"{save.name} was not collected: {save.flaw}" for save in unreplaced_torn(run, inventory)]
        _fetch_outputs(run, remotes, workspace.folder)
        warnings += collect_side_files(run, inventory)
        # It can be collected again: once the model's file describes its layout, or a silent host is back.
        silent = set(last.hosts_with_files) - {remote.name for remote in remotes}
        everyone = workspace.config.cluster.has_one_filesystem or not silent
        whole = everyone and not (error and last.cause == "completed")
        error = error if last.cause == "completed" else None
    except Unreachable:
        raise
    except TrainflowError as problem:
        error, whole = f"training ended, but collecting failed: {problem}", False
    for what, gather in (("logs", _fetch_logs), ("metrics", collect_metrics), ("code package", _fetch_code)):
        try:
            warnings += gather(run, remotes) or []
        except Unreachable:
            raise
        except TrainflowError as problem:
            warnings.append(f"could not collect the {what}: {problem}; then run 'trainflow collect {run.id}'")
            whole = False
    with only_warning("could not remove unfinished copies from the store"):
        run.store.discard_unfinished(run.path)
    state: State = "cancelled" if last.cause == "cancelled" or record.state == "cancelled" else "failed"
    if last.cause != "completed":
        state = "pruned" if record.state == "pruned" else state
        error = "\n".join(filter(None, (record.error or describe_failure(last), error)))
    else:
        error = error or divergence(run)
        state = "failed" if error else "succeeded"
        warnings += [] if error else mismatches(run)
    for warning in warnings:
        log.warning("%s", warning)

    def finish(current: Record) -> None:
        if (current.owner, len(current.attempts)) != (record.owner, len(record.attempts)):
            raise _restarted(run)
        assign(current, warnings=warnings, collected=whole, waiting=None, verified=state == "succeeded")
        if not (current.verified and run.config.evaluations):
            assign(current, state=state, error=error, ended_at=now())
        elif not current.is_called_off:
            assign(current, state="running", error=None, ended_at=None)

    final = run.update(finish)
    with only_warning("could not mark the run's folder as collected"):
        for remote in remotes if whole else ():
            remote.write(workspace.folder.collected, "")
    return final


def collect_the_rest(run: Run) -> Record:
    """After `collect`, store what it left on the cluster for its size, or because it was torn."""
    record = run.read()
    if record.attempts:
        folder = run.workspace(record.attempts[-1]).folder
        if not any(remote.exists(folder.marker) for remote in remotes_after(run, record.attempts[-1])):
            raise TrainflowError(f"{folder.path} is gone from the cluster, so the store has all that is left")
        until_reachable(lambda: collect_side_files(run, take_inventory(run, record.attempts[-1]), everything=True))
    stale = [warning for warning in record.warnings if "--all" in warning and not run.read().left]
    return run.set(warnings=[warning for warning in record.warnings if warning not in stale])


def _restarted(run: Run) -> TrainflowError:
    return TrainflowError(f"run {run.id} was started again meanwhile, so it is not collected now")


def _fetch_code(run: Run, remotes: Sequence[Remote]) -> None:
    """For a hand-written DAG, whose code was packaged before there was a run."""
    record = run.read()
    if record.code and not run.store.names(f"{run.path}/{posixpath.dirname(CODE_ARCHIVE)}"):
        archive = run.workspace(record.attempts[-1]).folder.code_archive
        with contextlib.suppress(Vanished):
            download(remotes[0], archive, record.code.bytes, run.store, f"{run.path}/{CODE_ARCHIVE}")


def _fetch_logs(run: Run, remotes: Sequence[Remote]) -> None:
    """From every cluster on which an attempt ran. `remotes` are those of the last."""
    attempts = run.read().attempts
    for attempt in {each.cluster: each for each in attempts}.values():
        folder = run.workspace(attempt).folder.attempts
        for remote in remotes if attempt is attempts[-1] else remotes_after(run, attempt):
            for name, (size, *_) in remote.call(storage.survey, folder=folder).items():
                number, _, rest = name.partition("/")
                if size and _LOG.fullmatch(rest):
                    with contextlib.suppress(Vanished):
                        target = f"{run.path}/logs/attempt-{number}/{posixpath.basename(rest)}"
                        download(remote, posixpath.join(folder, name), size, run.store, target)


def _fetch_outputs(run: Run, remotes: Sequence[Remote], place: RunFolder) -> None:
    if not (patterns := run.config.model.outputs):
        return
    folder, selection = Folder.survey(remotes, place.output), rules(patterns)
    names = [name for name in sorted(folder.copies) if files.selected(name, selection)]
    run.set(outputs=fetch(folder, names, run.store, f"{run.path}/outputs", "outputs"))
    if names:
        log.info("%s in the store", counted(len(names), "output file"))
    else:
        log.warning("no file in output_dir matches 'outputs' (%s)", ", ".join(patterns))
