"""A run ends: its job is gone, what it made is verified in the store, and only then is its state final."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from trainflow.agent import files
from trainflow.agent.layout import CODE_ARCHIVE
from trainflow.artifacts.checkpoints import Inventory
from trainflow.artifacts.download import Folder, Vanished, download
from trainflow.artifacts.patterns import rules
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import counted
from trainflow.runs import ending
from trainflow.runs.checkpoints import fetch_newest, hosts_after, take_inventory
from trainflow.runs.metrics import collect_metrics
from trainflow.runs.patience import only_warning, patiently
from trainflow.runs.pointers import mark_latest
from trainflow.runs.record import AttemptRecord, Record, State, now
from trainflow.runs.run import Run, assign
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
        error = _fetch_checkpoints(run, last, warnings) if run.config.model.checkpoints else None
        _fetch_outputs(run, hosts)
        # `gc` must leave whatever may still be wanted: files in no known layout, and the shards of a silent host.
        everyone = run.config.cluster.has_one_filesystem or set(last.hosts) <= {host.name for host in hosts}
        whole = everyone and not (error and last.cause == "completed")
        error = error if last.cause == "completed" else None
    except Unreachable:
        raise
    except TrainflowError as problem:
        error, whole = f"training ended, but collecting failed: {problem}", False
    for what, fetch in (("logs", _fetch_logs), ("metrics", collect_metrics), ("code package", _fetch_code)):
        with only_warning(f"could not collect the {what}", unless=(Unreachable,)):
            fetch(run, hosts)
    state: State = "cancelled" if last.cause == "cancelled" or record.state == "cancelled" else "failed"
    if last.cause != "completed":
        error = "\n".join(filter(None, (record.error or ending.describe_failure(last), error)))
    else:
        state = "failed" if error else "succeeded"

    def finish(current: Record) -> None:
        if (current.owner, len(current.attempts)) != (record.owner, len(record.attempts)):
            raise _restarted(run)
        assign(current, state=state, error=error, warnings=warnings, ended_at=now(), collected=whole)

    final = run.update(finish)
    with only_warning("could not mark the run's folder as collected"):
        for host in hosts if whole else ():
            host.write(run.folder.collected, "")
    return final


def _restarted(run: Run) -> TrainflowError:
    return TrainflowError(f"run {run.id} was started again meanwhile, so it is not collected now")


def _fetch_checkpoints(run: Run, last: AttemptRecord, warnings: list[str]) -> str | None:
    """Returns why the run has no checkpoint, if it has none."""
    fetch_newest(run, inventory := take_inventory(run, last))
    kept = run.read().checkpoints
    for name in set(run.store.names(run.checkpoints)) - {checkpoint.label for checkpoint in kept}:
        run.store.remove(f"{run.checkpoints}/{name}")  # What a killed collection left.
    if not kept:
        return _no_checkpoint(inventory)
    furthest = max(checkpoint.step or 0 for checkpoint in kept)
    warnings += [
        f"{torn.path} was not collected: {torn.flaw}"
        for torn in inventory.torn
        if torn.step is None or torn.step > furthest
    ]
    unnumbered = {each.found.path for each in inventory.complete if each.step is None} - {each.name for each in kept}
    if unnumbered:
        warnings.append(
            f"{', '.join(sorted(unnumbered)[:5])} stayed on the cluster; raise checkpoints.keep to have more"
        )
    for warning in warnings:
        log.warning("%s", warning)
    return None


def _no_checkpoint(inventory: Inventory) -> str:
    start = f"every rank exited 0, but there is no complete checkpoint under {inventory.folder.path}"
    if inventory.torn:
        return f"{start}: " + "; ".join(f"{found.path}: {found.flaw}" for found in inventory.torn[-3:])
    if names := sorted(inventory.folder.copies):
        return f"{start}. It holds {', '.join(names[:5])}; describe your layout with checkpoints.pattern"
    return f"{start}; have the program save to {{{{ output_dir }}}}, or set checkpoints.path"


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
    folder, selection = Folder(hosts, run.folder.output), rules(patterns)
    names = [name for name in sorted(folder.copies) if files.selected(name, selection)]
    run.set(outputs=folder.fetch(names, run.store, f"{run.path}/outputs", "outputs"))
    if names:
        log.info("%s in the store", counted(len(names), "output file"))
    else:
        log.warning("no file in output_dir matches 'outputs' (%s)", ", ".join(patterns))
