"""`gc`: frees what no live or uncollected run needs, and finds jobs whose run is gone."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trainflow.agent.launch import Launch
from trainflow.agent.layout import Root
from trainflow.artifacts.store import Store
from trainflow.backends.base import Backend, Job
from trainflow.runs import ending
from trainflow.runs.run import Run
from trainflow.runs.watch import request_cancel
from trainflow.transport.host import Host


class Sweep(NamedTuple):
    host: str
    runs: list[str]
    trees: int
    bytes: int
    kept: dict[str, str]
    """Why each remaining run of ours stays."""


def collect_garbage(
    backend: Backend,
    stores: Sequence[Store],
    has_model: Callable[[str], bool],
    min_age: int,
    orphans: bool,
    dry_run: bool,
) -> Iterator[Sweep]:
    ours = {identity: store for store in stores if (identity := store.identity(create=False))}
    root = Root(backend.cluster.root)
    for host in backend.hosts():
        host.call("requests.open_root", path=root.path)
        doomed, kept = [], {}
        for run_id in host.call("requests.names", folder=root.runs):
            marker = host.read_json(root.run(run_id).marker) or {}
            if store := ours.get(marker.get("store_id", "")):
                run = Run(store, marker["model"], run_id, backend.credentials)
                reason = (
                    _reason_to_keep(run, has_model)
                    if run.exists()
                    else _orphan(backend, host, run_id, orphans, dry_run)
                )
                if reason:
                    kept[run_id] = reason
                else:
                    doomed.append(run_id)
        freed = host.call("sweeping.sweep", root=root.path, min_age=min_age, dry_run=dry_run, doomed_runs=doomed)
        yield Sweep(host.name, doomed, freed["trees"], freed["bytes"], kept)


def _reason_to_keep(run: Run, has_model: Callable[[str], bool]) -> str | None:
    record = run.read()
    if record.collected:
        return None
    if not record.attempts:
        return "it is running"
    if record.unfinished and not ending.is_over(run.backend, run.job(record.unfinished)):
        if has_model(run.model):
            return "it is running"
        return f"its job is alive, but there is no model file; restore it, or run 'trainflow cancel {run.id}'"
    return f"it has not been collected; if Airflow has given up on it, run 'trainflow collect {run.id}'"


def _orphan(backend: Backend, host: Host, run_id: str, remove: bool, dry_run: bool) -> str | None:
    """For a run whose record has been deleted."""
    folder = Root(backend.cluster.root).run(run_id)
    numbers = sorted(map(int, host.call("requests.names", folder=folder.attempts)))
    if not numbers or host.exists(folder.collected):
        return None
    attempt = folder.attempt(numbers[-1])
    alive = False
    if document := host.read_json(attempt.launch):
        launch = Launch.from_json(document)
        job = Job(name=launch.job, path=attempt.path, nodes=launch.agents, hosts=tuple(launch.placement.hosts))
        alive = not ending.is_over(backend, job)
        if remove and not dry_run:
            request_cancel(backend, job, "its run is gone from the store")
            ending.confirm_gone(backend, job, launch.limits.lease)
    state = "its job is STILL RUNNING" if alive else "it was never collected"
    return None if remove else f"its record is gone from the store, and {state}; add --orphans to remove it"
