"""Decides whether a run becomes its model's best, and what Airflow is still to be told of that.

The rule in a model's file promotes a run at most once. Only a person can make it the best again.
"""

from typing import Any

from trainflow.artifacts.checkpoints import as_source
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.state.best import best_id, history_in, move_best, read_history
from trainflow.runs.state.bookmarks import Bookmark, read_bookmark
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.tracking.mlflow_copy import tell_mlflow
from trainflow.spec.config import is_stage

PROMOTED, WAITING = "promoted", "waiting for approval"
NEEDS_APPROVAL = "it needs a person's approval"
"""Why a run of the terminal was turned down, where nobody can be asked."""


def is_pending(promotion: str | None) -> bool:
    return promotion == WAITING or NEEDS_APPROVAL in (promotion or "")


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
    if doubt := record.doubts.get(rule.metric):
        return f"{rule.metric} is {value:g}, but that may be wrong: {doubt}"
    if rule.threshold is not None and (value > rule.threshold if lower_is_better else value < rule.threshold):
        return f"{rule.metric} is {value:g}, which does not pass the threshold of {rule.threshold:g}"
    rival = best["metrics"].get(rule.metric) if best and best["run_id"] != run.id else None
    if best and rival is not None and (value >= rival if lower_is_better else value <= rival):
        return f"{rule.metric} is {value:g}, no better than the {rival:g} of run {best['run_id']}"
    return None


def review(run: Run) -> str | None:
    return objection(run, run.read(), read_bookmark(run.store, run.model, "best"))


def was_promoted(run: Run) -> bool:
    in_history = any(entry.run_id == run.id for entry in read_history(run.store, run.model))
    return in_history or run.read().promotion == PROMOTED


def promote(run: Run, by: str = "trainflow") -> str | None:
    """Apply the model's rule, against whatever is best at that moment. Returns the objection, if any."""
    record, rule = run.read(), run.config.model.promote
    assert rule

    def reason(best: Bookmark | None) -> str | None:
        is_former = record.promotion == PROMOTED or any(entry.run_id == run.id for entry in history_in(best))
        if is_former or objection(run, record, best):
            return None
        rival = best["metrics"].get(rule.metric) if best else None
        beaten = "the first to pass" if rival is None else f"better than {rival:g}"
        return f"{rule.metric} is {record.metrics[rule.metric]:g}, {beaten}"

    move_best(run.store, record, by, reason)
    return note_decision(run, None if was_promoted(run) else review(run) or "another run was promoted meanwhile")


def needs_approval(run: Run) -> bool:
    """Whether nothing else stands between the run and its promotion."""
    rule = run.config.model.promote
    return bool(rule and rule.approval) and not (was_promoted(run) or review(run))


def how_to_approve(run: Run) -> str:
    return f"{NEEDS_APPROVAL}; give it on the run's page, or with 'trainflow promote {run.id}'"


def offer(run: Run) -> None:
    """Apply the model's rule where nobody can be asked for an approval."""
    if needs_approval(run):
        note_decision(run, how_to_approve(run))
    elif run.config.model.promote:
        promote(run)


def obstacle(record: Record) -> str | None:
    """Why a person cannot promote a run."""
    if is_stage(record.run_id):
        return f"it is a stage; name its run, {record.parent}"
    if record.state == "running":
        return "it is still running; wait for it to end"
    if not record.verified:
        return f"its state is {record.state}, and only a run whose training succeeded can be the best"
    return None if record.result or record.outputs else "it has neither a checkpoint nor outputs"


def promote_by_hand(run: Run, by: str, why: str) -> bool:
    """Whatever its metrics are. This is also how to roll back. False if it was the best already."""
    if problem := obstacle(record := run.read()):
        raise ConfigError(f"cannot promote {run.id}: {problem}")
    if result := record.result:
        stored = run.store.sizes(f"{run.checkpoints}/{result.label}")
        if lost := [file.path for file in as_source(result, run.store, "").files if file.path not in stored]:
            raise TrainflowError(f"cannot promote {run.id}: its result has lost {lost[0]}; restore it from a backup")
    was_best = best_id(run.store, run.model) == run.id
    move_best(run.store, record, by, lambda _: why)
    note_decision(run, None)
    return not was_best


def candidate(run: Run) -> Run:
    """The run itself, or a sweep's winner."""
    best = run.read().best
    return run.sibling(best.run_id) if best else run


def note_decision(run: Run, objection: str | None) -> str | None:
    """Returns the objection, unless the run has been promoted all the same."""
    objection = None if was_promoted(run) else objection
    note(run, f"not promoted: {objection}" if objection else PROMOTED)
    if not objection:
        tell_mlflow(run)
    return objection


def note(run: Run, promotion: str) -> None:
    if parent := run.set(promotion=promotion).parent:
        sweep = run.sibling(parent)
        if sweep.exists() and candidate(sweep).id == run.id:
            sweep.set(promotion=promotion)


def unannounced(run: Run) -> int | None:
    """What `announced` is to be once Airflow has been told of this run. None if there is nothing new to tell."""
    record, history = run.read(), read_history(run.store, run.model)
    if history and history[-1].run_id == run.id:
        return history[-1].number if history[-1].at and record.announced != history[-1].number else None
    is_new = record.state == "succeeded" and record.announced is None and not run.config.model.promote
    return 0 if is_new else None


def announcement(record: Record) -> dict[str, Any]:
    """What the event of a model's asset says."""
    path, step = (record.result.path, record.result.step) if record.result else (None, None)
    details = {"run_id": record.run_id, "checkpoint": path, "result": path, "step": step, "metrics": record.metrics}
    return {**details, "outputs": f"{record.directory}/outputs" if record.outputs else None}
