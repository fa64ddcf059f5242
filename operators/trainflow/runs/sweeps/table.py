"""A sweep's trials as text: a line for each that starts or ends, and a table for the terminal."""

import json
import logging
import time
from typing import Any

from trainflow.events import log
from trainflow.humanize import number
from trainflow.runs.retrying import only_warning
from trainflow.runs.state.parts import Trial
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.sweeps.outcome import ranked_by, ranking
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import as_text

_REFRESH_SECONDS = 1


def shown(value: Any) -> str:
    return (
        number(value) if isinstance(value, float) else json.dumps(value) if isinstance(value, list) else as_text(value)
    )


def swept_names(config: Config) -> list[str]:
    return list(config.model.sweep.params) if config.model.sweep else []


def metric_names(config: Config) -> list[str]:
    """The one that ranks, and a live one if that is another."""
    live = config.model.pruned_by(config.metrics) or (config.model.goal[0] if config.model.goal else None)
    return list(dict.fromkeys(filter(None, (ranked_by(config), live))))


def score(config: Config, trial: Trial) -> str:
    return ", ".join(f"{name} {number(trial.metrics[name])}" for name in metric_names(config) if name in trial.metrics)


def rows(config: Config, record: Record) -> list[tuple[str, ...]]:
    """A heading, and then the trials by rank."""
    params, metrics = swept_names(config), metric_names(config)

    def row(trial: Trial) -> tuple[str, ...]:
        scores = (number(trial.metrics[name]) if name in trial.metrics else "" for name in metrics)
        values = (shown(trial.params.get(name)) for name in params)
        return (str(trial.number), trial.state, *scores, *values, trial.run_id)

    return [("TRIAL", "STATE", *metrics, *params, "RUN"), *map(row, ranking(config, record.trials or []))]


class Live:
    """Tells the task's log, and through it the terminal, what has changed."""

    def __init__(self, sweep: Run) -> None:
        self.sweep = sweep
        self.states = {trial.number: trial.state for trial in sweep.read().trials or ()}
        self.due = 0.0

    def announce(self, record: Record) -> None:
        config = self.sweep.config
        assert config.model.sweep
        for trial in [trial for trial in record.trials or () if self.states.get(trial.number) != trial.state]:
            self.states[trial.number], name = trial.state, f"trial {trial.number} of {config.model.sweep.total}"
            if trial.state == "running":
                values = " ".join(f"{key}={shown(trial.params.get(key))}" for key in swept_names(config))
                log.info("%s starts as run %s: %s", name, trial.run_id, values, extra={"kind": "trial"})
            elif trial.state == "succeeded":
                log.info("%s succeeded: %s", name, score(config, trial), extra={"kind": "trial"})
            elif trial.state == "pruned":
                log.info("%s was %s", name, trial.error, extra={"kind": "trial"})
            else:
                log.warning("%s %s: %s", name, "failed" if trial.state == "failed" else "was stopped", trial.error)
        self.due = 0

    def refresh(self) -> None:
        if log.isEnabledFor(logging.DEBUG) and time.monotonic() > self.due:
            self.due = time.monotonic() + _REFRESH_SECONDS
            with only_warning("cannot show the trials"):
                log.debug("%s", json.dumps(rows(self.sweep.config, self.sweep.read())), extra={"kind": "table"})
