"""`only_if_changed`: a scheduled run that would repeat the last successful one is skipped."""

import json

from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.record import Record, now
from trainflow.runs.state.run import Run


def skip_if_unchanged(run: Run) -> bool:
    """Mark the run skipped if the last successful one had the same code, data, params and command."""
    record, latest = run.read(), read_bookmark(run.store, run.model, "latest")
    if record.attempts or not latest:
        return False
    other = Run(run.store, run.model, latest["run_id"], run.credentials)
    unchanged = other.exists() and _ingredients(record) == _ingredients(other.read())
    if unchanged:
        run.set(state="skipped", ended_at=now(), error=f"nothing has changed since run {other.id}")
    return unchanged


def _ingredients(record: Record) -> str:
    """As JSON, in which 1, 1.0 and true differ as they do for the program."""
    recipe = [record.config["model"].get(key) for key in ("command", "setup", "env", "image", "workdir")]
    inputs = [record.code and record.code.sha256, {name: staged.sha256 for name, staged in record.data.items()}]
    return json.dumps([recipe, inputs, record.params], sort_keys=True)
