"""Checks a model's `sweep` against its params and metrics."""

import posixpath
from collections.abc import Iterator, Mapping

from trainflow.errors import suggest
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.params import Param
from trainflow.spec.keys.results import Metric
from trainflow.spec.keys.sweep import MAX_TRIALS, Space
from trainflow.spec.loading.validation import Problem, at

_LARGEST_GRID = 100_000
_NEEDS_A_GOAL = "does not say which way is better; add 'goal: min' or 'goal: max' to it"


def sweep_problems(model: Model, metrics: Mapping[str, Metric], run_id: str) -> Iterator[Problem]:
    """`metrics` are those of training and of the evaluation."""
    if not (sweep := model.sweep):
        return
    if not sweep.params:
        yield at(("sweep", "params"), "name at least one param to search")
    for name, space in sweep.params.items():
        if message := _unfit(name, space, model.params):
            yield at(("sweep", "params", name), message)
        elif sweep.search == "grid" and not space.values:
            yield at(("sweep", "params", name), "a grid needs a list of values; give one, or set 'method: tpe'")
    if sweep.search == "grid" and (sweep.total > MAX_TRIALS or sweep.grid_size > _LARGEST_GRID):
        limit = f"a sweep has at most {MAX_TRIALS:,} trials"
        yield at(("sweep", "params"), f"the grid has {sweep.grid_size:,} points, and {limit}; set 'method: random'")
    if message := _unusable(model.ranked_by(metrics), metrics, "'metrics'"):
        yield at(("sweep", "metric"), message)
    elif sweep.prune and (message := _unusable(model.pruned_by(metrics), model.metrics, "training's 'metrics'")):
        yield at(("sweep", "prune", "metric"), message)
    saved_in = (
        posixpath.join(model.workdir or "", model.checkpoints.path)
        if model.checkpoints and model.checkpoints.path
        else ""
    )
    if sweep.parallel > 1 and saved_in.startswith("/") and run_id not in saved_in:
        yield at(("checkpoints", "path"), f"a sweep's trials would all save in {saved_in}; put {{{{ run.id }}}} in it")
    required = [name for name, param in model.params.items() if param.required and name not in sweep.params]
    if sweep.schedule and required:
        yield at(("sweep", "schedule"), f"nobody is there to give param '{required[0]}'; give it a default")


def _unfit(name: str, space: Space, params: Mapping[str, Param]) -> str | None:
    if name not in params:
        return f"'{name}' is not in the model's 'params'; declare it there, or {suggest(name, params)}"
    param = params[name]
    if not space.values and (param.type not in ("integer", "number") or param.enum):
        return f"params.{name} is not a plain number, so it has no range; list the values to try"
    try:
        values = [param.accept(value) for value in space.landmarks]
    except ValueError as error:
        cure = "set 'type: number' on" if "whole number" in str(error) else "change it here or in"
        return f"{error}; {cure} params.{name}"
    if len(set(map(repr, values))) < len(values):
        return "a value is listed twice; keep one"
    return None


def _unusable(name: str | None, metrics: Mapping[str, Metric], among: str) -> str | None:
    if not name:
        return f"none of {among} has a goal; add one with 'goal: min' or 'goal: max'"
    if name not in metrics:
        return f"'{name}' is not in {among}; {suggest(name, metrics)}"
    return None if metrics[name].goal else f"metric '{name}' {_NEEDS_A_GOAL}"
