"""The commands that work on files alone: init, validate, plan, schema and import."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from trainflow.cli.options import Extra, ModelName, OnCluster, Params, given, model_name
from trainflow.cli.terminal import AsJson, complain, print_json
from trainflow.errors import ConfigError
from trainflow.humanize import counted


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a starter project that runs as it is."""
    starter = Path(__file__).with_name("starter")
    names = sorted(path.relative_to(starter) for path in starter.rglob("*") if path.is_file() and path.suffix != ".pyc")
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"{folder / taken[0]} exists, and nothing was written; name an empty folder")
    try:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            print(f"wrote {shutil.copyfile(starter / name, folder / name)}")
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}; name another folder") from None
    print(f"\nNext: {'' if folder == Path() else f'cd {shlex.quote(str(folder))} && '}trainflow run example")


def validate(models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None) -> None:
    """Report every error in every model and cluster file. Needs neither Airflow nor a cluster."""
    from trainflow.runs import preflight
    from trainflow.runs.cautions import cautions
    from trainflow.spec.loading.project import Project

    project = Project()
    names = [model_name(model) for model in models] if models else project.model_names
    clusters = [] if models else project.cluster_names
    problems = [] if names else [f"{project.folder} holds no model; run 'trainflow init', or set TRAINFLOW_CONFIGS"]
    for name in clusters:
        try:
            project.cluster(name)
        except ConfigError as error:
            problems += error.problems
    for name in names:
        try:
            for config in (previews := project.model(name).previews()):
                preflight.check(config)
            for caution in dict.fromkeys(caution for each in previews for caution in cautions(each)):
                complain(f"warning: {caution}")
            for note in project.unknown_models_followed(config):
                complain(f"note: {note}")
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*problems)
    checked = [counted(len(found), kind) for found, kind in ((names, "model"), (clusters, "cluster")) if found]
    print(f"{' and '.join(checked)}: no errors")


def plan(
    model: ModelName, extra: Extra = None, cluster: OnCluster = None, params: Params = None, as_json: AsJson = False
) -> None:
    """Print what would be submitted for training and for each stage, on each cluster, connecting to nothing."""
    from trainflow.cli.plans import print_plans
    from trainflow.spec.loading.project import Project

    print_plans(Project().model(model_name(model)).resolve(given(cluster, params, extra)), as_json)


def schema(kind: Annotated[Literal["model", "cluster"], typer.Argument()] = "model") -> None:
    """Print the JSON Schema of model files, or of cluster files, for an editor."""
    from trainflow.spec.schema import json_schema

    print_json(json_schema(kind))


def import_file(file: Path) -> None:
    """Print a model file made from an sbatch script, or from a Kubeflow, SkyPilot, DistributeTrain or FfDL file."""
    from trainflow.importers import convert

    text, notes = convert(file)
    sys.stdout.buffer.write(text.encode())
    for note in notes:
        complain(f"{file}: {note}")
