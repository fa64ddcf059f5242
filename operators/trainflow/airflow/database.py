"""What is done in Airflow's database from outside a task: by the pages, `trainflow promote` and `trainflow ui`."""

import json
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from airflow.assets.manager import asset_manager
from airflow.models.asset import AssetModel
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.serialization.definitions.param import SerializedParamsDict
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState, State, TaskInstanceState
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import select
from sqlalchemy.orm import Session

from trainflow.airflow.links import asset_uri
from trainflow.errors import ConfigError
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.steps import promote

ASKING = (TaskInstanceState.AWAITING_INPUT, TaskInstanceState.DEFERRED)
_announcing = threading.Lock()


def dag_run_of(session: Session, record: Record) -> DagRun | None:
    ids = (DagRun.dag_id == record.airflow.get("dag_id", ""), DagRun.run_id == record.airflow.get("run_id", ""))
    return session.scalar(select(DagRun).where(*ids))


def promote_task_of(session: Session, record: Record) -> TaskInstance | None:
    dag_run = dag_run_of(session, record)
    return dag_run.get_task_instance("promote", session=session) if dag_run else None


def create_dag_run(
    session: Session, dag_id: str, run_id: str, conf: Mapping[str, Any], user: str, by: DagRunTriggeredByType
) -> DagRun:
    """It is not checked against today's form, since `prepare` fills in what an earlier run was given."""
    model, dag = session.get(DagModel, dag_id), SerializedDagModel.get_dag(dag_id, session=session)
    if not (model and dag) or model.is_stale:
        raise ConfigError(f"Airflow has no DAG '{dag_id}'; put the model's file back, or use the command line")
    dag.params = SerializedParamsDict()
    return dag.create_dagrun(
        run_id=run_id,
        run_after=datetime.now(UTC),
        conf=dict(conf),
        run_type=DagRunType.MANUAL,
        triggered_by=by,
        triggering_user_name=user,
        state=DagRunState.QUEUED,
        session=session,
    )


def adopt(run: Run, dag_id: str, conf: Mapping[str, Any], user: str, tasks: Mapping[str, str | None]) -> None:
    """Give a run of the terminal a DAG run here, with its tasks as they ended.

    If it has not ended, whatever drove it was killed. Its tasks then start here, and find its job.
    """
    record = run.read()
    with create_session() as session:
        if dag_run_of(session, record):
            return
        run_id = record.airflow.get("run_id") or f"terminal__{run.id}"
        dag_run = create_dag_run(session, dag_id, run_id, conf, user, DagRunTriggeredByType.CLI)
        ids: dict[str, Any] = {"dag_id": dag_id, "run_id": run_id, "task_id": "prepare"}
        for key, value in (("trainflow_stamp", list(run.config.run)), ("trainflow_run", run.reference)):
            session.add(TaskStateStoreModel(dag_run_id=dag_run.id, key=key, value=json.dumps(value), **ids))
        if record.state == "running":
            return
        XComModel.set("return_value", run.reference, serialize=False, session=session, **ids)
        passed = record.state == "succeeded"
        for task in dag_run.get_task_instances(session=session):
            state, otherwise = tasks.get(task.task_id), "skipped" if passed else "upstream_failed"
            task.set_state(state if state in State.finished else otherwise, session=session)
            task.try_number = 1  # Or clearing it would not count as asking for the run again.
        dag_run.set_state(DagRunState.SUCCESS if passed else DagRunState.FAILED)
        dag_run.start_date, dag_run.end_date = record.started_at, record.ended_at


def announce(run: Run) -> bool:
    """Start the models that follow this run's, unless that has been done. False if Airflow does not know the model."""
    with _announcing:
        if (number := promote.unannounced(run)) is None:
            return True
        record = run.read()
        with create_session() as session:
            ours = (AssetModel.name == run.model, AssetModel.uri == asset_uri(run.model))
            if not (asset := session.scalar(select(AssetModel).where(*ours))):
                return False
            asset_manager.register_asset_change(asset=asset, extra=promote.announcement(record), session=session)
            task = promote_task_of(session, record)
            if task and task.state in ASKING and promote.candidate(run.sibling(record.parent or run.id)).id == run.id:
                task.set_state(TaskInstanceState.SKIPPED, session=session)  # A person has decided without it.
        run.set(announced=number)
    return True
