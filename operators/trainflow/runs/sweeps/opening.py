"""Starts a sweep: a run that stages code and data for its trials, and that trains nothing itself."""

import json
from collections.abc import Mapping
from typing import Any

from trainflow.artifacts.store import FORMAT
from trainflow.errors import ConfigError
from trainflow.runs.state.record import Record, Trial
from trainflow.runs.state.run import Run
from trainflow.spec.config import Config, RunStamp
from trainflow.spec.loading.project import ModelFile
from trainflow.spec.loading.snapshot import resolve_snapshot, take_snapshot

_VALUES_CHECKED = 100


def resolve_sweep(file: ModelFile, given: Mapping[str, Any], stamp: RunStamp) -> Config:
    """With the first trial's values, so that what the sweep stages is used. A param that is given is not searched."""
    from trainflow.runs.sweeps.search import choose  # Here, since Optuna is slow to import.

    preview = file.preview(given)
    if not (written := preview.model.sweep):
        cure = "add one, as in 'sweep: {params: {learning_rate: [0.01, 0.1]}}'"
        raise ConfigError(f"{preview.places['']}: the model has no 'sweep'; {cure}")
    spaces = {name: space for name, space in written.params.items() if given.get(name) is None}
    if not spaces:
        raise ConfigError(f"{preview.where('sweep')}: every param to search was given a value; leave one out")

    def narrowed(config: Config) -> Config:
        model = config.model.model_copy(update={"sweep": written.model_copy(update={"params": spaces})})
        return config.model_copy(update={"model": model, "run": stamp})

    values = {**given, **choose(narrowed(preview), [])}
    # A value that the rest of the file cannot take, such as too many nodes, is found now and not by its trial.
    for other in [{name: value} for name in spaces for value in spaces[name].landmarks][:_VALUES_CHECKED]:
        file.resolve(values | other, stamp)
    return narrowed(file.resolve(values, stamp))


def open_sweep(run: Run, file: ModelFile, given: Mapping[str, Any]) -> None:
    """Makes a newly opened run a sweep."""
    swept = swept_params(run.config)
    snapshot = take_snapshot(file, run.config, {**given, **swept})
    run.store.write(_snapshot_path(run), json.dumps({"format": FORMAT, **snapshot}).encode())

    def change(record: Record) -> None:
        record.trials = record.trials or []
        record.params = {name: value for name, value in record.params.items() if name not in swept}

    run.update(change)


def swept_params(config: Config) -> dict[str, Any]:
    return {name: config.params[name] for name in config.model.sweep.params} if config.model.sweep else {}


def resolve_trial(sweep: Run, trial: Trial, stamp: RunStamp) -> Config:
    snapshot = sweep.store.read_json(_snapshot_path(sweep))
    values = {name: trial.params.get(name, value) for name, value in swept_params(sweep.config).items()}
    return resolve_snapshot(snapshot, sweep.config, {**sweep.config.params, **values}, stamp)


def _snapshot_path(sweep: Run) -> str:
    return f"{sweep.path}/model.json"
