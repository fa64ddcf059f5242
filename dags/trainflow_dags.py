"""Gives Airflow one DAG for each file in configs/models."""

import os
from pathlib import Path

from trainflow.airflow import build_dags

globals().update(build_dags(os.environ.get("TRAINFLOW_CONFIGS") or Path(__file__).resolve().parents[1] / "configs"))
