"""Keeps a DAG run that a person marks failed from ending as a success.

Airflow lets a teardown such as `collect` run on, skips the tasks after it, and then judges the DAG run by those last
tasks alone. Skipped counts as success. So they are marked `upstream_failed`, in the request's own transaction.
"""

from typing import Any

from airflow.listeners import hookimpl


@hookimpl
def on_dag_run_failed(dag_run: Any, msg: str) -> None:
    if dag_run.state == "failed":  # No teardown was left to run.
        return
    # Imported here, since every Airflow process loads listeners.
    from sqlalchemy.orm import object_session

    session = object_session(dag_run)
    tasks = dag_run.get_task_instances(session=session)
    collecting = [dag_run.dag.get_task(task.task_id) for task in tasks if task.operator == "CollectCheckpointsOperator"]
    after = {task_id for task in collecting for task_id in task.get_flat_relative_ids(upstream=False)}
    for task in tasks:
        if task.task_id in after and task.state == "skipped":
            task.set_state("upstream_failed", session=session)
