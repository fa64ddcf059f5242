"""A run ends: its job is gone, what it made is verified in the store, and only then is its state final."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.layout import CODE_ARCHIVE
from trainflow.artifacts.download import Folder, Vanished, download
from trainflow.artifacts.patterns import rules
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import counted
from trainflow.runs import ending
from trainflow.runs.checkpoints import hosts_after, take_inventory
from trainflow.runs.last_checkpoints import collect_checkpoints, unreplaced_torn
from trainflow.runs.metrics import collect_metrics, divergence, mismatches
from trainflow.runs.patience import only_warning, patiently
from trainflow.runs.pointers import mark_latest
from trainflow.runs.record import Record, State, now
from trainflow.runs.run import Run, assign
from trainflow.runs.side_files import collect_side_files
from trainflow.transport.host import Host

_LOG = re.compile(r"logs/.+|[^/]+\.(log|out|sbatch|yaml)")
"""In an attempt's folder: what was printed, and what was submitted."""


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
            raise _restarted(run)
        record = _gather(run, record)
    if record.state == "succeeded":
        mark_latest(run.store, record)
    return record


def _gather(run: Run, record: Record) -> Record:
    last = record.attempts[-1]
    hosts = hosts_after(run, last)
    warnings: list[str] = []
    try:
        has_checkpoints = run.config.model.checkpoints
        inventory, error = collect_checkpoints(run, last) if has_checkpoints else (take_inventory(run, last), None)
        warnings += [f"{save.name} was not collected: {save.flaw}" for save in unreplaced_torn(run, inventory)]
        _fetch_outputs(run, hosts)
        warnings += collect_side_files(run, inventory)
        # It can be collected again: once the model's file describes its layout, or a silent host is back.
        everyone = run.config.cluster.has_one_filesystem or set(last.hosts) <= {host.name for host in hosts}
        whole = everyone and not (error and last.cause == "completed")
        error = error if last.cause == "completed" else None
    except Unreachable:
        raise
    except TrainflowError as problem:
        error, whole = f"training ended, but collecting failed: {problem}", False
    for what, fetch in (("logs", _fetch_logs), ("metrics", collect_metrics), ("code package", _fetch_code)):
        with only_warning(f"could not collect the {what}", unless=(Unreachable,)):
            warnings += fetch(run, hosts) or []
    state: State = "cancelled" if last.cause == "cancelled" or record.state == "cancelled" else "failed"
    if last.cause != "completed":
        error = "\n".join(filter(None, (record.error or ending.describe_failure(last), error)))
    else:
        error = error or divergence(run)
        state = "failed" if error else "succeeded"
        warnings += [] if error else mismatches(run)
    for warning in warnings:
        log.warning("%s", warning)

    def finish(current: Record) -> None:
        if (current.owner, len(current.attempts)) != (record.owner, len(record.attempts)):
            raise _restarted(run)
        assign(current, state=state, error=error, warnings=warnings, ended_at=now(), collected=whole)

    final = run.update(finish)
    with only_warning("could not mark the run's folder as collected"):
        for host in hosts if whole else ():
            host.write(run.folder.collected, "")
    return final


def collect_the_rest(run: Run) -> Record:
    """After `collect`, store what it left on the cluster for its size, or because it was torn."""
    record = run.read()
    if record.attempts:
        if not any(host.exists(run.folder.marker) for host in hosts_after(run, record.attempts[-1])):
            raise TrainflowError(f"{run.folder.path} is gone from the cluster, so the store has all that is left")
        patiently(lambda: collect_side_files(run, take_inventory(run, record.attempts[-1]), everything=True))
    stale = [warning for warning in record.warnings if "--all" in warning and not run.read().left]
    return run.set(warnings=[warning for warning in record.warnings if warning not in stale])


def _restarted(run: Run) -> TrainflowError:
    return TrainflowError(f"run {run.id} was started again meanwhile, so it is not collected now")


def _fetch_code(run: Run, hosts: Sequence[Host]) -> None:
    """For a hand-written DAG, whose code was packaged before there was a run."""
    if run.read().code and not run.store.names(f"{run.path}/{posixpath.dirname(CODE_ARCHIVE)}"):
        with contextlib.suppress(Vanished):
            download(hosts[0], run.folder.code_archive, run.store, f"{run.path}/{CODE_ARCHIVE}")


def _fetch_logs(run: Run, hosts: Sequence[Host]) -> None:
    for host in hosts:
        for name, (size, *_) in host.call("requests.survey", folder=run.folder.attempts).items():
            number, _, rest = name.partition("/")
            if size and _LOG.fullmatch(rest):
                with contextlib.suppress(Vanished):
                    target = f"{run.path}/logs/attempt-{number}/{posixpath.basename(rest)}"
                    download(host, posixpath.join(run.folder.attempts, name), run.store, target)


def _fetch_outputs(run: Run, hosts: Sequence[Host]) -> None:
    if not (patterns := run.config.model.outputs):
        return
    folder, selection = Folder.survey(hosts, run.folder.output), rules(patterns)
    names = [name for name in sorted(folder.copies) if files.selected(name, selection)]
    run.set(outputs=folder.fetch(names, run.store, f"{run.path}/outputs", "outputs"))
    if names:
        log.info("%s in the store", counted(len(names), "output file"))
    else:
        log.warning("no file in output_dir matches 'outputs' (%s)", ", ".join(patterns))
