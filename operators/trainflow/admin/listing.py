"""Finds runs in stores."""

import re
from collections.abc import Callable, Iterable, Iterator

from trainflow.artifacts.store import Store
from trainflow.errors import ConfigError, TrainflowError, suggest
from trainflow.events import log
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.config import is_stage, time_part
from trainflow.transport.credentials import Credentials


def runs_in(
    stores: Iterable[Store],
    credentials: Credentials,
    wanted: Callable[[str], bool] = lambda _: True,
    stages: bool = False,
) -> list[Run]:
    """The runs of the wanted models, or else their `stages`, newest first. Lists folders and reads no record."""
    found = [
        Run(store, model, run_id, credentials)
        for store in stores
        for model in store.names("")
        if wanted(model) and not model.startswith(".") and model != "store.json"
        for run_id in store.names(f"{model}/{'stages' if stages else 'runs'}")
    ]
    return sorted(found, key=lambda run: time_part(run.id), reverse=True)


def readable(runs: Iterable[Run]) -> Iterator[Record]:
    for run in runs:
        try:
            yield run.read()
        except TrainflowError as error:
            log.warning("%s", error)


def find_run(stores: Iterable[Store], name: str, credentials: Credentials) -> Run:
    """By id, by the end of an id, or by model for its newest that is not a sweep's trial."""
    runs = runs_in(stores, credentials, stages=is_stage(name) and bool(re.search(r"-\d{6}-\w{8}$", name)))
    if run := next((run for run in runs if name == run.id or (name == run.model and not _is_a_trial(run))), None):
        return run
    matches = [run for run in runs if run.id.endswith(name)]
    if len(matches) == 1:
        return matches[0]
    known = {text for run in runs for text in (run.id, run.model)}
    cure = suggest(name, known) if len(runs) < 10 else "see 'trainflow runs'"
    raise ConfigError(f"{'more than one' if matches else 'no'} run '{name}'; {cure}")


def _is_a_trial(run: Run) -> bool:
    return any(record.parent for record in readable([run]))
