"""A model's bookmarks in the store, latest.json and best.json. Each names one run and its result."""

import json
from collections.abc import Callable
from typing import Any, cast

from trainflow.artifacts.store import FORMAT, Store
from trainflow.runs.state.record import Record
from trainflow.spec.config import time_part

Bookmark = dict[str, Any]


def read_bookmark(store: Store, model: str, name: str) -> Bookmark | None:
    return cast(Bookmark | None, store.read_json(f"{model}/{name}.json"))


def move_bookmark(store: Store, record: Record, name: str, replaces: Callable[[Bookmark], bool]) -> bool:
    """Point `name` at a run, unless the bookmark exists and `replaces` returns False for it. Atomic."""
    path = f"{record.model}/{name}.json"
    fields = record.model_dump(mode="json", include={"model", "run_id", "directory", "result", "metrics"})
    # Programs load `checkpoint` from here, and the metrics beside it are the result's.
    bookmark = {"format": FORMAT, **fields, "checkpoint": fields["result"]}
    moved = []

    def change(data: bytes | None) -> bytes | None:
        moved.append(data is None or replaces(store.decode(path, data)))
        return json.dumps(bookmark, indent=1).encode() if moved[-1] else None

    store.update(path, change)
    return moved[-1]


def mark_latest(store: Store, record: Record) -> None:
    move_bookmark(store, record, "latest", lambda other: time_part(other["run_id"]) <= time_part(record.run_id))
