"""The test Airflow's DAG file. A marker in TRAINFLOW_HOME kills a worker just before or after it submits."""

import os
import signal
from pathlib import Path

from trainflow.airflow import build_dags
from trainflow.runs.attempts import submission
from trainflow.runs.steps import train


def die_if_asked(model, moment):
    if (marker := Path(os.environ["TRAINFLOW_HOME"], f"die-{moment}-{model}")).exists():
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def fragile_submit(run, *arguments):
    die_if_asked(run.model, "before")
    job_id = submission.submit(run, *arguments)
    die_if_asked(run.model, "after")
    return job_id


train.submit = fragile_submit
globals().update(build_dags(os.environ["TRAINFLOW_CONFIGS"]))
