"""Asks Optuna for a trial's values. The study is rebuilt from the sweep's record each time, so it needs no storage."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from trainflow.runs.state.parts import Trial
from trainflow.spec.config import Config

_RANDOM_START = 10
"""TPE draws this many trials at random, or a third of a smaller sweep's."""

optuna.logging.set_verbosity(optuna.logging.ERROR)


def choose(config: Config, earlier: Sequence[Trial]) -> dict[str, Any]:
    """The swept params' values for the trial after `earlier`. The same record always gives the same values."""
    search = _Search(config)
    study = optuna.create_study(sampler=search.sampler(len(earlier)), direction="minimize")
    study.add_trials(map(search.replayed, earlier))
    drawn = study.ask(search.distributions).params
    return {name: search.lists[name][value] if name in search.lists else value for name, value in drawn.items()}


class _Search:
    """A listed value goes to Optuna as its index, since it may itself be a list."""

    def __init__(self, config: Config) -> None:
        assert config.model.sweep
        self.config, self.sweep = config, config.model.sweep
        self.lists: dict[str, list[Any]] = {}
        self.distributions: dict[str, BaseDistribution] = {}
        for name, space in self.sweep.params.items():
            param = config.model.params[name]
            values = [param.accept(value) for value in space.landmarks]
            if space.values:
                self.lists[name] = values
                self.distributions[name] = CategoricalDistribution(range(len(values)))
            else:
                kind = IntDistribution if param.type == "integer" else FloatDistribution
                self.distributions[name] = kind(values[0], values[1], log=space.log)

    def sampler(self, number: int) -> optuna.samplers.BaseSampler:
        sweep = self.sweep
        if sweep.search == "grid":
            grid = {name: range(len(values)) for name, values in self.lists.items()}
            return optuna.samplers.GridSampler(grid, seed=(sweep.seed or 0) % 2**32)
        seed = zlib.crc32(f"{self.config.run.id if sweep.seed is None else sweep.seed} {number}".encode())
        if sweep.search == "random":
            return optuna.samplers.RandomSampler(seed)
        start = min(_RANDOM_START, max(2, sweep.total // 3))
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=start, constant_liar=True)

    def replayed(self, trial: Trial) -> FrozenTrial:
        # The model's file may have been edited, and the sweep cleared, since this trial was chosen.
        with contextlib.suppress(KeyError, ValueError):
            drawn = {name: trial.params[name] for name in self.distributions}
            drawn |= {name: values.index(drawn[name]) for name, values in self.lists.items()}
            return optuna.trial.create_trial(params=drawn, distributions=self.distributions, **self._outcome(trial))
        return optuna.trial.create_trial(state=TrialState.FAIL)

    def _outcome(self, trial: Trial) -> dict[str, Any]:
        model, metrics = self.config.model, self.config.metrics
        ranked, pruned = model.ranked_by(metrics) or "", model.pruned_by(metrics)
        if trial.state == "succeeded" and (value := trial.metrics.get(ranked)) is not None:
            return {"value": value * metrics[ranked].sign}
        if trial.state == "pruned" and pruned and trial.reached:
            step, best = trial.reached
            curve = {} if best is None else {int(step): best * model.metrics[pruned].sign}
            return {"state": TrialState.PRUNED, "intermediate_values": curve}
        # TPE ignores a failed trial, and would return to its values. As pruned at the start, it is the worst of all.
        return {"state": TrialState.PRUNED if trial.has_ended else TrialState.RUNNING}
