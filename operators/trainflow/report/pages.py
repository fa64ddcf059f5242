"""Fills the templates. Everything from a record is escaped."""

import functools
from collections.abc import Sequence

import jinja2

from trainflow.humanize import human_duration, human_size
from trainflow.report.chart import chart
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


def number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"


def headline_metric(record: Record) -> str:
    """The metric that decides promotion, or else the first."""
    name = (record.config.get("model", {}).get("promote") or {}).get("metric") or next(iter(record.metrics), None)
    return f"{name} {number(record.metrics[name])}" if name and name in record.metrics else ""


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
        "run.html",
        record=record,
        base=base,
        live=bool(base) and record.state == "running",
        best=best,
        charts={name: chart(points, rival.get(name, [])) for name, points in read_curves(run).items()},
        timeline=timeline,
        span=span,
        goodput=goodput(record.attempts),
        with_logs=with_logs,
    )


def store_report(run: Run) -> str:
    run.store.write(f"{run.path}/report.html", run_page(run).encode())
    return run.store.url(f"{run.path}/report.html")
