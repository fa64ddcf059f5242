"""Decides whether a run becomes its model's best, and moves the `best` bookmark."""

from trainflow.runs.state.bookmarks import Bookmark, move_bookmark, read_bookmark
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.tracking.mlflow_copy import tell_mlflow


def objection(run: Run, record: Record, best: Bookmark | None) -> str | None:
    """Why the run must not replace `best`; None if it should."""
    rule = run.config.model.promote
    assert rule
    metric = run.config.metrics.get(rule.metric)
    lower_is_better = metric and metric.goal == "min"
    value = record.metrics.get(rule.metric)
    if record.state != "succeeded" or not record.result:
        return f"the run's state is {record.state}"
    if value is None:
        return f"{rule.metric} is {'not a number' if rule.metric in record.metrics else 'missing'}"
    if rule.threshold is not None and (value > rule.threshold if lower_is_better else value < rule.threshold):
        return f"{rule.metric} is {value:g}, which does not pass the threshold of {rule.threshold:g}"
    rival = best["metrics"].get(rule.metric) if best and best["run_id"] != run.id else None
    if best and rival is not None and (value >= rival if lower_is_better else value <= rival):
        return f"{rule.metric} is {value:g}, no better than the {rival:g} of run {best['run_id']}"
    return None


def review(run: Run) -> str | None:
    return objection(run, run.read(), read_bookmark(run.store, run.model, "best"))


def promote(run: Run) -> str | None:
    """Move best.json to the run, judged against whatever is there at that moment. Returns the objection, if any."""
    record = run.read()
    reason = objection(run, record, None)
    if not reason and not move_bookmark(run.store, record, "best", lambda best: not objection(run, record, best)):
        reason = review(run)
    note_decision(run, reason)
    if not reason:
        tell_mlflow(run)
    return reason


def candidate(run: Run) -> Run:
    """The run itself, or a sweep's winner."""
    best = run.read().best
    return Run(run.store, run.model, best.run_id, run.credentials) if best else run


def note_decision(run: Run, objection: str | None) -> None:
    record = run.set(promotion=f"not promoted: {objection}" if objection else "promoted")
    if record.parent:
        Run(run.store, run.model, record.parent, run.credentials).set(promotion=record.promotion)
