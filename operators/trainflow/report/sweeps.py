"""What a sweep's page shows: the ranking, all curves together, and each param against the metric."""

from typing import Any

from trainflow.agent.processes import in_parallel
from trainflow.report.chart import Chart, chart
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.state.record import Record, Trial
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
    return {
        "settings": config.model.sweep,
        "metric": metric,
        "heading": table.rows(config, record)[0][2:-1],
        "ranking": list(zip(ranked, (row[2:-1] for row in table.rows(config, record)[1:]), strict=True)),
        "drawn": drawn,
        "curves": {
            name: _together(config, name, [each.get(name, []) for each in curves])
            for name in config.model.metrics
            if any(name in each for each in curves)
        },
        "scored": scored,
        "scatters": {name: _against(config, name, metric, scored) for name in table.swept_names(config) if scored},
    }


def _together(config: Config, name: str, curves: list[list[tuple[float, float | None]]]) -> Chart:
    """One loss that explodes must not flatten all the others, so the scale ends at the highest start."""
    starts = [points[0][1] for points in curves if points and points[0][1] is not None]
    thinned = [points[:-1][:: len(points) // _POINTS + 1] + points[-1:] for points in curves]
    if config.model.metrics[name].goal == "min" and starts and (typical := sorted(starts)[len(starts) // 2]) > 0:
        return chart(*thinned, highest=2 * typical)
    return chart(*thinned)


def _against(config: Config, param: str, metric: str, trials: list[Trial]) -> Chart:
    assert config.model.sweep
    space, values = config.model.sweep.params[param], [trial.params.get(param) for trial in trials]
    numbers = [value for value in values if isinstance(value, int | float)]
    if space.values or len(numbers) < len(values):
        listed = [table.shown(config.model.params[param].accept(value)) for value in space.values or ()]
        labels = list(dict.fromkeys([*listed, *map(table.shown, values)]))
        xs = [labels.index(table.shown(value)) for value in values]
        return chart(*([(x, trial.metrics[metric])] for x, trial in zip(xs, trials, strict=True)), labels=labels)
    points = ([(x, trial.metrics[metric])] for x, trial in zip(numbers, trials, strict=True))
    return chart(*points, log=space.log and min(numbers) > 0)
