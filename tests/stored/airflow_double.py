"""Stands in for Airflow's scheduler and triggerer around the real DAG, so that a task can change release mid-way.

    airflow_double.py defer MODEL STATE     runs the tasks until `train` defers
    airflow_double.py resume MODEL STATE    runs the stored trigger, and then the tasks that are left
    airflow_double.py stop MODEL STATE      tells the stored trigger that its task was marked failed, and collects

STATE is a JSON file with what Airflow's database would hold. This uses only what Airflow itself calls, so it runs
under every release.
"""

import asyncio
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

from airflow.sdk.exceptions import TaskDeferred

from trainflow.airflow import build_dags

action, model, state_file = sys.argv[1:]
dag = build_dags(os.environ["TRAINFLOW_CONFIGS"])[model]
state = {"xcom": {}, "task_state": {}} if action == "defer" else json.loads(Path(state_file).read_text())


def context_of(task):
    task_state = state["task_state"].setdefault(task, {})
    return {
        "dag": dag,
        "run_id": "manual",
        "params": {},
        "dag_run": SimpleNamespace(conf={}, run_type=SimpleNamespace(value="manual"), start_date=datetime.now(UTC)),
        "task_state_store": SimpleNamespace(
            get=task_state.get, set=lambda key, value, **_: task_state.update({key: value})
        ),
        "ti": SimpleNamespace(
            dag_id=model,
            max_tries=0,
            xcom_pull=lambda task_ids: state["xcom"].get(task_ids),
            xcom_push=lambda _, value: state["xcom"].update({task: value}),
        ),
    }


def run_task(task, method="execute", **arguments):
    state.pop("deferred", None)
    try:
        state["xcom"][task] = getattr(dag.get_task(task), method)(context_of(task), **arguments)
    except TaskDeferred as deferral:
        path, trigger_arguments = deferral.trigger.serialize()
        state["deferred"] = {"path": path, "arguments": trigger_arguments, "method": deferral.method_name}
    Path(state_file).write_text(json.dumps(state))


def stored_trigger():
    return resolve_name(state["deferred"]["path"])(**state["deferred"]["arguments"])


async def first_event(trigger):
    return (await anext(trigger.run())).payload


if action == "defer":
    for task in ("prepare", "stage_data", "package_code", "train"):
        run_task(task)
elif action == "resume":
    while "deferred" in state:
        run_task("train", state["deferred"]["method"], event=asyncio.run(first_event(stored_trigger())))
    run_task("collect")
else:
    asyncio.run(stored_trigger().on_kill())
    run_task("collect")
