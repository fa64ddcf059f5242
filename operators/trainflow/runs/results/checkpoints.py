"""A run's checkpoints between its cluster and the store: which to store, and from which to resume."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from trainflow.agent import files, policy
from trainflow.agent.checkpoints import resuming
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import Candidate, Choice, Save, Stored, choose, current, resume_points
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import StoredSaves
from trainflow.agent.protocol.layout import FORMAT, RunFolder
from trainflow.agent.protocol.requests import Disk
from trainflow.artifacts import checkpoints
from trainflow.artifacts.download import Vanished
from trainflow.artifacts.search import goal_of, search_for
from trainflow.events import log
from trainflow.humanize import human_size
from trainflow.plugins import FORMATS
from trainflow.runs.retrying import only_warning
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote


def remotes_after(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> list[Remote]:
    """Waits for the attempt's hosts, so that their shards do not look missing, unless one of them may be dead."""
    awaited = () if attempt.cause in ("node_failure", "cannot_start") else attempt.hosts_with_files
    return run.workspace(attempt).backend.remotes((*also, *awaited))


def take_inventory(run: Run, attempt: AttemptRecord, also: Sequence[str] = ()) -> Inventory:
    return inventory_on(remotes_after(run, attempt, also), run.workspace(attempt).folder, run, attempt)


def inventory_on(remotes: Sequence[Remote], folder: RunFolder, run: Run, attempt: AttemptRecord) -> Inventory:
    record = run.read()
    codes = list(dict.fromkeys(folder.code(each.code_sha256) for each in record.attempts))
    search, plugins = search_for(run.workspace(attempt).config.model, codes), list(FORMATS.working.values())
    return Inventory(remotes, folder, search, record.checkpoints, attempt.cause == "completed", plugins)


def _suspects(record: Record) -> set[str]:
    return policy.suspects([attempt.outcome for attempt in record.attempts])


def trusted(record: Record, inventory: Inventory) -> list[Candidate | Stored]:
    suspects = _suspects(record)
    return [save for save in inventory.saves if save.label not in suspects]


def chosen(run: Run, inventory: Inventory) -> Choice[Candidate | Stored]:
    return choose(trusted(run.read(), inventory), goal_of(run.config.model))


def worth_storing(run: Run, inventory: Inventory) -> list[Candidate | Stored]:
    """The newest resume point, the result, and the earlier resume points that `keep` asks for."""
    assert run.config.model.checkpoints
    choice = chosen(run, inventory)
    result, newest_first = choice.result, choice.points[::-1][: run.config.model.checkpoints.keep]
    return list({save.label: save for save in (*newest_first[:1], result, *newest_first[1:]) if save}.values())


def store(run: Run, inventory: Inventory, saves: Iterable[Candidate | Stored], live: bool = False) -> list[Candidate]:
    """Copy those that the store lacks, and prune only after each. Returns those that changed while being copied."""
    changed = []
    for save in saves:
        if isinstance(save, Candidate) and not is_stored(run.read(), save):
            try:
                stored = checkpoints.fetch(inventory, save, run.store, run.checkpoints, live, run.config.cluster)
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
    facts = {save.label: save.facts for save in inventory.saves}

    def update(record: Record) -> None:
        known = {save.label: replace(save, **facts.get(save.label, {})) for save in (*record.checkpoints, *new)}
        suspects = [known.pop(label) for label in _suspects(record) & known.keys()]
        choice = choose(list(known.values()), goal_of(model))
        points, result = choice.points, choice.result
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
    stored = run.update(update).checkpoints
    for label in before - {save.label for save in stored}:
        run.store.remove(f"{run.checkpoints}/{label}")
    if not final:
        with only_warning("cannot tell the job what the store holds"):
            in_parallel(lambda remote: tell_of_stored(remote, inventory.run, stored), inventory.remotes)


def tell_of_stored(remote: Disk, folder: RunFolder, stored: Sequence[Stored]) -> None:
    document = StoredSaves(format=FORMAT, saves=[asdict(save) for save in stored])
    remote.call(files.write, folder.stored, json.dumps(document).encode())


def resume_point(run: Run, last: AttemptRecord, next_hosts: Sequence[str]) -> str:
    """Leave every host with the newest whole checkpoint and no torn one. Returns its path there, or ''."""
    cluster, folder = run.config.cluster, run.workspace().folder
    if not run.config.model.checkpoints:
        return ""
    # If the last attempt ran on another cluster, only what is in the store can be resumed from.
    name = run.config.model.cluster
    here = last if last.cluster == name and not last.abandoned else AttemptRecord(number=0, cluster=name)
    remotes = remotes_after(run, here, next_hosts)
    inventory = inventory_on(remotes, folder, run, here)
    suspects = [save for save in inventory.saves if save.label == last.suspect]
    for torn in inventory.torn:
        log.warning("moving %s aside: %s", torn.name, torn.flaw)
    for suspect in suspects:
        log.warning("moving %s aside: attempt %d failed on it, so the one before is tried", suspect.name, last.number)
    store(run, inventory, suspects)
    resuming.set_aside(inventory, [*inventory.torn, *suspects], f"{folder.torn}/{last.number}")
    if not (needed := chosen(run, inventory).for_resuming):
        return ""

    def is_in_place(save: Save) -> bool:
        return isinstance(save, Candidate) and not save.is_kept and cluster.has_one_filesystem

    # One with no step is about to be overwritten, so it is copied to the store first.
    store(run, inventory, [save for save in reversed(needed) if not is_in_place(save) or save.step is None])
    resuming.redirect(inventory, [*inventory.torn, *suspects], needed[-1])
    in_store = {save.label: save for save in run.read().checkpoints}
    for save in needed:
        if is_in_place(save) or save.label not in in_store:
            resuming.point_at(inventory, save, remotes)
        else:
            source = checkpoints.as_source(in_store[save.label], run.store, run.checkpoints)
            checkpoints.restore(remotes, inventory.folder_of(save).path, cluster, folder, source)
    return resuming.path_to_load(inventory, needed[-1])
