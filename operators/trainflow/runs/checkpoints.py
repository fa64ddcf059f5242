"""A run's checkpoints between its cluster and the store: bringing them home, and choosing where to resume."""

import posixpath
from collections.abc import Sequence

from trainflow.artifacts.checkpoints import (
    Candidate,
    Inventory,
    Stored,
    as_source,
    oldest_first,
    restore,
    search_folder,
    to_resume_from,
    worth_keeping,
)
from trainflow.artifacts.download import Vanished
from trainflow.events import log
from trainflow.humanize import human_size
from trainflow.runs.record import AttemptRecord, Record
from trainflow.runs.run import Run
from trainflow.transport.host import Host


def hosts_after(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> list[Host]:
    """A host that is only slow to answer must not make its shards look missing; a dead one cannot be waited for."""
    awaited = () if attempt.cause in ("node_failure", "cannot_start") else attempt.hosts
    return run.backend.hosts((*also, *awaited))


def take_inventory(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> Inventory:
    model = run.config.model
    assert model.checkpoints
    world_size = None if model.launcher.type in ("script", "nodes") else model.world_size
    hosts = hosts_after(run, attempt, also)
    return Inventory(hosts, run.folder, model.checkpoints, world_size, finished=attempt.cause == "completed")


def all_checkpoints(run: Run, inventory: Inventory) -> list[Stored | Candidate]:
    """Oldest first. Of a checkpoint that is in both places, the cluster's copy."""
    known: list[Stored | Candidate] = [*run.read().checkpoints, *inventory.complete]
    return oldest_first(list({checkpoint.label: checkpoint for checkpoint in known}.values()))


def fetch_newest(run: Run, inventory: Inventory, live: bool = False) -> None:
    """Copy those of the newest checkpoints that the store lacks, newest first, and prune only afterwards."""
    settings = run.config.model.checkpoints
    assert settings
    stored = {checkpoint.label for checkpoint in run.read().checkpoints}
    for candidate in reversed(worth_keeping(all_checkpoints(run, inventory), settings.keep)):
        if isinstance(candidate, Candidate) and candidate.label not in stored:
            try:
                _adopt(run, inventory.fetch(candidate, run.store, run.checkpoints, live), settings.keep)
            except Vanished:
                log.info("%s changed while it was being copied, so that copy was thrown away", candidate.found.path)


def _adopt(run: Run, checkpoint: Stored, keep: int) -> None:
    def add(record: Record) -> None:
        others = [
            other for other in record.checkpoints if (other.name, other.step) != (checkpoint.name, checkpoint.step)
        ]
        record.checkpoints = worth_keeping([*others, checkpoint], keep)
        record.checkpoint = record.checkpoints[-1]

    before = {other.label for other in run.read().checkpoints}
    for label in before - {other.label for other in run.update(add).checkpoints}:
        run.store.remove(f"{run.checkpoints}/{label}")
    log.info(
        "checkpoint %s (%s) is in the store, verified", checkpoint.name or "output_dir", human_size(checkpoint.bytes)
    )


def resume_point(run: Run, last: AttemptRecord, next_hosts: Sequence[str]) -> str:
    """Leave every host with the newest complete checkpoint and no torn one. Returns its path there, or ''."""
    settings, cluster = run.config.model.checkpoints, run.config.cluster
    if not settings:
        return ""
    inventory = take_inventory(run, last, next_hosts)
    for torn in inventory.torn:
        log.warning("moving %s aside: %s", torn.path, torn.flaw)
    inventory.set_aside(f"{run.folder.torn}/{last.number}")
    best = to_resume_from(all_checkpoints(run, inventory))
    if not best:
        return ""
    hosts, folder = inventory.folder.hosts, search_folder(run.folder, settings)
    separate = not cluster.has_one_filesystem
    # One with no step is about to be overwritten, so a good copy is put out of the program's reach first.
    if isinstance(best, Candidate) and (separate or best.step is None):
        known = next((stored for stored in run.read().checkpoints if stored.label == best.label), None)
        if not known:
            known = inventory.fetch(best, run.store, run.checkpoints, live=False)
            _adopt(run, known, settings.keep)
        best = known if separate else best
    if isinstance(best, Stored):
        restore(hosts, cluster.root, run.folder, settings, as_source(best, run.store, run.checkpoints))
        return posixpath.join(folder, best.name).rstrip("/")
    if best.found.pointer:
        hosts[0].write(posixpath.join(folder, best.found.pointer[0]), best.found.pointer[1])
    return posixpath.join(folder, best.found.path).rstrip("/")
