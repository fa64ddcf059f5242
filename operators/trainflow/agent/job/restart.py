"""Does within a job what the controller does between two: decides on the next attempt, and readies its checkpoint.

The store is out of the job's reach, so what the controller would copy there goes into the run's `kept` folder.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import threading
import time
from dataclasses import asdict
from typing import Sequence

from trainflow.agent import files, policy
from trainflow.agent.checkpoints import kept, resuming
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import SETTLE_SECONDS, Candidate, Stored, choose, resume_points
from trainflow.agent.job import carrying
from trainflow.agent.job.context import Context
from trainflow.agent.job.crew import Crew
from trainflow.agent.job.logbook import Logbook
from trainflow.agent.observations import Observed, Outcome
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import Diagnosis
from trainflow.agent.protocol.requests import Disk
from trainflow.agent.serve import storage

_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 15
_PAUSE_PER_SECOND_OF_LOOKING = 20


class _Saves:
    """The run's saves on all of the job's disks, at one moment."""

    def __init__(self, context: Context, crew: Crew) -> None:
        assert context.launch.restart
        self.settings, self.run = context.launch.restart, context.folder.run
        self.disks = crew.disks
        known = (files.patiently(lambda: files.read_json(self.run.stored)) or {"saves": []})["saves"]
        self.inventory = Inventory(self.disks, self.run, self.settings.search, list(map(Stored.from_json, known)))

    def trusted(self, history: Sequence[Outcome]) -> list[Candidate | Stored]:
        suspects = policy.suspects(history)
        return [save for save in self.all if save.label not in suspects]

    @property
    def all(self) -> list[Candidate | Stored]:
        """A kept copy is within reach, so it comes before the store's."""
        copies = {save.label: save for save in self.inventory.kept}
        return [copies.get(s.label, s) if isinstance(s, Stored) else s for s in self.inventory.saves]

    def needed(self, history: Sequence[Outcome]) -> list[Candidate | Stored]:
        return choose(self.trusted(history), self.settings.goal).for_resuming

    def holds(self, disk: Disk, save: Candidate) -> bool:
        return not disk.call(storage.missing, [self.run.kept_note(save.label)])

    def copy_to_kept(self, save: Candidate, disk: Disk) -> None:
        carrying.carry(self.inventory.source_of(save), save.files, [disk], self.run.kept_copy(save.label))

    def note_as_kept(self, save: Candidate, disk: Disk) -> None:
        disk.call(kept.note, self.run.path, asdict(save))

    def thin_out(self, history: Sequence[Outcome]) -> None:
        """Keeps as many copies as the store would."""
        recent = resume_points(self.trusted(history))[-max(self.settings.keep, 2) :]
        copies = resume_points(self.inventory.kept)[-1:]
        labels = [save.label for save in (*recent, *copies, *self.needed(history))]
        labels += [outcome.suspect for outcome in history[-2:] if outcome.suspect]
        in_parallel(lambda disk: disk.call(kept.remove_all_but, self.run.path, labels), self.disks)


class Restarter:
    outcome: Outcome

    def __init__(self, context: Context, crew: Crew, book: Logbook) -> None:
        assert context.launch.restart
        self._context, self._crew, self._book = context, crew, book
        self._settings = context.launch.restart
        self._saves: _Saves | None = None
        self.has_checkpoints = bool(self._settings.search.format)

    def decide(self) -> bool:
        """Whether another attempt follows."""
        launch, status, points = self._context.launch, self._book.status, []
        job = launch.attempt if status["attempt"] > launch.attempt else None
        history = [*self._book.history, Outcome(status["attempt"], resumed_from=status["resumed_from"], in_job_of=job)]
        if self.has_checkpoints:
            self._saves = _Saves(self._context, self._crew)
            points = resuming.points_for_policy(self._saves.trusted(history))
        diagnosis = Diagnosis(cause=status["cause"], then=status.get("then"))
        if status["cause"] == "terminated":
            diagnosis["cause"] = "preempted" if launch.placement.signal_means_preemption else "killed"
        rules = policy.Rules(self._settings.restarts, self._settings.max_attempts)
        self.outcome = policy.decide(Observed(saved=diagnosis, resume_points=points), history, rules).outcome
        return self.outcome.verdict == "relaunch"

    def put_checkpoints_in_place(self) -> str | None:
        """Leave every host with the newest whole checkpoint and no torn one. Returns its path."""
        if not (saves := self._saves):
            return None
        inventory, history, number = saves.inventory, [*self._book.history, self.outcome], self.outcome.number
        needed, disks = saves.needed(history), self._crew.usable_disks
        path = resuming.path_to_load(inventory, needed[-1]) if needed else None
        if path and not re.fullmatch(self._settings.accepts, path):
            raise files.AgentError(f"the command must be written anew for {path!r}")
        for save in needed:
            if isinstance(save, Stored) and not all(self._has_as_stored(saves, disk, save) for disk in disks):
                raise files.AgentError(f"only the store has {save.name}")
        suspects = [save for save in saves.all if save.label == self.outcome.suspect]
        for torn in inventory.torn:
            self._book.say(f"moving {torn.name} aside: {torn.flaw}")
        for suspect in suspects:
            self._book.say(f"moving {suspect.name} aside: attempt {number} failed on it, so the one before is tried")
        is_spread = self._crew.has_many_disks
        # One with no step is about to be overwritten.
        to_keep = [*suspects, *(save for save in needed if is_spread or save.step is None)]
        for save in to_keep:
            if isinstance(save, Candidate) and not any(saves.holds(disk, save) for disk in disks):
                saves.copy_to_kept(save, disks[0])
                saves.note_as_kept(save, disks[0])
        resuming.set_aside(inventory, [*inventory.torn, *suspects], f"{saves.run.torn}/{number}")
        if needed:
            resuming.redirect(inventory, [*inventory.torn, *suspects], needed[-1])
        for save in needed:
            self._restore(saves, save, disks, is_spread)
        saves.thin_out(history)
        return path

    def _has_as_stored(self, saves: _Saves, disk: Disk, save: Stored) -> bool:
        """As when the controller has put it there for this job."""
        folder = posixpath.join(saves.inventory.folder_of(save).path, save.base)
        hashes = {posixpath.join(folder, name): sha256 for name, sha256 in save.files.items()}
        if disk.call(storage.missing, list(hashes)):
            return False
        return all(disk.call(files.sha256_of, path) == sha256 for path, sha256 in hashes.items())

    def _restore(self, saves: _Saves, save: Candidate | Stored, disks: Sequence[Disk], is_spread: bool) -> None:
        """The copies are dated before the run, as the controller's are."""
        folder, marker = saves.inventory.folder_of(save).path, saves.run.marker
        is_a_copy = isinstance(save, Stored) or is_spread or save.is_kept
        if isinstance(save, Candidate) and is_a_copy:
            carrying.carry(saves.inventory.kept_folder(save), save.files, disks, folder, marker)
        resuming.point_at(saves.inventory, save, disks)
        notes = [f"{folder}/{name}" for name, _ in (*filter(None, [save.pointer]), *save.aliases)]
        if is_a_copy and notes:
            in_parallel(lambda disk: disk.call(storage.copy, list(zip(notes, notes)), marker), disks)


def keep_mirroring(context: Context, crew: Crew, history: Sequence[Outcome], over: threading.Event) -> None:
    """Where each host has its own disk, a spare keeps the newest checkpoint, in case the host that has it is lost."""
    began, pause = time.monotonic(), 0.0
    is_needed = context.launch.restart and context.launch.restart.search.format and not context.launch.placement.shared
    while is_needed and not over.wait(pause) and (spares := crew.usable_disks[crew.needed :]):
        looked, cost = time.monotonic(), 0.0
        with contextlib.suppress(files.AgentError, OSError):  # The program may have replaced the save meanwhile.
            saves = _Saves(context, crew)
            cost = time.monotonic() - looked
            for save in reversed(saves.needed(history)):
                if isinstance(save, Candidate) and not saves.holds(spares[0], save):
                    saves.copy_to_kept(save, spares[0])
                    if not (save.shows_its_end or save.is_kept):
                        over.wait(looked + SETTLE_SECONDS - time.monotonic())
                        if save.label not in (each.label for each in _Saves(context, crew).inventory.complete):
                            break
                    saves.note_as_kept(save, spares[0])
                    saves.thin_out(history)
        pause = max(min(_SHORTEST_PAUSE + (looked - began) / 100, _LONGEST_PAUSE), cost * _PAUSE_PER_SECOND_OF_LOOKING)
