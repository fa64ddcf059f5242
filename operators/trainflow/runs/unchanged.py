"""`only_if_changed`: a scheduled run that would repeat the last successful one is skipped."""

import json

from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.record import Record, now
from trainflow.runs.state.run import Run

_RECIPE = ("command", "arguments", "environment", "setup", "env", "image", "workdir")


def skip_if_unchanged(run: Run) -> bool:
    """Mark the run skipped if the last successful one had the same code, data, params and command."""
    record = run.read()
    latest = read_bookmark(run.store, run.model, "latest" if record.trials is None else "sweep")
    if record.attempts or record.trials or not latest:
        return False
    other = Run(run.store, run.model, latest["run_id"], run.credentials)
    unchanged = other.exists() and _ingredients(record) == _ingredients(other.read())
    if unchanged:
        run.set(state="skipped", ended_at=now(), error=f"nothing has changed since run {other.id}")
    return unchanged


def _ingredients(record: Record) -> str:
    """As JSON, in which 1, 1.0 and true differ as they do for the program."""
    jobs = {"": record.config, **record.config.get("stages", {})}
    recipes = {task: [job["model"].get(key) or None for key in _RECIPE] for task, job in jobs.items()}
    data = {name: staged.sha256 for name, staged in record.data.items() if not staged.key}
    search = record.trials is not None and record.config["model"]["sweep"]
    return json.dumps([recipes, record.code and record.code.sha256, data, record.params, search], sort_keys=True)
