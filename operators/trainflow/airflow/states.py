"""Asks Airflow for a task's state. It calls `on_kill` alike when a person ends a task and when it only moves one."""

from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from trainflow.errors import Unreachable

AT_WORK = ("running", "deferred")
WANTED = (*AT_WORK, "up_for_retry", "up_for_reschedule", "scheduled", "queued")
"""Any other state is somebody's decision to end the task: marked failed or successful, cleared, or timed out."""


def state_of(task: Any) -> str | None:
    """Of a task instance, in a worker or the triggerer. None if it has been cleared or deleted."""
    try:
        runs = RuntimeTaskInstance.get_task_states(task.dag_id, task.map_index, [task.task_id], run_ids=[task.run_id])
    except Exception as error:
        raise Unreachable(f"Airflow does not say what state task '{task.task_id}' is in: {error}") from None
    return next(iter(runs.get(task.run_id, {}).values()), None)
