"""Finds runs in stores."""

from collections.abc import Callable, Iterable, Iterator

from trainflow.artifacts.store import Store
from trainflow.errors import ConfigError, TrainflowError, suggest
from trainflow.events import log
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.config import time_part
from trainflow.transport.credentials import Credentials


def runs_in(
    stores: Iterable[Store], credentials: Credentials, wanted: Callable[[str], bool] = lambda _: True
) -> list[Run]:
    """The runs of the wanted models, newest first. Lists folders and reads no record."""
    found = [
        Run(store, model, run_id, credentials)
        for store in stores
        for model in store.names("")
        if wanted(model) and not model.startswith(".") and model != "store.json"
        for run_id in store.names(f"{model}/runs")
    ]
    return sorted(found, key=lambda run: time_part(run.id), reverse=True)


def readable(runs: Iterable[Run]) -> Iterator[Record]:
    for run in runs:
        try:
            yield run.read()
        except TrainflowError as error:
            log.warning("%s", error)


def find_run(stores: Iterable[Store], name: str, credentials: Credentials) -> Run:
    """By id, by the end of an id, or by model for its newest."""
    runs = runs_in(stores, credentials)
    if run := next((run for run in runs if name in (run.id, run.model)), None):
        return run
    matches = [run for run in runs if run.id.endswith(name)]
    if len(matches) == 1:
        return matches[0]
    known = {text for run in runs for text in (run.id, run.model)}
    cure = suggest(name, known) if len(runs) < 10 else "see 'trainflow runs'"
    raise ConfigError(f"{'more than one' if matches else 'no'} run '{name}'; {cure}")
