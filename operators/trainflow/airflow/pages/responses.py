"""The pages' addresses, and the headers that every page is sent with."""

from typing import Any
from urllib.parse import quote, urlencode

from fastapi.responses import HTMLResponse, RedirectResponse, Response

from trainflow.airflow.links import PREFIX, base_path
from trainflow.report.templating import render
from trainflow.runs.state.run import Run

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data: blob:; "
    "form-action 'self'; frame-ancestors 'self'; base-uri 'none'"
)
HEADERS = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def page(template: str, status: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(render(template, **{"base": base_path(), **values}), status, HEADERS)


def airflow_path() -> str:
    return base_path().removesuffix(PREFIX)


def dag_run_path(dag_id: str, run_id: str) -> str:
    return f"{airflow_path()}/dags/{quote(dag_id)}/runs/{quote(run_id, safe='')}"


def to_run(run: Run) -> Response:
    return RedirectResponse(f"{base_path()}/runs/{quote(run.model)}/{quote(run.id)}", 303)


def to_run_of(dag_id: str, run_id: str) -> Response:
    return RedirectResponse(f"{base_path()}/dag-runs/{quote(dag_id)}?{urlencode({'run_id': run_id})}", 303)
