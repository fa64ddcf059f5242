"""Preprocessing, training and evaluation as a hand-written Airflow DAG."""

from pathlib import Path

from airflow.sdk import DAG

from trainflow.airflow import (
    CollectCheckpointsOperator,
    EvaluateOperator,
    LaunchTrainingOperator,
    PackageCodeOperator,
    PreprocessOperator,
    StageDatasetOperator,
)

EXAMPLES = Path(__file__).resolve().parent

with DAG("custom_pipeline", params={"steps": 500}) as dag:
    raw = StageDatasetOperator(task_id="stage", data={"digits": EXAMPLES / "data/digits.csv"})
    code = PackageCodeOperator(task_id="package", code=EXAMPLES / "digits_tuning")
    data = PreprocessOperator(
        task_id="splits",
        data=raw.output,
        code=code.output,
        command="python prepare.py {{ data.digits }} {{ output_dir }}",
    )
    job = LaunchTrainingOperator(
        task_id="train",
        data=data.output,
        code=code.output,
        command="python train.py --data {{ data.splits }} --output {{ output_dir }} --steps {{ params.steps }}",
        checkpoints="auto",
    )
    evaluation = EvaluateOperator(
        task_id="evaluate",
        job=job.output,
        command="python evaluate.py {{ checkpoint }} {{ data.splits }}/held_out.npz",
        metrics={"accuracy": r"accuracy (\S+)"},
    )
    evaluation >> CollectCheckpointsOperator(task_id="collect", job=job.output).as_teardown(on_failure_fail_dagrun=True)
