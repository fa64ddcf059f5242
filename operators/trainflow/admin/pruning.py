"""`prune`: removes old runs from the store, and never one that is promoted, live, or needed by one that stays."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainflow.admin.listing import runs_in
from trainflow.agent.processes import in_parallel
from trainflow.artifacts.store import FORMAT, Store
from trainflow.errors import ConfigError
from trainflow.runs.state.best import read_history
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.catalog import mark_changed
from trainflow.runs.state.parts import now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps.promote import PROMOTED, is_pending
from trainflow.runs.unchanged import is_a_tick
from trainflow.spec.config import is_stage
from trainflow.spec.loading.project import Project
from trainflow.transport.credentials import Credentials

_RECENT = "recent"
_LIVE = _RUNNING, _WAITING = "it is running", "it is waiting for approval"


class Retention(NamedTuple):
    """A run goes only if neither of these keeps it."""

    keep: int = 0
    """How many of each model's newest runs stay. A sweep counts as one, and a skipped run as none."""
    seconds: float = 0


@dataclass
class Pruned:
    removed: dict[str, int] = field(default_factory=dict)
    """The bytes of each."""
    kept: dict[str, str] = field(default_factory=dict)
    """Why each run stays that the retention alone would have removed."""


class _Facts(NamedTuple):
    """All that is needed of a record, which is too large to hold for every run."""

    run: Run
    parent: str | None
    needs: set[str]
    standing: str | None
    age: float
    is_counted: bool
    is_a_tick: bool


def prune(
    project: Project,
    stores: Sequence[Store],
    models: Collection[str],
    retention: Retention,
    dry_run: bool,
    credentials: Credentials,
) -> Pruned:
    """Every model's runs are read, since any of them may need one of `models`. An unreadable one stops it."""
    known: dict[str, _Facts] = {}
    named = _named_in_files(project)

    def look() -> dict[str, str]:
        """Reads the runs that are new or live."""
        runs = [run for stages in (False, True) for run in runs_in(stores, credentials, stages=stages)]
        unread = [run for run in runs if run.id not in known or known[run.id].standing]
        known.update((facts.run.id, facts) for facts in in_parallel(_facts, unread) if facts)
        return _reasons({run.id: known[run.id] for run in runs if run.id in known}, models, retention, named)

    result, started = Pruned(), time.monotonic()
    reasons = look()
    looked, cost = time.monotonic(), time.monotonic() - started
    # Newest first, so that no run outlives one that it needs.
    for run in [facts.run for run_id, facts in known.items() if run_id not in reasons]:
        if not dry_run and time.monotonic() - looked > 2 * cost:  # A run may have begun, or been promoted.
            reasons, looked = look(), time.monotonic()
        if run.id not in reasons and (facts := _facts(run)) and not facts.standing:
            result.removed[run.id] = sum(run.store.sizes(run.path).values())
            if not dry_run:
                run.store.write(run.tombstone, json.dumps({"format": FORMAT, "at": now().isoformat()}).encode())
                _remove(run)
    for run in () if dry_run else _half_removed(stores, models, known, credentials):
        _remove(run)
    result.kept = {run_id: why for run_id, why in reasons.items() if why != _RECENT and not is_stage(run_id)}
    return result


def _remove(run: Run) -> None:
    """The record goes first, so that none lists files that are gone."""
    run.store.remove(f"{run.path}/run.json")
    mark_changed(run.store, run.model, run.id)
    run.store.remove(run.path)


def _half_removed(
    stores: Sequence[Store], models: Collection[str], known: Collection[str], credentials: Credentials
) -> Iterator[Run]:
    for stages in (False, True):
        for run in runs_in(stores, credentials, models.__contains__, stages):
            if run.id not in known and run.was_pruned():
                yield run


def _facts(run: Run) -> _Facts | None:
    if not run.exists():
        return None
    record = run.read()
    needs = {record.parent, record.resume_of, record.rerun_of, record.best.run_id if record.best else None}
    needs |= {each.run_id for each in record.inputs.values()}
    needs |= {each.origin for each in record.data.values() if each.key}
    needs |= {child for child in record.children.values() if is_stage(child)}
    age = (now() - (record.ended_at or record.started_at)).total_seconds()
    is_counted = not record.parent and record.state != "skipped"
    return _Facts(run, record.parent, set(filter(None, needs)), _standing(record), age, is_counted, is_a_tick(record))


def _standing(record: Record) -> str | None:
    """Why a run must stay, by its own record."""
    rule = record.config["model"].get("promote") or {}
    asks = record.state == "succeeded" and not record.parent and rule.get("approval")
    reasons = {
        _RUNNING: record.state == "running" or any(each.abandoned == "unseen" for each in record.attempts),
        "it was promoted": record.promotion == PROMOTED,
        _WAITING: is_pending(record.promotion) or (asks and not record.promotion),
        f"it is not collected; run 'trainflow collect {record.run_id}'": record.attempts and not record.collected,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _reasons(
    runs: Mapping[str, _Facts], models: Collection[str], retention: Retention, named: Mapping[str, str]
) -> dict[str, str]:
    """For each run that stays. `runs` are newest first."""
    by_model = defaultdict(list)
    for facts in runs.values():
        by_model[facts.run.store, facts.run.model].append(facts)
    reasons: dict[str, str] = {}
    for (store, model), own in by_model.items():
        newest = {facts.run.id for facts in [each for each in own if each.is_counted][: retention.keep]}
        recent = (
            facts for facts in own if model not in models or facts.run.id in newest or facts.age < retention.seconds
        )
        reasons |= {facts.run.id: _RECENT for facts in recent}
        has_all_trials = {facts.run.id for facts in own if facts.run.id in reasons or facts.standing in _LIVE}
        reasons |= {facts.run.id: _RECENT for facts in own if facts.parent in has_all_trials}
        if model in models:
            reasons = _by_model(store, model, own) | reasons
    reasons = {**named, **reasons}
    pending = list(reasons.keys() & runs.keys())
    while pending:
        facts = runs[pending.pop()]
        for needed in [each for each in facts.needs if each in runs and each not in reasons]:
            reasons[needed] = f"{facts.parent if is_stage(facts.run.id) else facts.run.id} depends on it"
            pending.append(needed)
    return {run_id: reasons[run_id] for run_id in runs if run_id in reasons}


def _by_model(store: Store, model: str, own: list[_Facts]) -> dict[str, str]:
    reasons = {facts.run.id: "the schedule compares with it" for facts in [each for each in own if each.is_a_tick][:1]}
    for name, reason in (("sweep", "it is the latest sweep"), ("latest", "it is the latest that succeeded")):
        reasons |= {bookmark["run_id"]: reason for bookmark in filter(None, [read_bookmark(store, model, name)])}
    reasons |= {facts.run.id: facts.standing for facts in own if facts.standing}
    history = [entry.run_id for entry in read_history(store, model)]
    return reasons | dict.fromkeys(history, "it was promoted") | dict.fromkeys(history[-1:], "it is the best")


def _named_in_files(project: Project) -> dict[str, str]:
    """The runs that a model's file names, in `start_from` or as data."""
    named: dict[str, str] = {}
    for name in project.model_names:
        try:
            configs = project.model(name).previews()
        except ConfigError as error:
            cure = f"nothing was pruned, since {name} may need a run; correct its file"
            raise ConfigError(*error.problems, cure) from None
        for config in configs:
            wanted = (config.model.start_from, *(dataset.checkpoint for dataset in config.model.data.values()))
            named |= dict.fromkeys(filter(None, wanted), f"{config.places['']} names it")
    return named
