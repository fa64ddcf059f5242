"""Which value of a metric's curve stands for the run. Pure."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from trainflow.artifacts.saves import Save, names_metric
from trainflow.spec.results import Metric


def judged(
    metrics: Mapping[str, Metric], curves: Mapping[str, Sequence[tuple[float, float | None]]], result: Save | None
) -> dict[str, float | None]:
    """Each metric's value. None stands for NaN and infinity."""
    found = {name: points[-1][1] for name, points in curves.items()}
    for name, metric in metrics.items():
        values = [value for _, value in curves.get(name, ()) if value is not None]
        recorded = recorded_for(name, metric, values, result) if result and metric.use != "last" else None
        if metric.use == "best" and (known := values or ([] if recorded is None else [recorded])):
            found[name] = (min if metric.goal == "min" else max)(known)
        elif recorded is not None:
            found[name] = recorded
    return found


def recorded_for(name: str, metric: Metric, values: Sequence[float], result: Save) -> float | None:
    """The framework's own figure for the result, if one of its scores is this metric under whatever name."""
    if not (score := result.score):
        return None
    ranked_by = score.values.get(score.monitor or "")
    if ranked_by is not None and metric.goal and values:
        best = (min if metric.goal == "min" else max)(values)
        for figure in (ranked_by, 100 * ranked_by):
            if _is_printed_as(figure, best) and abs(figure - best) <= abs(best) / 50:
                return figure
    # The longest name first, so that eval_loss is tried before loss.
    for key in sorted(score.values, key=len, reverse=True):
        if names_metric(key, name, metric) or names_metric(key.removeprefix("eval_"), name, metric):
            for figure in (score.values[key], 100 * score.values[key]):
                if any(_is_printed_as(figure, value) for value in values):
                    return figure
    # A progress bar's values reach the log only now and then.
    return ranked_by if score.monitor in (name, metric.key) else None


def _is_printed_as(exact: float, printed: float) -> bool:
    last_digit = 10.0 ** int(Decimal(repr(printed)).as_tuple().exponent)
    return abs(exact - printed) <= max(0.51 * last_digit, 1e-6 * abs(exact))
