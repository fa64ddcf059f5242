"""The median rule: a trial is poor if, so far, it is worse than most others were at the same step. Pure.

Other trials' curves are compared at this trial's step whatever steps they logged, which Optuna's pruners cannot do.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainflow.spec.keys.results import Metric

Points = Sequence[tuple[float, float | None]]

_FEWEST_RIVALS = 2
_WARM_UP = 0.1
"""The share of a whole trial for which none is judged, unless `after` is given."""


class Rival(NamedTuple):
    points: Points
    succeeded: bool


def best_until(metric: Metric, points: Points, step: float) -> float | None:
    values = [value for at, value in points if at <= step and value is not None]
    return min(values, key=lambda value: value * metric.sign, default=None)


def objection(name: str, metric: Metric, own: Points, rivals: Iterable[Rival], after: float | None) -> str | None:
    """Why the trial with the curve `own` should be stopped now, if it should."""
    rivals = [rival for rival in rivals if rival.points]
    if after is None:
        after = _WARM_UP * min((rival.points[-1][0] for rival in rivals if rival.succeeded), default=math.inf)
    if not own or (step := own[-1][0]) < after:
        return None
    # A rival counts if it has come as far, and had logged something by then.
    as_far = [
        each.points for each in rivals if each.points[0][0] <= step and (each.succeeded or each.points[-1][0] >= step)
    ]
    theirs = [value for points in as_far if (value := best_until(metric, points, step)) is not None]
    if len(theirs) < _FEWEST_RIVALS:
        return None
    mine, median = best_until(metric, own, step), statistics.median(theirs)
    if mine is not None and mine * metric.sign <= median * metric.sign:
        return None
    shown = "NaN" if mine is None else f"{mine:.5g}"
    return f"pruned at step {step:g}: its best {name} was {shown}, and the median of {len(theirs)} others {median:.5g}"
