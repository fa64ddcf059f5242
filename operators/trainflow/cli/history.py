"""The commands that look at runs: runs, logs and report."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from trainflow.cli.options import RunName, credentials, model_name, named_run, stores
from trainflow.cli.terminal import AsJson, complain, print_json, print_table
from trainflow.humanize import human_duration

if TYPE_CHECKING:
    from trainflow.runs.state.record import Record


def runs(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many to show; 0 for all.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from trainflow.admin.listing import readable, runs_in
    from trainflow.spec.loading.project import Project

    wanted = model and model_name(model)
    found = runs_in(stores(), credentials(), lambda name: wanted in (None, name))
    if wanted and not found:
        Project().model(wanted)  # Raises if there is no such model.
    records = list(islice(readable(found), limit or None))
    if as_json:
        print_json([record.model_dump(mode="json") for record in records])
    elif records:
        print_table([("RUN", "STATE", "CLUSTER", "LIVE JOB", "TIME", "METRIC", "RESULT"), *map(_row, records)])
    else:
        print("No runs yet.")
    if limit and len(found) > limit:
        complain(f"and {len(found) - limit:,} older; see them with --limit 0")


def _row(record: "Record") -> tuple[str, ...]:
    from trainflow.report.pages import headline_metric

    outcome = headline_metric(record), (record.result.name or "output_dir") if record.result else ""
    doing = record.state == "running" and ("moving" if record.move else "waiting" if record.waiting else None)
    state = f"{record.state} ({record.role or doing})" if record.role or doing else record.state
    return record.run_id, state, record.cluster, record.live_job or "", human_duration(record.seconds), *outcome


def logs(
    run: RunName,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, help="Only this attempt's.")] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this stage's: a step's name, train or evaluate.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
) -> None:
    """Print what a run's ranks printed, stage by stage: from the store, or from the cluster while it runs."""
    from trainflow.cli.logs import print_logs

    print_logs(named_run(run), stage, rank, attempt, follow)


def report(
    run: RunName, show: Annotated[bool, typer.Option("--open/--no-open", help="Open it in a browser.")] = True
) -> None:
    """Open a run's report, a page with its curves and attempts, and print its path."""
    import os
    import webbrowser
    from pathlib import Path

    from trainflow.report import run_page, store_report
    from trainflow.spec.config import home

    found = named_run(run)
    path = store_report(found)
    if "://" in path:
        copy = home() / "reports" / f"{found.id}.html"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(run_page(found))
        path = str(copy)
    print(path)
    if show and any(name in os.environ for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
        webbrowser.open(Path(path).as_uri())
