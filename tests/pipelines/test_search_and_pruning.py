"""Which values a sweep tries, and which trials it stops."""

import itertools
import math
import statistics

import pytest

from trainflow.runs.state.parts import Trial
from trainflow.runs.sweeps.pruning import Rival, objection
from trainflow.runs.sweeps.search import choose
from trainflow.spec.keys.results import Metric

PARAMS = {"rate": 0.1, "layers": 1, "sizes": [1], "version": "1"}
RATE = {"minimum": "1e-6", "maximum": 1, "log": True}


def search(lab, score=lambda values: 0, goal="min", **sweep):
    config = lab.resolve(command="x", params=PARAMS, metrics={"m": {"pattern": "(.)", "goal": goal}}, sweep=sweep)
    trials = []
    for number in range(1, config.model.sweep.total + 1):
        value = score(values := choose(config, trials))
        state = "failed" if value is None else "succeeded"
        trials.append(Trial(number=number, run_id="", params=values, state=state, metrics={"m": value}))
    return [trial.params for trial in trials]


def test_a_grid_has_each_point_once_with_its_params_types(lab):
    grid = {"layers": [1, 2, 3], "sizes": [[1], [2, 3]], "version": ["1.10", "x"]}
    found = [tuple(values.values()) for values in search(lab, params=grid)]
    assert sorted(found) == list(itertools.product(*grid.values()))


def test_random_values_fill_their_range_and_a_seed_repeats_them(lab):
    keys = {"params": {"rate": RATE, "layers": {"minimum": 1, "maximum": 3}}, "method": "random", "trials": 40}
    found = search(lab, **keys, seed=1)

    assert ({values["layers"] for values in found}, len({values["rate"] for values in found})) == ({1, 2, 3}, 40)
    assert -4 < statistics.median(math.log10(values["rate"]) for values in found) < -2
    assert found == search(lab, **keys, seed=1) != search(lab, **keys)


@pytest.mark.parametrize("goal", ["min", "max"])
def test_tpe_closes_in_on_the_best_value_and_keeps_away_from_failures(lab, goal):
    def distance(values):
        return abs(math.log10(values["rate"]) + 2)

    def score(values):
        return None if values["rate"] > 0.1 else distance(values) * (1 if goal == "min" else -1)

    late = search(lab, score, goal, params={"rate": RATE}, trials=40, seed=0)[20:]

    assert statistics.median(map(distance, late)) < 0.6  # At random it is 1.5.
    assert sum(score(values) is None for values in late) <= 2


def curve(*values, every=10):
    return [(every * (index + 1), value) for index, value in enumerate(values)]


WHOLE = [Rival(curve(*[value] * 20), True) for value in (1, 2, 3)]


@pytest.mark.parametrize(
    ("own", "rivals", "after", "is_pruned"),
    [
        (curve(9, 9), WHOLE, None, True),
        (curve(9), WHOLE, None, False),  # Within the first tenth.
        (curve(9), WHOLE, 10, True),
        (curve(9, 9), WHOLE, 30, False),
        (curve(9, 2), WHOLE, None, False),  # As good as the median.
        (curve(1, 9, 9), WHOLE, None, False),  # One bad step does not count.
        (curve(None, None), WHOLE, None, True),
        (curve(9, 9, 9, every=7), WHOLE, None, True),  # Its steps are not theirs.
        (curve(9, 9), WHOLE[:1], None, False),  # One rival is no measure.
        (curve(9, 9), [each._replace(succeeded=False) for each in WHOLE], None, False),  # Nobody knows the length.
        (curve(9, 9), [Rival(curve(1), False)] * 3, 0, False),  # They have not come as far.
        (curve(5, 5), [Rival(curve(9, 9, 1, 1), True)] * 3, 0, False),  # They were worse at this step.
        ([], WHOLE, 0, False),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_trial_is_pruned_if_it_is_worse_than_the_median_at_its_step(own, rivals, after, is_pruned, sign):
    def signed(points):
        return [(step, value and value * sign) for step, value in points]

    metric = Metric(pattern="(.)", goal="min" if sign == 1 else "max")
    rivals = [rival._replace(points=signed(rival.points)) for rival in rivals]
    assert bool(objection("loss", metric, signed(own), rivals, after)) == is_pruned
