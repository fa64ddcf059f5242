"""`only_if_changed`: a scheduled run is skipped if it would repeat the schedule's last one, or a later one by hand."""

import contextlib
import json
from collections.abc import Iterator

from trainflow.errors import TrainflowError
from trainflow.runs.state.parts import now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.config import time_part

SCHEDULED = ("scheduled", "asset_triggered")
_RECIPE = ("command", "arguments", "environment", "setup", "env", "image", "workdir")


def skip_if_unchanged(run: Run) -> bool:
    """Mark the run skipped if such a run succeeded with the same code, data, params and command."""
    record = run.read()
    if record.attempts or record.trials:
        return False
    for other in _since_the_last_tick(run, record):
        if _ingredients(record) == _ingredients(other):
            error = other.error if other.state == "skipped" else f"nothing has changed since run {other.run_id}"
            run.set(state="skipped", ended_at=now(), error=error)
            return True
    return False


def is_a_tick(record: Record) -> bool:
    """Whether the schedule started it, and it left the model up to date."""
    is_done = record.state in ("succeeded", "skipped") and not record.parent
    return is_done and record.airflow.get("run_type") in SCHEDULED


def _since_the_last_tick(run: Run, record: Record) -> Iterator[Record]:
    """Newest first. A sweep is compared with sweeps."""
    for run_id in sorted(run.store.names(f"{run.model}/runs"), key=time_part, reverse=True):
        other = None
        with contextlib.suppress(TrainflowError):
            other = run.sibling(run_id).read()
        if not other or other.parent or run_id == run.id or (other.trials is None) != (record.trials is None):
            continue
        if other.state in ("succeeded", "skipped"):
            yield other
        if is_a_tick(other):
            return


def _ingredients(record: Record) -> str:
    """As JSON, in which 1, 1.0 and true differ as they do for the program."""
    jobs = {"": record.config, **record.config.get("stages", {})}
    recipes = {task: [job["model"].get(key) or None for key in _RECIPE] for task, job in jobs.items()}
    data = {name: staged.sha256 for name, staged in record.data.items() if not staged.key}
    search = record.trials is not None and record.config["model"]["sweep"]
    parts = [recipes, record.code and record.code.sha256, data, record.params, search, bool(record.resume_of)]
    return json.dumps(parts, sort_keys=True)
