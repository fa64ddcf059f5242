"""Readies a run's folders for the next attempt. The controller does so between jobs, and the leader within one."""

from __future__ import annotations

import posixpath
import re
from typing import Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.agent.checkpoints.saves import Candidate, Save, Stored, is_offered, resume_points
from trainflow.agent.observations import ResumePoint
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.requests import Disk, request
from trainflow.agent.serve import storage

_NOTE = re.compile(r"(^|/)(last|latest)(_checkpoint)?(\.txt)?$")
_NUMBERED_FOLDER = r"(step|epoch|iter|checkpoint)[-_=]?\d+$"


def points_for_policy(saves: Sequence[Save]) -> list[ResumePoint]:
    offered = filter(is_offered, resume_points(saves))
    return [ResumePoint(s.label, s.name, s.order[0], s.step, s.position, s.written_at) for s in offered]


def paths_of(save: Candidate | Stored) -> list[str]:
    """Its files, from the top of its area."""
    return [posixpath.join(save.base, name) for name in save.files] if isinstance(save, Stored) else list(save.files)


def path_to_load(inventory: Inventory, save: Save) -> str:
    return posixpath.join(inventory.folder_of(save).path, save.name).rstrip("/")


def set_aside(inventory: Inventory, saves: Sequence[Candidate | Stored], target: str) -> None:
    """Move saves to where a framework that looks for its latest cannot find them. Also remove empty save folders."""

    def on(remote: Disk) -> None:
        for save in saves:
            paths = [*([save.name] if isinstance(save, Candidate) and save.is_folder else []), *paths_of(save)]
            remote.call(storage.move, source=inventory.folder_of(save).path, target=target, paths=paths)
        for area in inventory.areas.values():
            if area.searched:
                remote.call(storage.remove_empty_folders, folder=area.folder.path, pattern=_NUMBERED_FOLDER)

    in_parallel(on, inventory.remotes)


def point_at(inventory: Inventory, save: Save, remotes: Sequence[Disk]) -> None:
    """Make the framework's pointers name a save that is on each of `remotes`."""
    folder = inventory.folder_of(save).path

    def on(remote: Disk) -> None:
        if save.pointer:
            remote.call(write_note, posixpath.join(folder, save.pointer[0]), save.pointer[1])
        if save.aliases:
            remote.call(storage.copy, [(f"{folder}/{file}", f"{folder}/{alias}") for alias, file in save.aliases])

    in_parallel(on, remotes)


def redirect(inventory: Inventory, moved: Sequence[Save], save: Save) -> None:
    """Correct a note such as detectron2's last_checkpoint, if it names a save that was moved aside."""
    folder, wanted = inventory.folder_of(save), posixpath.basename(save.name)
    beside_it = [name for name in folder.copies if posixpath.dirname(name) == posixpath.dirname(save.name)]
    for note in filter(_NOTE.search, beside_it):
        for remote in folder.copies[note]:
            path = f"{folder.path}/{note}"
            text = (remote.call(storage.read_tail, path) or "").strip()
            named = posixpath.basename(text)
            if named in {posixpath.basename(each.name) for each in moved if each.name}:
                remote.call(write_note, path, text[: -len(named)] + wanted)


@request()
def write_note(path: str, text: str) -> None:
    files.write(path, text.encode())
