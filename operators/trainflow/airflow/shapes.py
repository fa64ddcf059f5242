"""Which DAGs and tasks a model has. Airflow ends a task that leaves its DAG, so a broken file keeps its last shape."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow.sdk import get_parsing_context

from trainflow.agent import files
from trainflow.agent.protocol.layout import JsonFile
from trainflow.spec.config import EVALUATE, SWEEP_SUFFIX, home, step_task
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.stages import on_each_cluster, outline

_FORMAT = 1


class Shape(NamedTuple):
    stages: Mapping[str, list[str]] = {}
    """Each stage's task, with the steps' tasks that it needs."""
    has_sweep: bool = False


def shape_of(project: Project, name: str, document: Mapping[str, Any], is_broken: bool) -> Shape:
    shape = Shape(outline(document), any(keys.get("sweep") for keys in on_each_cluster(document)))
    note: JsonFile[dict[str, Any]] = JsonFile(
        f"{home()}/dags/{hashlib.sha256(f'{project.folder}/{name}'.encode()).hexdigest()[:32]}.json"
    )
    with contextlib.suppress(OSError):  # Then a broken file has only the stages that can still be read in it.
        last = files.read_json(note) or {"format": _FORMAT, **Shape()._asdict()}
        if is_broken and last["format"] == _FORMAT:
            shape = Shape(last["stages"] or shape.stages, last["has_sweep"] or shape.has_sweep)
        elif not is_broken and last != (now := {"format": _FORMAT, **shape._asdict()}):
            files.write_json(note, now)
    return _with_what_is_wanted(shape, name)


def _with_what_is_wanted(shape: Shape, name: str) -> Shape:
    """A worker must find the task that it was sent to run, whatever the file says by now."""
    wanted = get_parsing_context()
    task = wanted.task_id or ""
    stages = {task: [], **shape.stages} if task == EVALUATE or task.startswith(step_task("")) else shape.stages
    return Shape(stages, shape.has_sweep or bool(task and wanted.dag_id == name + SWEEP_SUFFIX))
