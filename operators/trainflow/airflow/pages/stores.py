"""The stores whose runs the API server shows, and the runs in them."""

import contextlib
import functools
import time
from typing import Annotated

from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import BackgroundTasks, Depends, HTTPException
from sqlalchemy import func, select

from trainflow.admin.listing import nearest
from trainflow.airflow.configs import find_project
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.airflow.pages.access import Visiting
from trainflow.artifacts.store import Store, open_store
from trainflow.errors import TrainflowError
from trainflow.runs.state.catalog import Catalog, Summary
from trainflow.runs.state.run import Run
from trainflow.spec.config import SWEEP_SUFFIX, is_stage
from trainflow.spec.keys.results import StoreAddress

CREDENTIALS = AirflowCredentials()
_STORES_SECONDS = 30
_LISTING_SECONDS = 300
_listed: dict[str, float] = {}


class NoSuchRun(HTTPException):
    def __init__(self, message: str, model: str, close: list[str]) -> None:
        super().__init__(404, message)
        self.model = model
        self.close = close


def known_stores() -> list[StoreAddress]:
    """Those in the configs folder. The API server has no checkout of a DAG bundle, so other DAGs' runs are asked."""
    project = find_project()
    stores = project.stores()
    prepared = (XComModel.task_id == "prepare", XComModel.key == "return_value")
    newest = select(XComModel.dag_id, func.max(XComModel.dag_run_id).label("run")).where(*prepared)
    runs = newest.group_by(XComModel.dag_id).subquery()
    query = select(XComModel.dag_id, XComModel.value).join(runs, XComModel.dag_run_id == runs.c.run).where(*prepared)
    with create_session() as session:
        for dag_id, reference in session.execute(query):
            model = reference.get("model") if isinstance(reference, dict) else None
            if model and dag_id in (model, f"{model}{SWEEP_SUFFIX}") and not project.store_of(model):
                with contextlib.suppress(ValueError):
                    stores.append(StoreAddress.model_validate(reference.get("store")))
    return list(dict.fromkeys(stores))


def stores() -> tuple[list[Store], list[str]]:
    """And why the others cannot be opened."""
    return _stores_as_of(int(time.monotonic() / _STORES_SECONDS))


@functools.lru_cache(maxsize=1)
def _stores_as_of(period: int) -> tuple[list[Store], list[str]]:
    opened, problems = {}, []
    for address in known_stores():
        try:
            opened[address.url] = open_store(address, CREDENTIALS)
        except TrainflowError as error:
            problems.append(f"The runs in {address.url} are left out: {error}")
    return list(opened.values()), problems


def summaries(later: BackgroundTasks, only: Store | None = None) -> tuple[list[tuple[Store, list[Summary]]], list[str]]:
    """Listing a bucket takes seconds, so that is done now and then, after the page has been sent."""
    found, problems = [], list(stores()[1])
    for store in [only] if only else stores()[0]:
        try:
            catalog = Catalog(store, look_everywhere=not store.is_remote)
        except TrainflowError as error:
            problems.append(f"The runs in {store.base} are left out: {error}")
            continue
        found.append((store, catalog.runs))
        later.add_task(catalog.save)
        if store.is_remote and time.monotonic() > _listed.get(store.base, 0):
            _listed[store.base] = time.monotonic() + _LISTING_SECONDS
            later.add_task(_look_everywhere, store)
    return found, problems


def _look_everywhere(store: Store) -> None:
    with contextlib.suppress(TrainflowError):
        Catalog(store, look_everywhere=True).save()


def model_of(dag_id: str) -> str:
    is_a_model = dag_id.endswith(SWEEP_SUFFIX) and any(store.names(dag_id) for store in stores()[0])
    return dag_id if is_a_model else dag_id.removesuffix(SWEEP_SUFFIX)


def find_run(model: str, run_id: str, visitor: Visiting) -> Run:
    visitor.require("see the runs", model)
    if any(name.startswith(".") or "/" in name or "\0" in name or len(name) > 200 for name in (model, run_id)):
        raise HTTPException(404, "There is no such run.")
    runs, failure = [], None
    for _ in range(2):
        runs = [Run(store, model, run_id, CREDENTIALS) for store in stores()[0]]
        for run in runs:
            try:
                if run.exists():
                    return run
            except TrainflowError as error:
                failure = error
        _stores_as_of.cache_clear()  # A new model may have a store of its own.
    if failure:
        raise failure
    if any(run.was_pruned() for run in runs):
        raise NoSuchRun(f"Run {run_id} was removed by 'trainflow prune'.", model, [])
    ids = [name for run in runs for name in run.store.names(f"{model}/{'stages' if is_stage(run_id) else 'runs'}")]
    raise NoSuchRun(f"{model} has no run {run_id}.", model, nearest(run_id, ids[::-1]))


NamedRun = Annotated[Run, Depends(find_run)]
