"""The embedded Airflow's DAG file."""

import os

from trainflow.airflow import build_dags
from trainflow.cli.relay import relay_events

relay_events()
globals().update(build_dags(os.environ["TRAINFLOW_CONFIGS"]))
