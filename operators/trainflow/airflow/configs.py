"""Where an Airflow process finds the configs folder, and the files that models name."""

import os
from pathlib import Path
from typing import Any

from airflow.sdk import Context, conf

from trainflow.runs.state.run import Run
from trainflow.spec.config import Config
from trainflow.spec.loading.project import Project


def find_project(configs: str | os.PathLike[str] | None = None, near: str | None = None) -> Project:
    """The given folder, else TRAINFLOW_CONFIGS, else `configs` beside or inside a DAG folder.

    That is Airflow's own, or the one that holds the DAG file `near`, which may be in a bundle.
    """
    if configs or os.environ.get("TRAINFLOW_CONFIGS"):
        return Project(configs)
    folders = [Path(conf.get("core", "dags_folder") or ".").expanduser(), *([Path(near).parent] if near else [])]
    candidates = (folder for dags in folders for folder in (dags.parent / "configs", dags / "configs"))
    return Project(next(filter(Path.is_dir, candidates), None))


def bundle_folder(context: Context) -> str | None:
    """This worker's checkout of the DAG's bundle, if that is a version of a repository."""
    bundle = getattr(context["ti"], "bundle_instance", None)
    if not (bundle and bundle.supports_versioning):
        return None
    return os.path.abspath(str(getattr(bundle, "repo_path", bundle.path)))


def use_own_checkout(run: Run, context: Context) -> Run:
    """The run's configuration names code and data in the checkout of the worker that prepared it."""
    if ours := bundle_folder(context):
        run.config = in_checkout(run.config, run.read().airflow.get("bundle"), ours)
    return run


def in_checkout(config: Config, theirs: str | None, ours: str | None) -> Config:
    if not (theirs and ours) or theirs == ours:
        return config

    def moved(section: Any, key: str) -> Any:
        path = getattr(section, key, None)
        if not path or not f"{path}/".startswith(f"{theirs}/") or getattr(section, "in_place", False):
            return section
        return section.model_copy(update={key: ours + path.removeprefix(theirs)})

    data = {name: moved(dataset, "source") for name, dataset in config.model.data.items()}
    model = config.model.model_copy(update={"code": moved(moved(config.model.code, "path"), "git"), "data": data})
    stages, others = (
        {key: in_checkout(each, theirs, ours) for key, each in part.items()} for part in (config.stages, config.others)
    )
    return config.model_copy(update={"model": model, "stages": stages, "others": others})
