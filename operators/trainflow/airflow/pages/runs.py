"""A run's page, its logs, and the comparison of runs."""

from typing import Annotated, Any

from airflow.utils.session import create_session
from fastapi import APIRouter, BackgroundTasks, HTTPException, Query
from fastapi.responses import PlainTextResponse, Response

from trainflow.admin import comparing
from trainflow.airflow import database
from trainflow.airflow.pages import responses, stores
from trainflow.airflow.pages.access import Visiting, Visitor
from trainflow.airflow.pages.actions import offered
from trainflow.airflow.pages.clusters import reaching_clusters
from trainflow.airflow.pages.downloads import stored_files
from trainflow.airflow.pages.stores import NamedRun
from trainflow.report.pages import comparison_values, run_values
from trainflow.report.templating import plain
from trainflow.runs.attempts import logs
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run

_TAIL_BYTES = 200_000
_FILES_SHOWN = 1000

router = APIRouter()
Attempt = Annotated[int | None, Query(ge=1)]
Rank = Annotated[str | None, Query(pattern=r"^(all|\d{1,7})$")]


@router.get("/runs/{model}/{run_id}")
def one_run(
    run: NamedRun,
    visitor: Visiting,
    later: BackgroundTasks,
    attempt: Attempt = None,
    rank: Rank = None,
    all_files: bool = False,
) -> Response:
    record, with_logs = run.read(), visitor.may("read the logs", run.model)
    with create_session() as session:
        dag_run = database.dag_run_of(session, record)
        link = dag_run and responses.dag_run_path(dag_run.dag_id, dag_run.run_id)
        is_active = bool(dag_run and dag_run.state in ("queued", "running"))
        task = database.promote_task_of(session, record)
        is_asking = bool(task and task.state in database.ASKING)
    files = stored_files(run, record, visitor)
    is_live = record.state == "running" or is_active or bool(record.attempts and not record.ended_at)
    return responses.page(
        "served.html",
        **run_values(run, with_logs),
        live=(10 if record.state == "running" or is_asking else 3) if is_live else 0,
        dag_run=link,
        offered=offered(run, record, visitor, is_asking),
        followers=[
            each.run_id for _, own in stores.summaries(later, run.store)[0] for each in own if each.follows == run.id
        ],
        log=_log_values(run, record, attempt, rank) if with_logs and record.attempts else None,
        files=list(files.items())[: None if all_files else _FILES_SHOWN],
        file_count=len(files),
    )


def _log_values(run: Run, record: Record, number: int | None, rank: str | None) -> dict[str, Any]:
    """By default the last attempt's, and of the rank that failed in it. A log on a cluster is left to the browser."""
    attempt = _attempt(record, number)
    rank = rank or ("all" if attempt.failed_rank is None else str(attempt.failed_rank))
    is_stored = logs.is_stored(attempt, record.collected)
    return {
        "attempt": attempt,
        "rank": rank,
        "ranks": run.config.model.world_size,
        "text": _tail(run, record, attempt, rank) if is_stored else None,
        "file": f"logs/attempt-{attempt.number}/{logs.name_of(_number(rank))}",
    }


@router.get("/runs/{model}/{run_id}/log")
def end_of_log(run: NamedRun, visitor: Visiting, attempt: Attempt = None, rank: Rank = None) -> Response:
    visitor.require("read the logs", run.model)
    record = run.read()
    with reaching_clusters():
        return PlainTextResponse(
            plain(_tail(run, record, _attempt(record, attempt), rank or "all")), headers=responses.HEADERS
        )


def _attempt(record: Record, number: int | None) -> AttemptRecord:
    if not record.attempts or (number or 0) > len(record.attempts):
        raise HTTPException(404, f"Run {record.run_id} has made {len(record.attempts)} attempt(s).")
    return record.attempts[(number or 0) - 1]


def _number(rank: str) -> int | None:
    return None if rank == "all" else int(rank)


def _tail(run: Run, record: Record, attempt: AttemptRecord, rank: str) -> str:
    return logs.tail(run, attempt, record.collected, _number(rank), _TAIL_BYTES) or "Nothing was printed."


@router.get("/compare")
def compare(
    visitor: Visiting, run: Annotated[list[str], Query(default_factory=list, max_length=comparing.MAX_RUNS)]
) -> Response:
    """Each `run` is MODEL/ID."""
    if not run:
        raise HTTPException(400, "Tick the runs to compare in the list first.")
    runs = [_named(name, visitor) for name in run]
    with_code = all(visitor.may("read the code", each.model) for each in runs)
    return responses.page("compare.html", **comparison_values(comparing.compare(runs, with_code)), with_code=with_code)


def _named(name: str, visitor: Visitor) -> Run:
    model, _, run_id = name.partition("/")
    return stores.find_run(model, run_id or "-", visitor)
