"""Finds runs in stores."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from trainflow.artifacts.store import Store
from trainflow.errors import ConfigError, TrainflowError
from trainflow.events import log
from trainflow.runs.state.catalog import models_in
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.spec.config import is_stage, time_part
from trainflow.transport.credentials import Credentials

_SHOWN = 5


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
        for model in models_in(store)
        if wanted(model)
        for run_id in store.names(f"{model}/{'stages' if stages else 'runs'}")
    ]
    return sorted(found, key=lambda run: time_part(run.id), reverse=True)


def readable(runs: Iterable[Run]) -> Iterator[Record]:
    for run in runs:
        try:
            yield run.read()
        except TrainflowError as error:
            if not run.was_pruned():
                log.warning("%s", error)


def find_run(stores: Iterable[Store], name: str, credentials: Credentials) -> Run:
    """By id, by the end of an id, or by model for its newest that is not a sweep's trial."""
    stores = list(stores)
    runs = runs_in(stores, credentials, stages=is_stage(name) and bool(re.search(r"-\d{6}-\w{8}$", name)))
    named = (run for run in runs if name == run.id or (name == run.model and not _is_a_trial(run)))
    if run := next((run for run in named if not run.was_pruned()), None):
        return run
    matches = [run for run in runs if name and run.id.endswith(name)]
    if len(matches) == 1 and not matches[0].was_pruned():
        return matches[0]
    if len(matches) > 1:
        more = f" and {len(matches) - _SHOWN:,} more" if len(matches) > _SHOWN else ""
        raise ConfigError(f"more than one run '{name}'; did you mean {_listed([run.id for run in matches])}{more}?")
    pruned = (each for store in stores for model in models_in(store) for each in store.names(f"{model}/pruned"))
    if gone := next((each for each in pruned if len(name) > 5 and each.endswith(f"{name}.json")), None):
        raise ConfigError(f"run {gone.removesuffix('.json')} was removed by 'trainflow prune'; see 'trainflow runs'")
    close = nearest(name, dict.fromkeys(text for run in runs for text in (run.model, run.id)))
    cure = f"did you mean {_listed(close)}?" if close else "see 'trainflow runs'" if runs else "there are none yet"
    raise ConfigError(f"no run '{name}'; {cure}")


def nearest(name: str, known: Collection[str]) -> list[str]:
    """The names that hold `name`, or else those that look most like it, whole or at their end."""
    if holding := [each for each in known if name and name.lower() in each.lower()]:
        return holding[:_SHOWN]
    spellings = {text: each for each in reversed(list(known)) for text in (each, each[-len(name) :])}
    close = difflib.get_close_matches(name.lower(), spellings, n=3)
    return list(dict.fromkeys(spellings[text] for text in close))


def _listed(names: list[str]) -> str:
    return " or ".join(f"'{name}'" for name in names[:_SHOWN])


def differing(params: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names that do not have one value in all of the mappings."""
    first, *others = list(params) or [{}]
    names = dict.fromkeys(name for each in (first, *others) for name in each)
    return [name for name in names if any(each.get(name, ...) != first.get(name, ...) for each in others)]


def _is_a_trial(run: Run) -> bool:
    return any(record.parent for record in readable([run]))
