"""Which value of a metric's curve stands for the run. Pure."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from trainflow.agent.checkpoints.saves import Save, names_metric
from trainflow.spec.keys.results import Metric


class Recorded(NamedTuple):
    value: float
    is_ranked_by: bool
    """The framework chose the result by this metric."""


def judged(
    metrics: Mapping[str, Metric], curves: Mapping[str, Sequence[tuple[float, float | None]]], result: Save | None
) -> dict[str, float | None]:
    """Each metric's value. None stands for NaN and infinity."""
    found = {name: points[-1][1] for name, points in curves.items()}
    for name, metric in metrics.items():
        values = [value for _, value in curves.get(name, ()) if value is not None]
        recorded = recorded_for(name, metric, values, result) if result and metric.use != "last" else None
        if recorded and (metric.use != "best" or recorded.is_ranked_by):
            found[name] = recorded.value
        elif metric.use == "best" and values:
            found[name] = best_of(metric, values)
    return found


def best_of(metric: Metric, values: Sequence[float]) -> float:
    return min(values) if metric.goal == "min" else max(values)


def recorded_for(name: str, metric: Metric, values: Sequence[float], result: Save) -> Recorded | None:
    """The result's value, if one of the framework's scores for it is this metric under whatever name.

    Unless the names match in full, the value comes from the metric's own curve, in case they are alike by chance.
    """
    if not (score := result.score):
        return None
    ranked_by = score.values.get(score.monitor or "")
    # The longest name first, so that eval_loss is tried before loss.
    for key in sorted(score.values, key=len, reverse=True):
        figure, is_named = score.values[key], names_metric(key, name, metric.label, metric.pattern)
        same = _as_printed(figure, values)
        if same and (is_named or names_metric(key.removeprefix("eval_"), name, metric.label, metric.pattern)):
            is_exact = is_named and score.monitor and _agree(figure, same[0])
            return Recorded(figure if is_exact else same[0], key == score.monitor)
    if ranked_by is not None and metric.goal and values and _as_printed(ranked_by, [best_of(metric, values)]):
        return Recorded(best_of(metric, values), True)
    # A progress bar's values reach the log only now and then.
    return Recorded(ranked_by, True) if ranked_by is not None and score.monitor in (name, metric.label) else None


def _as_printed(figure: float, values: Sequence[float]) -> list[float]:
    """The values that may be this figure, rounded or as a percentage. The nearest first."""
    for scaled in (figure, 100 * figure):
        if same := [value for value in values if _agree(scaled, value)]:
            return sorted(same, key=lambda value: abs(value - scaled))
    return []


def _agree(one: float, other: float) -> bool:
    """Whether two numbers are equal to the precision of the shorter. 0.9 may be 0.90, so it does not match 0.94."""
    last_digit = 10.0 ** max(int(Decimal(repr(number)).as_tuple().exponent) for number in (one, other))
    return abs(one - other) <= max(min(0.51 * last_digit, abs(one) / 40), 1e-6 * abs(one))
