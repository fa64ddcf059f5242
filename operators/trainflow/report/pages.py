"""Fills the templates. Everything from a record is escaped."""

import functools
from collections.abc import Sequence

import jinja2

from trainflow.artifacts.datasets import Staged
from trainflow.humanize import human_duration, human_size, number
from trainflow.report.chart import chart
from trainflow.report.sweeps import sweep_values
from trainflow.runs.results.goodput import goodput
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.record import Record, now
from trainflow.runs.state.run import Run


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainflow.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(duration=human_duration, size=human_size, number=number)
    return environment


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


def headline_metric(record: Record) -> str:
    """The metric that ranks a sweep or decides promotion, or else the first."""
    keys = ("sweep", "promote") if record.role else ("promote",)
    chosen = [(record.config.get("model", {}).get(key) or {}).get("metric") for key in keys]
    name = next((name for name in (*chosen, *record.metrics) if name in record.metrics), None)
    return f"{name} {number(record.metrics[name])}" if name else ""


def runs_page(records: Sequence[Record], base: str, model: str | None, page: int, pages: int) -> str:
    rows = [(record, headline_metric(record)) for record in records]
    live = any(record.state == "running" for record in records)
    return _render("runs.html", rows=rows, base=base, model=model, page=page, pages=pages, live=live)


def run_page(run: Run, base: str | None = None, with_logs: bool = True) -> str:
    """`base` is where the pages are served; without it the page is a standalone file."""
    record = run.read()
    best = (read_bookmark(run.store, run.model, "best") or {}).get("run_id")
    rival = read_curves(Run(run.store, run.model, best, run.credentials)) if best and best != run.id else {}
    ended = record.ended_at or now()
    span = max((ended - record.started_at).total_seconds(), 1)
    timeline = [
        (
            attempt,
            (attempt.submitted_at - record.started_at).total_seconds() / span,
            ((attempt.ended_at or ended) - attempt.submitted_at).total_seconds(),
        )
        for attempt in record.attempts
    ]
    return _render(
        "run.html" if record.trials is None else "sweep.html",
        record=record,
        base=base,
        live=bool(base) and record.state == "running",
        best=best,
        charts={name: chart(points, rival.get(name, [])) for name, points in read_curves(run).items()},
        timeline=timeline,
        span=span,
        goodput=goodput(record.attempts),
        with_logs=with_logs,
        stages=_stages(run, record),
        evaluated=[name for stage in record.config.get("stages", {}).values() for name in stage["model"]["metrics"]],
        **({} if record.trials is None else sweep_values(run, record)),
    )


def _stages(run: Run, record: Record) -> list[tuple[str, Record | None, Staged | None]]:
    """Each stage's task, its own record and its dataset. A sweep evaluates only in its trials."""
    names = {task: stage["stage"]["makes"] for task, stage in record.config.get("stages", {}).items()}
    return [
        (task, child.read() if (child := run.child(task)) else None, record.data.get(name))
        for task, name in names.items()
        if name or record.trials is None
    ]


def store_report(run: Run) -> str:
    run.store.write(f"{run.path}/report.html", run_page(run).encode())
    return run.store.url(f"{run.path}/report.html")
