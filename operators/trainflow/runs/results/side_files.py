"""All else that a run wrote: it is stored under files/ up to a size, and what stays on the cluster is listed."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainflow.agent.checkpoints.areas import Area
from trainflow.agent.checkpoints.formats.names import is_report
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.reading.written import BULK
from trainflow.agent.checkpoints.saves import Candidate, Save, Stored, superseded
from trainflow.artifacts.checkpoints import outputs_as_source, restore
from trainflow.artifacts.download import fetch_as_they_are
from trainflow.events import log
from trainflow.humanize import counted, human_size
from trainflow.runs.results.checkpoints import trusted
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.keys.cluster import Cluster
from trainflow.transport.remote import Remote

MAX_FILES = 10_000
_LISTED = 1000
_FIRST = {"best": 0, "final": 0, "export": 1}


class Item(NamedTuple):
    """A save or a lone file that is not in the store. It is taken whole or not at all."""

    area: Area
    name: str
    files: Sequence[str]
    save: Save | None = None
    is_torn: bool = False

    @property
    def path(self) -> str:
        return posixpath.join(self.area.folder.path, self.name).rstrip("/")

    @property
    def bytes(self) -> int:
        return sum(map(self.area.folder.size, self.files))


def replaced(record: Record, inventory: Inventory) -> list[Save]:
    """Saves on the cluster, whole or torn, that a later whole one has made needless."""
    whole = trusted(record, inventory)
    older = {save.label for save in superseded(whole, inventory.torn)} - {save.label for save in record.checkpoints}
    return [save for save in (*inventory.complete, *inventory.torn) if save.label in older]


def unstored(record: Record, inventory: Inventory, side_files: Mapping[str, str]) -> Iterator[Item]:
    """What the run wrote that is neither superseded nor in the store, counting `side_files` as there."""
    needless = {save.label for save in replaced(record, inventory)}
    elsewhere = {*side_files, *(f"output_dir/{name}" for name in record.outputs)}
    for key, area in inventory.areas.items():
        stored = _dates([save for save in record.checkpoints if inventory.area_of(save) == key])
        newer = (name for name in area.folder.copies if area.folder.modified(name) > stored.get(name, -1))
        lacking = {name for name in newer if f"{area.label}/{name}" not in elsewhere}
        saves = [save for save in (*inventory.complete, *inventory.torn) if save.area == key]
        parts: set[str] = set()
        for save in saves:
            if save.label in needless:
                parts.update(name for name in save.files if not _outlives(name, save))
            else:
                parts.update(save.files)
                if lacking.intersection(save.files):
                    yield Item(area, save.name, save.files, save, bool(save.flaw))
        yield from (Item(area, name, [name]) for name in sorted(lacking - parts))
    # What was set aside is needless only once a later attempt has saved something.
    since = max((each.number for each in record.attempts if each.progress or each.cause == "completed"), default=1)
    aside, stored = inventory.aside, _dates(record.checkpoints)
    for path in sorted(aside.folder.copies):
        attempt, _, name = path.partition("/")
        is_stored = f"{aside.label}/{path}" in elsewhere or aside.folder.modified(path) <= stored.get(name, -1)
        if int(attempt) >= since and not is_stored:
            yield Item(aside, path, [path], is_torn=True)


def _outlives(name: str, save: Candidate) -> bool:
    """Samples, reports and event files inside a whole folder are not superseded with it."""
    return not save.flaw and name != save.name and bool(BULK.search(name) or is_report(name))


def _dates(saves: Sequence[Stored]) -> dict[str, float]:
    """For each of their files, the latest time at which a stored version of it may have been written."""
    ordered = sorted(saves, key=lambda save: save.written_at)
    return {posixpath.join(save.base, name): save.written_at for save in ordered for name in save.files}


def collect_side_files(run: Run, inventory: Inventory, cluster: Cluster, everything: bool = False) -> list[str]:
    """Returns the warnings for the record. With `everything` there is no limit, and only what is lacking is copied."""
    record, room = run.read(), run.config.model.collect.max_size
    items = list(unstored(record, inventory, record.files if everything else {}))
    # Models first, and then as many files as possible.
    items.sort(key=lambda item: (_FIRST.get(item.save.role, 2) if item.save else 2, item.bytes))
    taken: dict[str, set[str]] = defaultdict(set)
    count = 0
    for item in items:
        if everything or (not item.is_torn and item.bytes <= room and count + len(item.files) <= MAX_FILES):
            room, count = room - item.bytes, count + len(item.files)
            taken[item.area.folder.path].update(item.files)
    stored = dict(record.files)
    for folder, label, _ in (*inventory.areas.values(), inventory.aside):
        target = f"{run.path}/files/{label}"
        hashes = fetch_as_they_are(folder, sorted(taken[folder.path]), run.store, target, label, cluster)
        stored |= {f"{label}/{name}": sha256 for name, sha256 in hashes.items()}
    if count:
        log.info("%s in the store", counted(count, "other file"))
    left = sorted(unstored(record, inventory, stored), key=lambda item: -item.bytes)
    run.set(files=stored, left={item.path: item.bytes for item in left[:_LISTED]})
    too_large = describe([item for item in left if not item.is_torn])
    if not too_large:
        return []
    limits = f"{human_size(run.config.model.collect.max_size)} (collect.max_size) and {MAX_FILES:,} files"
    cure = f"'trainflow collect {run.id} --all' fetches the rest"
    return [f"not collected, beyond the limit of {limits}: {too_large}; {cure}"]


def restore_side_files(run: Run, remote: Remote, workdir: str | None = None) -> None:
    """Bring what a program left on another cluster or in an earlier run, so that it can go on with its logs and tables.

    That is its output_dir and, if `workdir` says where to put it, what it wrote beside its code.
    """
    record, workspace = run.read(), run.workspace()
    places = []
    for label, target in (("output_dir", workspace.folder.output), ("workdir", workdir)):
        inside = {name.partition("/")[2]: sha for name, sha in record.files.items() if name.startswith(f"{label}/")}
        places += [(f"files/{label}", inside, target)] if target else []
    for folder, hashes, target in (*places, ("outputs", record.outputs, workspace.folder.output)):
        if hashes:
            source = outputs_as_source(hashes, run.store, f"{run.path}/{folder}", ())
            restore([remote], target, workspace.config.cluster, workspace.folder, source)


def describe(items: Sequence[Item]) -> str:
    """The largest few by name, and the sum. Empty if there are none."""
    largest = sorted(items, key=lambda item: -item.bytes)
    shown = [f"{item.area.label}/{item.name}".rstrip("/") + (" (torn)" if item.is_torn else "") for item in largest[:5]]
    more = f" and {len(items) - len(shown):,} more" if len(items) > len(shown) else ""
    return f"{', '.join(shown)}{more} ({human_size(sum(item.bytes for item in items))})" if items else ""
