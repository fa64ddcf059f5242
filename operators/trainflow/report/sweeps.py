"""What a sweep's page shows: the ranking, all curves together, and each param against the metric."""

from collections.abc import Sequence
from typing import Any

from trainflow.agent.processes import in_parallel
from trainflow.report.chart import Chart, Points, Series, chart
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.state.parts import Trial
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.sweeps import outcome, table
from trainflow.spec.config import Config

_CURVES = 200
"""Of a larger sweep, only the best trials' curves are drawn."""
_POINTS = 150


def sweep_values(run: Run, record: Record) -> dict[str, Any]:
    config = run.config
    ranked, metric = outcome.ranking(config, record.trials or []), outcome.ranked_by(config)
    drawn = ranked[:_CURVES][::-1]  # The best is drawn last, and so on top.
    curves = in_parallel(lambda trial: read_curves(outcome.trial_run(run, trial)), drawn)
    scored = [trial for trial in ranked[::-1] if trial.state == "succeeded"]

    def series(trial: Trial, kind: str, points: Points) -> Series:
        is_winner = record.best and trial.number == record.best.number
        return Series(f"trial {trial.number}", points, f"{kind} {'winner' if is_winner else trial.state}")

    def scatter(param: str) -> Chart:
        xs, options = _places(config, param, scored)
        points = (series(trial, "point", [(x, trial.metrics[metric])]) for x, trial in zip(xs, scored, strict=True))
        return chart(*points, **options)

    return {
        "settings": config.model.sweep,
        "metric": metric,
        "heading": table.rows(config, record)[0][2:-1],
        "ranking": list(zip(ranked, (row[2:-1] for row in table.rows(config, record)[1:]), strict=True)),
        "curves": {
            name: _together(
                config,
                name,
                [series(trial, "curve", each.get(name, [])) for trial, each in zip(drawn, curves, strict=True)],
            )
            for name in config.model.metrics
            if any(name in each for each in curves)
        },
        "scatters": {name: scatter(name) for name in table.swept_names(config) if scored},
    }


def _together(config: Config, name: str, curves: list[Series]) -> Chart:
    """One loss that explodes must not flatten all the others, so the scale ends at the highest start."""
    starts = [points[0][1] for _, points, _ in curves if points and points[0][1] is not None]
    thinned = [
        each._replace(points=[*each.points[:-1][:: len(each.points) // _POINTS + 1], *each.points[-1:]])
        for each in curves
    ]
    if config.model.metrics[name].goal == "min" and starts and (typical := sorted(starts)[len(starts) // 2]) > 0:
        return chart(*thinned, highest=2 * typical)
    return chart(*thinned)


def _places(config: Config, param: str, trials: list[Trial]) -> tuple[Sequence[float], dict[str, Any]]:
    """Where each trial's value is on a chart's x axis, and the options for that axis."""
    assert config.model.sweep
    space, values = config.model.sweep.params[param], [trial.params.get(param) for trial in trials]
    numbers = [value for value in values if isinstance(value, int | float)]
    if space.values or len(numbers) < len(values):
        listed = [table.shown(config.model.params[param].accept(value)) for value in space.values or ()]
        labels = list(dict.fromkeys([*listed, *map(table.shown, values)]))
        return [labels.index(table.shown(value)) for value in values], {"labels": labels}
    return numbers, {"log": space.log and min(numbers) > 0}
