"""Everything that a run has written on a cluster, at one moment: whole saves, torn saves and other files."""

from __future__ import annotations

import hashlib
import posixpath
import re
from dataclasses import fields, replace
from functools import cached_property
from typing import Callable, Iterable, Sequence, TypeVar

from trainflow.agent import files
from trainflow.agent.checkpoints import kept
from trainflow.agent.checkpoints.areas import Area, Folder, inside, survey_areas
from trainflow.agent.checkpoints.formats import Finder, Found, Wanted, names, recognise
from trainflow.agent.checkpoints.reading import probes, scores
from trainflow.agent.checkpoints.reading.written import BULK, BY_SETUP
from trainflow.agent.checkpoints.saves import Candidate, Save, Score, Stored, current, oldest_first
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.layout import RunFolder
from trainflow.agent.protocol.recovery import Search
from trainflow.agent.protocol.replies import Probe, ScoreEntry
from trainflow.agent.protocol.requests import Disk

T = TypeVar("T")

_FROM_FOUND = {each.name for each in fields(Candidate)}


class Inventory:
    def __init__(
        self,
        remotes: Sequence[Disk],
        run: RunFolder,
        search: Search,
        stored: Sequence[Stored] = (),
        finished: bool = False,
        plugins: Sequence[Finder] = (),
    ) -> None:
        """`finished` says that the program ended cleanly, so a save that only looks unusual counts as whole."""
        self.remotes = remotes
        self.run = run
        self.search = search
        self.plugins = plugins
        self.areas = {self._key(area.folder.path): area for area in survey_areas(remotes, run, search)}
        self.first = next(iter(self.areas))
        self.stored = [replace(save, area=self.area_of(save)) for save in stored]
        found = self._recognise(finished) if search.format else []
        orders = {save.label: save.order for save in stored}
        for save in found:  # One that was written from another cluster is in none of the journals here.
            save.order = orders.get(save.label, save.order)
        self.complete = [save for save in found if not save.flaw]
        self.torn = [save for save in found if save.flaw]
        self.kept = kept.on_all(remotes, run) if search.format else []
        self._add_scores()

    @property
    def saves(self) -> list[Candidate | Stored]:
        """The whole ones. Of one that is in several places, the program's own copy."""
        known: list[Candidate | Stored] = [*self.kept, *self.stored, *self.complete]
        return list({save.label: save for save in known}.values())

    @cached_property
    def aside(self) -> Area:
        """The torn saves that were moved aside, in one folder for each attempt."""
        return Area(Folder.survey(self.remotes, self.run.torn), "torn", searched=False)

    def area_of(self, save: Save) -> str:
        """An absolute one that is not here is another cluster's."""
        is_elsewhere = save.area and save.area.startswith("/") and save.area not in self.areas
        return self.first if is_elsewhere or not save.area else save.area

    def folder_of(self, save: Save) -> Folder:
        path = posixpath.normpath(posixpath.join(self.run.path, self.area_of(save)))
        area = self.areas.get(self._key(path))
        return area.folder if area else Folder(self.remotes, path, {})

    def source_of(self, save: Candidate) -> Folder:
        """Where its files can be read."""
        return self.kept_folder(save) if save.is_kept else self.folder_of(save)

    def kept_folder(self, save: Save) -> Folder:
        return Folder.survey(self.remotes, self.run.kept_copy(save.label))

    def _key(self, path: str) -> str:
        return inside(self.run.path, path).rstrip("/") or "."

    def _recognise(self, finished: bool) -> list[Candidate]:
        """Checkpoints under the working directory count only if there are none under output_dir."""
        candidates: list[Candidate] = []
        for key, area in self.areas.items():
            taken = {save.role for save in candidates if save.wanted and save.area == self.first} - {"other"}
            is_workdir = key == "." or (key.startswith("code") and "/" not in key)
            for found in self._found_in(area):
                is_needed = "state" not in taken and (found.role == "state" or not taken)
                flaw = found.flaw or (None if finished else found.doubt)
                judged = replace(found, wanted=found.wanted and area.searched and is_needed, flaw=flaw)
                candidates.append(_candidate(_in_workdir(judged) if is_workdir else judged, key, area.folder))
        return candidates

    def _found_in(self, area: Area) -> list[Found]:
        folder, search = area.folder, self.search
        stamps = {name: folder.stamp(name) for name in folder.copies if folder.stamp(name).attempt != BY_SETUP}
        probed: dict[str, Probe] = {}
        for name, answer in _ask(folder, probes.probe, [name for name in stamps if not BULK.search(name)]):
            if name not in probed or probed[name].whole:  # Every host's copy must be whole.
                probed[name] = Probe(*answer)
        wanted = Wanted(search.format, search.pattern, search.complete_when)
        return recognise(stamps, probed, wanted, search.world_size, self.plugins)

    def _add_scores(self) -> None:
        """The newest save in a folder holds the framework's latest scores for all the saves there."""
        saves = current(self.saves)
        for save in self.complete:
            if save.name.endswith(".ckpt") and (values := names.scores(save.name)):
                save.score = Score(values=values)
        whole = [save for save in oldest_first(self.complete) if any(map(scores.HOLDERS.search, save.files))]
        newest = {(save.area, posixpath.dirname(save.name), save.role): save for save in whole}
        holders = [save for save in whole if save.format == "orbax" or any(save is each for each in newest.values())]
        for holder in holders:
            holding = [name for name in holder.files if scores.HOLDERS.search(name)]
            for _, entries in _ask(self.folder_of(holder), scores.read, holding):
                for entry in (ScoreEntry(*each) for each in entries):
                    scored = holder if entry.path is None else _named_by(entry.path, saves, holder)
                    if scored:
                        scored.score = Score(values=entry.scores, monitor=entry.monitor, goal=entry.goal)
        called_best = [save for save in saves if save.score and save.score.monitor and not save.score.goal]
        if called_best:
            best = called_best[-1]
            for export in self.complete:
                if export.role != "state" and export.order > best.order and self._same_weights(export, best):
                    export.score = best.score

    def _same_weights(self, export: Candidate, best: Candidate | Stored) -> bool:
        """As after load_best_model_at_end. Read on the cluster, and only if names and sizes agree."""
        weights = [name for name in export.files if name.endswith((".safetensors", "model.bin"))]

        def sha256(save: Candidate | Stored, name: str) -> str | None:
            if isinstance(save, Stored):
                return save.files.get(name)
            folder, path = self.source_of(save), posixpath.join(save.name, name)
            remote = next(iter(folder.copies.get(path, ())), None)
            return remote.call(files.sha256_of, posixpath.join(folder.path, path)) if remote else None

        inner = map(posixpath.basename, weights)
        known = ((name, sha256(best, name)) for name in inner)
        return bool(weights) and all(digest and digest == sha256(export, name) for name, digest in known)


def _ask(
    folder: Folder, request: Callable[[str, list[str]], dict[str, T]], wanted: Sequence[str]
) -> Iterable[tuple[str, T]]:
    """What each host says of those of the files that it has."""

    def on(remote: Disk) -> dict[str, T]:
        own = [name for name in wanted if remote in folder.copies[name]]
        return remote.call(request, folder.path, own) if own else {}

    return (pair for answers in in_parallel(on, folder.remotes) for pair in answers.items())


def _in_workdir(found: Found) -> Found:
    """Downloads and caches are here too, so a file counts as a resume point only if its name says that it is one."""
    if found.format == "own":
        return found
    if found.role == "other" or names.is_download(found.path):
        return replace(found, role="other", wanted=False)
    if (
        not found.wanted and names.training_folder(found.path) and found.role != "state"
    ):  # In a subfolder, so probably not the run's model.
        return replace(found, role="other")
    is_plain = found.format in ("torch", "safetensors", "keras") and found.role in ("state", "export")
    if not is_plain or names.named_step(found.path) is not None or names.is_for_resuming(found.path):
        return found
    is_model = found.path not in found.files or names.suggests_training(found.path)
    is_export = is_model and (found.wanted or not names.training_folder(found.path))
    return replace(found, role="export" if is_export else "other")


def _candidate(found: Found, area: str, folder: Folder) -> Candidate:
    stamps = [max(folder.copies[name].values(), key=lambda stamp: stamp.modified) for name in found.files]
    versions = [(name, stamp[:2]) for name, stamp in zip(found.files, stamps)]
    version = hashlib.sha256(repr(versions).encode()).hexdigest()[:8]
    return Candidate(
        **{key: value for key, value in vars(found).items() if key in _FROM_FOUND},
        name=found.path,
        label=version if found.step is None else f"step-{found.step}-{version}",
        area=area,
        bytes=sum(stamp.size for stamp in stamps),
        written_at=max(stamp.modified for stamp in stamps) / 1e9,
    )


def _named_by(path: str, saves: Sequence[Candidate | Stored], holder: Candidate) -> Candidate | Stored | None:
    """The save that a path refers to. The program may have recorded a relative path, or one through a link."""
    theirs = re.sub(r"\.ckpt$", "", f"/{posixpath.normpath(path)}")

    def ours(save: Save) -> str:
        return re.sub(r"\.ckpt$", "", f"/{save.name}")

    named = [save for save in saves if theirs.endswith(ours(save)) or ours(save).endswith(theirs)]
    training = names.training_folder(holder.name)
    return max(named, key=lambda save: (names.training_folder(save.name) == training, len(save.name)), default=None)
