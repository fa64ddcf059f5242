"""The commands that maintain a cluster: doctor and gc."""

from typing import TYPE_CHECKING, Annotated

import typer

from trainflow.cli.options import ClusterName, credentials, duration, model_name, stores
from trainflow.cli.terminal import console
from trainflow.errors import TrainflowError
from trainflow.humanize import counted, human_size

if TYPE_CHECKING:
    from trainflow.admin.gc import Cleanup

_STYLES = {"ok": "green", "note": "yellow", "problem": "red"}


def doctor(cluster: ClusterName) -> None:
    """Check what a run needs on a cluster, and say how to fix what is missing."""
    from trainflow.admin.doctor import examine
    from trainflow.spec.loading.project import Project

    project, healthy = Project(), True
    file = project.cluster(model_name(cluster))
    models = project.models_on(file.name) if file.cluster.transfer == "direct" else []
    for label, level, text in examine(file.cluster, credentials(), models):
        console().print(f"{level:8}", style=_STYLES[level], end="")
        console().print(f"{label}: {text}")
        healthy &= level != "problem"
    raise typer.Exit(not healthy)


def gc(
    clusters: Annotated[
        list[str] | None, typer.Argument(metavar="[CLUSTER]...", help="By default, all of the project's.")
    ] = None,
    min_age: Annotated[
        str, typer.Option(metavar="DURATION", help="Keep cached data that was used this recently.")
    ] = "1h",
    orphans: Annotated[bool, typer.Option("--orphans", help="Also stop and remove runs whose record is gone.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and lost.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also remove output that is not in the store.")] = False,
) -> None:
    """Delete collected runs and unused cached data from clusters. Touches only runs of this project's stores."""
    from trainflow.admin.gc import clean_up
    from trainflow.backends import open_backend
    from trainflow.spec.loading.project import Project

    project, seconds = Project(), duration("--min-age", min_age)
    files = [project.cluster(model_name(name)) for name in clusters or project.cluster_names]
    failures = []
    for file in files:
        if len(files) > 1:
            print(f"# {file.name}")
        try:
            backend = open_backend(file.cluster, credentials())
            for cleanup in clean_up(backend, stores(), project.has_model, seconds, orphans, dry_run, force):
                _print_cleanup(cleanup, dry_run)
        except TrainflowError as error:
            failures.append(f"{file.name}: {error}" if len(files) > 1 else str(error))
    if failures:
        raise TrainflowError("\n".join(failures))


def _print_cleanup(cleanup: "Cleanup", dry_run: bool) -> None:
    done, lose = ("would remove", "losing") if dry_run else ("removed", "and with it")
    for run_id, reason in cleanup.kept.items():
        print(f"kept {run_id}: {reason}")
    for run_id, loss in cleanup.losses.items():
        print(f"{done} {run_id}" + (f", {lose} {loss}" if loss else ": all of its output is in the store"))
    what = f"{counted(len(cleanup.runs), 'run folder')} and {counted(cleanup.trees, 'cached dataset')}"
    print(f"{cleanup.host}: {done} {what}, {human_size(cleanup.bytes)}")
