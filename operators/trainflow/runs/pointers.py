"""latest.json and best.json, and the checkpoints that other runs take from them."""

import json
from collections.abc import Callable
from typing import Any

from trainflow.artifacts.store import FORMAT, Store
from trainflow.runs.record import Pinned, Record
from trainflow.runs.run import Run
from trainflow.spec.config import minted_at
from trainflow.transport.credentials import Credentials

Pointer = dict[str, Any]


def read_pointer(store: Store, model: str, name: str) -> Pointer | None:
    pointer: Pointer | None = store.read_json(f"{model}/{name}.json")
    return pointer


def move_pointer(store: Store, record: Record, name: str, replaces: Callable[[Pointer], bool]) -> bool:
    """Point `name` at a run, if there is no such pointer or `replaces` says so of the one there at that moment."""
    path = f"{record.model}/{name}.json"
    pointer = {
        "format": FORMAT,
        **record.model_dump(mode="json", include={"model", "run_id", "directory", "checkpoint", "metrics"}),
    }
    moved = []

    def change(data: bytes | None) -> bytes | None:
        moved.append(data is None or replaces(store.decode(path, data)))
        return json.dumps(pointer, indent=1).encode() if moved[-1] else None

    store.update(path, change)
    return moved[-1]


def mark_latest(store: Store, record: Record) -> None:
    move_pointer(store, record, "latest", lambda other: minted_at(other["run_id"]) <= minted_at(record.run_id))


def pin(store: Store, model: str, which: str, credentials: Credentials) -> Pinned | None:
    """The checkpoint that `latest`, `best` or a run's id stands for now."""
    run_id = (read_pointer(store, model, which) or {}).get("run_id") if which in ("latest", "best") else which
    if not run_id or "/" in run_id or not (run := Run(store, model, run_id, credentials)).exists():
        return None
    checkpoint = run.read().checkpoint
    return Pinned(**run.reference, checkpoint=checkpoint) if checkpoint else None
