"""A run's checkpoints between its cluster and the store: which to store, and from which to resume."""

import itertools
import posixpath
from collections.abc import Iterable, Sequence

from trainflow.agent.protocol.layout import RunFolder
from trainflow.artifacts import checkpoints
from trainflow.artifacts.download import Vanished
from trainflow.artifacts.inventory import Candidate, Inventory
from trainflow.artifacts.saves import Choice, Save, Stored, choose, current, resume_points
from trainflow.events import log
from trainflow.humanize import human_size
from trainflow.runs.state.record import AttemptRecord, Record
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote


def remotes_after(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> list[Remote]:
    """Waits for the attempt's hosts, so that their shards do not look missing, unless one of them may be dead."""
    awaited = () if attempt.cause in ("node_failure", "cannot_start") else attempt.hosts
    return run.workspace(attempt).backend.remotes((*also, *awaited))


def take_inventory(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> Inventory:
    return inventory_on(remotes_after(run, attempt, also), run.workspace(attempt).folder, run, attempt)


def inventory_on(remotes: Sequence[Remote], folder: RunFolder, run: Run, attempt: AttemptRecord) -> Inventory:
    record = run.read()
    codes = list(dict.fromkeys(folder.code(each.code_sha256) for each in record.attempts))
    return Inventory(
        remotes, folder, run.workspace(attempt).config.model, codes, record.checkpoints, attempt.cause == "completed"
    )


def _suspects(record: Record) -> set[str]:
    """The labels of checkpoints that an attempt failed to resume from. One is cleared if the one before fails too."""
    pairs = itertools.zip_longest(record.attempts, record.attempts[1:])
    return {each.suspect for each, then in pairs if each.suspect and not (then and then.cause == "program_error")}


def trusted(record: Record, inventory: Inventory) -> list[Candidate | Stored]:
    suspects = _suspects(record)
    return [save for save in inventory.saves if save.label not in suspects]


def chosen(run: Run, inventory: Inventory) -> Choice[Candidate | Stored]:
    return choose(trusted(run.read(), inventory), run.config.model.goal)


def is_offered(save: Save) -> bool:
    """Whether a program is told to resume from it. Under its working directory, plain weights may be a download."""
    return save.role == "state" or not (save.area or "").startswith("code")


def worth_storing(run: Run, inventory: Inventory) -> list[Candidate | Stored]:
    """The newest resume point, the result, and the earlier resume points that `keep` asks for."""
    assert run.config.model.checkpoints
    points, result = chosen(run, inventory)
    newest_first = points[::-1][: run.config.model.checkpoints.keep]
    return list({save.label: save for save in (*newest_first[:1], result, *newest_first[1:]) if save}.values())


def store(run: Run, inventory: Inventory, saves: Iterable[Candidate | Stored], live: bool = False) -> list[Candidate]:
    """Copy those that the store lacks, and prune only after each. Returns those that changed while being copied."""
    changed = []
    for save in saves:
        if isinstance(save, Candidate) and not is_stored(run.read(), save):
            try:
                stored = checkpoints.fetch(inventory, save, run.store, run.checkpoints, live)
            except Vanished:
                log.info("%s changed while it was being copied, so that copy was thrown away", save.name)
                changed.append(save)
            else:
                settle(run, inventory, [stored])
                log.info("%s (%s) is in the store, verified", stored.name or "output_dir", human_size(stored.bytes))
    return changed


def is_stored(record: Record, save: Save) -> bool:
    return any(save.label == stored.label for stored in record.checkpoints)


def settle(run: Run, inventory: Inventory, new: Sequence[Stored] = (), final: bool = False) -> None:
    """Record which stored saves are the newest and the result, and remove those that are not needed any more."""
    model, overall = run.config.model, chosen(run, inventory).result
    assert model.checkpoints
    keep = model.checkpoints.keep
    # The cluster knows more by now: a score, or that a file was only an export.
    facts = {save.label: save.model_dump(include=set(Save.model_fields)) for save in inventory.saves}

    def update(record: Record) -> None:
        known = {save.label: Stored(**dict(save) | facts.get(save.label, {})) for save in (*record.checkpoints, *new)}
        suspects = [known.pop(label) for label in _suspects(record) & known.keys()]
        points, result = choose(list(known.values()), model.goal)
        record.checkpoint = points[-1] if points else None
        record.result = known.get(overall.label, result) if overall else result
        # While the run goes on, one more is kept to fall back on, even an earlier version of the same file.
        kept = points[-keep:] if final else resume_points(list(known.values()))[-max(keep, 2) :]
        kept += [save for save in suspects if not points or save.order > points[-1].order]
        kept += [record.result] if record.result else []
        # Until a resume point is stored, whatever was copied before it is kept.
        kept += [] if points else current(list(known.values()))
        record.checkpoints = sorted({save.label: save for save in kept}.values(), key=lambda save: save.order)

    before = {save.label for save in (*run.read().checkpoints, *new)}
    for label in before - {save.label for save in run.update(update).checkpoints}:
        run.store.remove(f"{run.checkpoints}/{label}")


def resume_point(run: Run, last: AttemptRecord, next_hosts: Sequence[str]) -> str:
    """Leave every host with the newest whole checkpoint and no torn one. Returns its path there, or ''."""
    cluster, folder = run.config.cluster, run.workspace().folder
    if not run.config.model.checkpoints:
        return ""
    # If the last attempt ran on another cluster, only what is in the store can be resumed from.
    name = run.config.model.cluster
    here = last if last.cluster == name else AttemptRecord(number=0, cluster=name)
    inventory = take_inventory(run, here, next_hosts)
    suspects = [save for save in inventory.saves if save.label == last.suspect]
    for torn in inventory.torn:
        log.warning("moving %s aside: %s", torn.name, torn.flaw)
    for suspect in suspects:
        log.warning("moving %s aside: attempt %d failed on it, so the one before is tried", suspect.name, last.number)
    store(run, inventory, suspects)
    checkpoints.set_aside(inventory, [*inventory.torn, *suspects], f"{folder.torn}/{last.number}")
    points, result = chosen(run, inventory)
    if not points or not is_offered(points[-1]):
        return ""
    newest = points[-1]
    # A framework expects its best model to be there still. The newest comes last, so that pointers name it.
    is_needed = result and result is not newest and (result.role == "best" or result.score)
    needed = [result, newest] if result and is_needed else [newest]
    separate = not cluster.has_one_filesystem
    # One with no step is about to be overwritten, so it is copied to the store first.
    store(run, inventory, [save for save in reversed(needed) if separate or save.step is None])
    checkpoints.redirect(inventory, [*inventory.torn, *suspects], newest)
    in_store = {save.label: save for save in run.read().checkpoints}
    for save in needed:
        if isinstance(save, Candidate) and not (separate and save.label in in_store):
            checkpoints.point_at(inventory, save)
        else:
            source = checkpoints.as_source(in_store[save.label], run.store, run.checkpoints)
            checkpoints.restore(inventory.folder_of(save), cluster.root, folder, source)
    return posixpath.join(inventory.folder_of(newest).path, newest.name).rstrip("/")
