"""Gives each run of the terminal a DAG run in `trainflow ui`.

Such a run uses a copy of Airflow's database, so that no scheduler takes its tasks. It leaves a note, and holds a lock
on that for as long as it is driven. `trainflow ui` runs this module when a note is free.
"""

import contextlib
import fcntl
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainflow.agent import files
from trainflow.airflow.terminal import TerminalRun
from trainflow.artifacts.store import open_store
from trainflow.cli.embedded import airflow_home
from trainflow.cli.options import credentials, person
from trainflow.errors import TrainflowError
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.run import Run
from trainflow.runs.steps.promote import candidate
from trainflow.spec.hiding import hidden, hide
from trainflow.spec.keys.results import StoreAddress
from trainflow.spec.loading.project import Project


class Note(BaseModel):
    format: int = 1
    configs: Path
    dag_id: str
    run: dict[str, Any]
    conf: dict[str, Any]
    user: str
    tasks: dict[str, str | None] = {}


@contextlib.contextmanager
def noted(job: TerminalRun) -> Iterator[tuple[Note, int]]:
    """Yields the note, which is saved again at the end, and the descriptor that holds its lock."""
    config, values = job.request.config, job.request.values
    stored = hidden(config.model_dump(mode="json"))["params"]
    conf = {
        key: value
        for key, value in values.items()
        if stored.get(key, value) == value and hide(str(value)) == str(value)
    }
    note = Note(configs=job.configs, dag_id=job.dag_id, run=job.request.config.reference, conf=conf, user=person())
    path = airflow_home() / "terminal" / f"{config.run.id}.json"
    path.parent.mkdir(exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        files.write(str(path), note.model_dump_json().encode())
        yield note, lock.fileno()
        files.write(str(path), note.model_dump_json().encode())


def free_notes(configs: Path) -> Iterator[tuple[Path, Note]]:
    for path in sorted(airflow_home().glob("terminal/*.json")):
        with contextlib.suppress(OSError, ValueError), open(path.with_suffix(".lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (note := Note.model_validate(json.loads(path.read_bytes()))).configs == configs:
                yield path, note


def adopt_all(configs: Path) -> None:
    keys = credentials(embedded=True)
    from trainflow.airflow import database

    for path, note in free_notes(configs):
        try:
            run = Run(open_store(StoreAddress(**note.run["store"]), keys), note.run["model"], note.run["run_id"], keys)
            if run.exists() and Project(configs).has_model(run.model):
                database.adopt(run, note.dag_id, note.conf, note.user, note.tasks)
                bookmarks = (read_bookmark(run.store, run.model, name) or {} for name in ("best", "latest"))
                if (winner := candidate(run)).id in [bookmark.get("run_id") for bookmark in bookmarks]:
                    database.announce(winner)
        except TrainflowError as error:  # As when Airflow has not read the model's file yet.
            print(f"{path.stem}: {error}")
        else:
            path.unlink()
            path.with_suffix(".lock").unlink()


if __name__ == "__main__":
    adopt_all(Path(sys.argv[1]))
