"""Copies of saves that the agents keep, for a restart in place: the store may be out of their reach.

A save is kept before an attempt overwrites it or it is moved aside. A spare host with its own disk keeps the newest.
"""

from __future__ import annotations

from typing import Any, Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.saves import Candidate
from trainflow.agent.processes import in_parallel
from trainflow.agent.protocol.documents import KeptSave
from trainflow.agent.protocol.layout import FORMAT, RunFolder
from trainflow.agent.protocol.requests import SCAN, Disk, request


def on_all(remotes: Sequence[Disk], run: RunFolder) -> list[Candidate]:
    found = in_parallel(lambda remote: remote.call(listed, run.path), remotes)
    return list({save["label"]: Candidate.from_json(save) for saves in found for save in saves}.values())


@request()
def listed(folder: str) -> list[dict[str, Any]]:
    run = RunFolder(folder)
    notes = (files.read_json(run.kept_note(label)) for label in files.names(run.kept))
    return [note["save"] for note in notes if note]


@request()
def note(folder: str, save: dict[str, Any]) -> None:
    """A copy counts once it has its note, which is written last."""
    document = KeptSave(format=FORMAT, save={**save, "is_kept": True})
    files.write_json(RunFolder(folder).kept_note(save["label"]), document)


@request(SCAN)
def remove_all_but(folder: str, labels: list[str]) -> None:
    run = RunFolder(folder)
    for label in set(files.names(run.kept)) - set(labels):
        files.remove(run.kept_note(label))
        files.remove(f"{run.kept}/{label}")
