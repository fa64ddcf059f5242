"""Where an Airflow process finds the configs folder."""

import os
from pathlib import Path

from airflow.sdk import conf

from trainflow.spec.loading.project import Project


def find_project(configs: str | os.PathLike[str] | None = None) -> Project:
    """The given folder, else TRAINFLOW_CONFIGS, else `configs` beside or inside Airflow's DAG folder."""
    if configs or os.environ.get("TRAINFLOW_CONFIGS"):
        return Project(configs)
    dags = Path(conf.get("core", "dags_folder") or ".").expanduser()
    return Project(next((folder for folder in (dags.parent / "configs", dags / "configs") if folder.is_dir()), None))
