"""The digits model as a hand-written Airflow DAG. Copy it into your DAG folder, and point the paths at your files."""

from pathlib import Path

from airflow.sdk import DAG, task

from trainflow.airflow import (
    CollectCheckpointsOperator,
    LaunchTrainingOperator,
    PackageCodeOperator,
    StageDatasetOperator,
)

EXAMPLES = Path(__file__).resolve().parent

with DAG("custom_digits", params={"steps": 200}) as dag:
    data = StageDatasetOperator(task_id="stage", cluster="local", data={"digits": EXAMPLES / "data/digits.csv"})
    code = PackageCodeOperator(task_id="package", cluster="local", code=EXAMPLES / "digits")
    job = LaunchTrainingOperator(
        task_id="train",
        cluster="local",
        data=data.output,
        code=code.output,
        command="python train.py --data {{ data.digits }} --output {{ output_dir }} --steps {{ params.steps }}",
        resources={"processes_per_node": 2},
        checkpoints="auto",
    )
    result = CollectCheckpointsOperator(task_id="collect", job=job.output).as_teardown(on_failure_fail_dagrun=True)

    @task
    def announce(run):
        print(f"The checkpoint is {run['checkpoint']['path']}")

    announce(result.output)
