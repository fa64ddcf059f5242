"""The tasks of a model's DAG and of its sweep's, and their order."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator

from trainflow.airflow import operators
from trainflow.airflow.launch import LaunchTrainingOperator
from trainflow.airflow.promote import PromoteOperator, model_asset
from trainflow.airflow.stages import EvaluateOperator, PreprocessOperator
from trainflow.airflow.sweep import SweepOperator
from trainflow.spec.config import EVALUATE
from trainflow.spec.keys.model import AirflowOptions
from trainflow.spec.loading.project import Project

CLEARING = (
    "Clearing `train` alone goes on with the code and configuration that the run has stored. For today's, clear "
    "`prepare` and all after it, or resume the run from its page."
)
_RETRY = timedelta(seconds=5)


def add_tasks(
    dag: DAG,
    project: Project,
    name: str,
    options: AirflowOptions,
    stages: Mapping[str, list[str]],
    sweeps: bool,
    problem: str | None = None,
) -> None:
    """`stages` has each stage's task, with the steps' tasks that it needs."""
    common: dict[str, Any] = {"dag": dag, "owner": options.owner, "retries": options.retries, "retry_delay": _RETRY}
    common |= {"queue": options.queue} if options.queue else {}
    common["configs"] = str(project.folder)
    prepare = operators.PrepareRunOperator(task_id="prepare", model=name, problem=problem, sweeps=sweeps, **common)
    common["prepared_by"] = prepare.task_id
    inputs: list[BaseOperator] = [
        operators.StageDatasetOperator(task_id="stage_data", **common),
        operators.PackageCodeOperator(task_id="package_code", **common),
    ]
    prepare >> inputs

    steps = {task: PreprocessOperator(task_id=task, **common) for task in stages if task != EVALUATE}
    for task, step in steps.items():
        step << ([steps[other] for other in stages[task]] or inputs)
    last_steps = [step for step in steps.values() if not step.downstream_task_ids]

    kind = SweepOperator if sweeps else LaunchTrainingOperator
    jobs: list[BaseOperator] = [
        kind(task_id="sweep" if sweeps else "train", pool=options.pool, doc_md=None if sweeps else CLEARING, **common)
    ]
    jobs[0] << (last_steps or inputs)
    if EVALUATE in stages and not sweeps:  # A sweep evaluates each trial.
        jobs.append(EvaluateOperator(task_id=EVALUATE, **common))
        jobs[0] >> jobs[1]
    collect = operators.CollectCheckpointsOperator(task_id="collect", **common).as_teardown(on_failure_fail_dagrun=True)
    jobs[-1] >> collect
    [jobs[-1], collect] >> PromoteOperator(task_id="promote", outlets=[model_asset(name)], **common)
