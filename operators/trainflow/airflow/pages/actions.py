"""The buttons of a run's page. Each may be pressed twice, and then does its work once."""

import threading
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from airflow.api_fastapi.core_api.datamodels.hitl import UpdateHITLDetailPayload
from airflow.api_fastapi.core_api.routes.public.hitl import update_hitl_detail
from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session
from airflow.utils.state import State, TaskInstanceState
from airflow.utils.types import DagRunTriggeredByType
from fastapi import APIRouter, Depends, Form, HTTPException, Request
from fastapi.responses import Response
from sqlalchemy import select

from trainflow.airflow import database
from trainflow.airflow.configs import find_project
from trainflow.airflow.links import APPROVE, REJECT
from trainflow.airflow.pages.access import Visiting, Visitor
from trainflow.airflow.pages.clusters import reaching_clusters
from trainflow.airflow.pages.responses import to_run, to_run_of
from trainflow.airflow.pages.stores import CREDENTIALS, NamedRun
from trainflow.errors import ConfigError, TrainflowError
from trainflow.report import store_reports_of_promotion
from trainflow.runs.again.earlier import obstacle_to_rerunning, obstacle_to_resuming, refuse
from trainflow.runs.attempts import ending
from trainflow.runs.request import resolve_request
from trainflow.runs.state.best import best_id
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps import promote
from trainflow.spec.config import RunStamp, is_stage
from trainflow.spec.keys.params import RERUN, RESUME

_AGAIN = {"resume": (RESUME, obstacle_to_resuming), "rerun": (RERUN, obstacle_to_rerunning)}
_JOB_OPERATORS = ("LaunchTrainingOperator", "SweepOperator", "PreprocessOperator", "EvaluateOperator")
_one_at_a_time = threading.Lock()


def _from_our_own_page(request: Request) -> None:
    """Another site's form must not act with a visitor's cookie. A browser sends one of these, and a script neither."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    if site != "same-origin" and (site or (origin and origin.partition("://")[2] != request.url.netloc)):
        raise HTTPException(403, "This request came from another site.")


router = APIRouter(prefix="/runs/{model}/{run_id}", dependencies=[Depends(_from_our_own_page)])
Text = Annotated[str, Form(max_length=10_000)]


def _dag_of(record: Record) -> str:
    return str(record.airflow.get("dag_id") or record.model)


def offered(run: Run, record: Record, visitor: Visitor, is_asking: bool) -> set[str]:
    """What can be done with a run now, by this visitor."""
    winner = promote.candidate(run)
    is_pending = promote.is_pending(record.promotion) or (is_asking and not (record.promotion or record.parent))
    is_done = best_id(run.store, run.model) == winner.id and promote.unannounced(winner) is None
    possible = {
        "cancel": ("cancel runs", _dag_of(record), record.state == "running" and not is_stage(run.id)),
        "approve": ("approve runs", _dag_of(record), is_pending),
        "resume": ("start runs", run.model, not obstacle_to_resuming(record)),
        "rerun": ("start runs", run.model, not obstacle_to_rerunning(record)),
        "promote": ("promote runs", run.model, not (is_pending or is_done or promote.obstacle(winner.read()))),
    }
    return {name for name, (right, dag_id, applies) in possible.items() if applies and visitor.may(right, dag_id)}


@router.post("/cancel")
def cancel(run: NamedRun, visitor: Visiting) -> Response:
    visitor.require("cancel runs", _dag_of(run.read()))
    stopping = threading.Thread(target=_cancel, args=(run, f"cancelled by {visitor.name}"), daemon=True)
    stopping.start()
    stopping.join(2)  # The ranks may take minutes to save.
    return to_run(run)


def _cancel(run: Run, message: str) -> None:
    try:
        with reaching_clusters():
            ending.cancel(run, message)
    except TrainflowError:  # The API server may not reach the cluster. A task that is marked failed stops its job.
        record = run.read()
        with create_session() as session:
            dag_run = None if record.parent else database.dag_run_of(session, record)
            for task in dag_run.get_task_instances(session=session) if dag_run else ():
                if task.operator in _JOB_OPERATORS and task.state and task.state not in State.finished:
                    task.set_state(TaskInstanceState.FAILED, session=session)


@router.post("/promote")
def promote_by_hand(run: NamedRun, visitor: Visiting, why: Text = "") -> Response:
    visitor.require("promote runs", run.model)
    promote.promote_by_hand(winner := promote.candidate(run), visitor.name, why.strip())
    store_reports_of_promotion(winner)
    database.announce(winner)
    return to_run(run)


@router.post("/approve")
def approve(run: NamedRun, visitor: Visiting) -> Response:
    return _answer(run, visitor, APPROVE)


@router.post("/reject")
def reject(run: NamedRun, visitor: Visiting) -> Response:
    return _answer(run, visitor, REJECT)


def _answer(run: Run, visitor: Visitor, answer: str) -> Response:
    """Through its task if that is asking. A run of the terminal has none that could."""
    visitor.require("approve runs", _dag_of(run.read()))
    with _one_at_a_time:
        record, winner = run.read(), promote.candidate(run)
        with create_session() as session:
            task = database.promote_task_of(session, record)
            if task and task.state not in State.finished:
                if task.state in database.ASKING and (promote.is_pending(record.promotion) or not record.parent):
                    payload = UpdateHITLDetailPayload(chosen_options=[answer])
                    update_hitl_detail(task.dag_id, task.run_id, task.task_id, payload, visitor.user, session)
                elif not (task.hitl_detail and task.hitl_detail.response_received):
                    raise HTTPException(
                        409, "Airflow has not asked for an approval of this run yet. Try again in a moment."
                    )
                return to_run(run)
        if promote.is_pending(record.promotion):
            if answer == REJECT:
                promote.note_decision(winner, f"{visitor.name} rejected it")
            elif not promote.promote(winner, visitor.name):
                database.announce(winner)
            store_reports_of_promotion(winner)
    return to_run(run)


@router.post("/{verb}")
def again(run: NamedRun, verb: Literal["resume", "rerun"], visitor: Visiting, params: Text = "") -> Response:
    """`params` has one NAME=VALUE on each line."""
    visitor.require("start runs", run.model)
    key, obstacle = _AGAIN[verb]
    refuse(run, verb, obstacle(run.read()))
    conf: dict[str, Any] = {**_read(params), key: run.id}
    if (project := find_project()).has_model(run.model):  # Otherwise `prepare` finds what is wrong.
        resolve_request(project, run.model, conf, RunStamp.new(run.model), CREDENTIALS)
    with _one_at_a_time, create_session() as session:
        active = session.scalars(
            select(DagRun).where(DagRun.dag_id == run.model, DagRun.state.in_(State.unfinished_dr_states))
        )
        if not (dag_run := next((each for each in active if each.conf == conf), None)):
            run_id = f"{verb}__{datetime.now(UTC).isoformat()}"
            dag_run = database.create_dag_run(session, run.model, run_id, conf, visitor.name, DagRunTriggeredByType.UI)
        return to_run_of(run.model, dag_run.run_id)


def _read(params: str) -> dict[str, str]:
    pairs = [line.strip().partition("=") for line in params.splitlines() if line.strip()]
    if wrong := [name for name, equals, _ in pairs if not equals]:
        raise ConfigError(f"{wrong[0]}: write it as NAME=VALUE, one on each line")
    return {name.strip(): value.strip() for name, _, value in pairs}
