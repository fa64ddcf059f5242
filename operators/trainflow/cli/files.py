"""The commands that work on files alone: init, validate, plan, schema and import."""

import enum
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainflow.cli.options import ModelName, OnCluster, Params, given, model_name
from trainflow.cli.terminal import AsJson, complain, print_json
from trainflow.errors import ConfigError
from trainflow.events import counted

if TYPE_CHECKING:
    from trainflow.runs.plan import Plan

_RANKS_SHOWN = 16


class FileKind(enum.StrEnum):
    model = "model"
    cluster = "cluster"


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
    from trainflow.spec.project import Project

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
            for config in project.model(name).previews():
                preflight.check(config)
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*problems)
    checked = [counted(len(found), kind) for found, kind in ((names, "model"), (clusters, "cluster")) if found]
    print(f"{' and '.join(checked)}: no errors")


def plan(model: ModelName, cluster: OnCluster = None, params: Params = None, as_json: AsJson = False) -> None:
    """Print what would be submitted, connecting to nothing."""
    from trainflow.launchers.launch import unused_settings
    from trainflow.runs import plan as planning
    from trainflow.spec.project import Project

    config = Project().model(model_name(model)).resolve(given(cluster, params))
    planned = planning.plan(planning.rehearsal(config))
    for note in unused_settings(config):
        complain(f"note: {note}")
    if as_json:
        print_json({"files": planned.files, "processes": planned.processes})
    else:
        print(f"# {config.name} on {config.model.cluster} ({config.cluster.type}). SHA256 stands for a hash.")
        _print_plan(planned)


def _print_plan(planned: "Plan") -> None:
    for name, text in planned.scheduler_files.items():
        if text:
            print(f"\n# {name}\n{text.rstrip()}")
    launch = planned.launch
    print("\n# Environment of every process")
    print(*(f"{name}={shlex.quote(value)}" for name, value in launch["env"].items()), sep="\n")
    if launch["setup"]:
        print("\n# Setup, on each node", *launch["setup"], sep="\n")
    if container := launch["container"]:
        print("\n# Each command runs under", shlex.join([*container["argv"], container["image"]]), sep="\n")
    print(f"\n# Processes, in {launch['workdir']}")
    shown = None
    for process, entry in zip(planned.processes[:_RANKS_SHOWN], launch["processes"], strict=False):
        details = [f"{name}={value}" for name, value in entry["env"].items()]
        details += [f"cpus {process['cpus'][0]}-{process['cpus'][-1]}"] if process["cpus"] else []
        print(
            f"node {process['node']}, {process['name']}{f' (by {by})' if (by := process['started_by']) else ''}:",
            *details,
        )
        argv = process["argv"]
        if (
            command := process.get("script")
            or (argv[4] if argv[:4] == ["bash", "-eo", "pipefail", "-c"] else shlex.join(argv))
        ) != shown:
            print("    " + (shown := command).rstrip().replace("\n", "\n    "))
    if (more := len(launch["processes"]) - _RANKS_SHOWN) > 0:
        print(f"... and {more:,} more; --json lists them all")


def schema(kind: Annotated[FileKind, typer.Argument()] = FileKind.model) -> None:
    """Print the JSON Schema of model files, or of cluster files, for an editor."""
    from trainflow.spec.schema import json_schema

    print_json(json_schema(kind))


def import_file(file: Path) -> None:
    """Print a model file made from an sbatch script, a DistributeTrain resource or an FfDL manifest."""
    from trainflow.importers import convert

    text, notes = convert(file)
    sys.stdout.buffer.write(text.encode())
    for note in notes:
        complain(f"{file}: {note}")
