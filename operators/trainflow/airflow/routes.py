"""The run pages' routes. Each needs a login, and shows a model only to those who may see its DAG."""

import functools
import time
from typing import Annotated
from urllib.parse import quote

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import get_user
from airflow.models.dag import DagModel
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from trainflow.admin.listing import readable, runs_in
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.airflow.links import base_path
from trainflow.airflow.stores import known_stores
from trainflow.artifacts.store import Store, open_store
from trainflow.errors import TrainflowError
from trainflow.report import run_page, runs_page
from trainflow.runs.state.run import Run
from trainflow.spec.config import SWEEP_SUFFIX, is_stage

PAGE_SIZE = 50
_STORES_SECONDS = 30
_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'", "Cache-Control": "no-store"}

User = Annotated[BaseUser, Depends(get_user)]
Page = Annotated[int, Query(ge=1)]

app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)
_credentials = AirflowCredentials()


@app.exception_handler(TrainflowError)
def _explain(request: Request, error: TrainflowError) -> Response:
    return PlainTextResponse(str(error), status_code=502)


@app.get("/runs")
def all_runs(user: User, page: Page = 1) -> Response:
    return _listing(runs_in(_stores(), _credentials, functools.cache(lambda model: _may_see(user, model))), None, page)


@app.get("/runs/{model}")
def runs_of_model(model: str, user: User, page: Page = 1) -> Response:
    model = _model_of(model)
    return _listing(_runs_of(model, user), model, page)


@app.get("/runs/{model}/{run_id}")
def one_run(model: str, run_id: str, user: User) -> Response:
    if not (run := next((run for run in _runs_of(model, user, is_stage(run_id)) if run.id == run_id), None)):
        raise HTTPException(404, "There is no such run")
    with_logs = _may_see(user, model, DagAccessEntity.TASK_LOGS)
    return HTMLResponse(run_page(run, base_path(), with_logs), headers=_HEADERS)


@app.get("/dag-runs/{model}")
def run_of_dag_run(model: str, run_id: str, user: User) -> Response:
    dag_id, model = model, _model_of(model)
    recent = readable(_runs_of(model, user)[:2000])
    ours = (
        record for record in recent if (record.airflow.get("dag_id"), record.airflow.get("run_id")) == (dag_id, run_id)
    )
    found = next((f"/{record.parent or record.run_id}" for record in ours), "")
    return RedirectResponse(f"{base_path()}/runs/{quote(model)}{found}")


def _may_see(user: BaseUser, model: str, entity: DagAccessEntity = DagAccessEntity.RUN) -> bool:
    details = DagDetails(id=model, team_name=DagModel.get_team_name(model))
    return get_auth_manager().is_authorized_dag(method="GET", access_entity=entity, details=details, user=user)


def _model_of(dag_id: str) -> str:
    is_a_model = dag_id.endswith(SWEEP_SUFFIX) and any(store.names(dag_id) for store in _stores())
    return dag_id if is_a_model else dag_id.removesuffix(SWEEP_SUFFIX)


def _runs_of(model: str, user: BaseUser, stages: bool = False) -> list[Run]:
    if not _may_see(user, model):
        raise HTTPException(403, "You may not see this DAG's runs")
    return runs_in(_stores(), _credentials, lambda name: name == model, stages)


def _listing(runs: list[Run], model: str | None, page: int) -> Response:
    records = list(readable(runs[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]))
    pages = max(1, -(-len(runs) // PAGE_SIZE))
    return HTMLResponse(runs_page(records, base_path(), model, page, pages), headers=_HEADERS)


def _stores() -> list[Store]:
    return _stores_as_of(int(time.monotonic() / _STORES_SECONDS))


@functools.lru_cache(maxsize=1)
def _stores_as_of(period: int) -> list[Store]:
    return [open_store(address, _credentials) for address in known_stores()]
