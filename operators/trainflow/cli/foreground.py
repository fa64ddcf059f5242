"""`trainflow run` and `sweep`: the real DAG, through `airflow dags test`, with its events on the terminal."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from trainflow.airflow import terminal
from trainflow.airflow.terminal import TerminalRun
from trainflow.cli import embedded, relay
from trainflow.cli.adoption import noted
from trainflow.cli.options import credentials
from trainflow.cli.terminal import Display, complain, print_json, print_table
from trainflow.errors import TrainflowError
from trainflow.humanize import human_duration, number
from trainflow.report import store_report
from trainflow.runs.attempts.ending import cancel
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, has_begun
from trainflow.runs.steps.collect import collect
from trainflow.runs.sweeps import table
from trainflow.temporary import Temporary

_METRICS_SHOWN = 6
"""Of those that were found without being named."""


class Outcome(NamedTuple):
    passed: bool
    reference: dict[str, Any] | None
    error: str | None
    log: Path
    stops: int
    """How often a person asked for it to stop."""


def run_in_foreground(job: TerminalRun, as_json: bool) -> bool:
    """Prints the run's record, and returns whether it succeeded."""
    embedded.ensure_database(job.configs)
    with noted(job) as (note, lock), embedded.private_database() as database:
        with contextlib.closing(Display(to_errors=as_json)) as display:
            outcome = run_dag(job, database, lock, display)
        note.tasks = embedded.last_task_states(database.path, job.dag_id)
        return _conclude(job, outcome, as_json)


def _conclude(job: TerminalRun, outcome: Outcome, as_json: bool) -> bool:
    unexplained = terminal.INTERRUPTED if outcome.stops else f"Airflow stopped early; its log is {outcome.log}"
    if not (outcome.reference or outcome.stops):
        raise TrainflowError(outcome.error or unexplained)
    started = Run.at(outcome.reference or job.request.config.reference, credentials(embedded=True))
    if not (outcome.reference or has_begun(started.reference, started.credentials)):
        raise TrainflowError(f"{unexplained} before it began")
    record = started.read()
    # Airflow may have been ended before it could see to this. An evaluation's run is collected already.
    if outcome.stops and not all(_is_over(each.read()) for each in (started, *started.opened_children())):
        if ((record := cancel(started, unexplained)).attempts or record.children) and outcome.stops > 1:
            raise TrainflowError(f"{unexplained}; 'trainflow collect {started.id}' stores what it saved")
        record = collect(started)
        store_report(started)
    elif record.state == "running" and not outcome.error:
        if not record.attempts:
            started.set(error=record.error or unexplained)
        record = collect(started, "Airflow stopped early")
        store_report(started)
    passed = outcome.passed and record.state == "succeeded"
    if passed:
        outcome.log.unlink()
    else:
        complain(f"\n{record.error or outcome.error or unexplained}")
    if not as_json:
        print()
    print_record(started, as_json)
    return passed


def _is_over(record: Record) -> bool:
    return record.collected and record.state != "running"


def run_dag(job: TerminalRun, database: Temporary, lock: int, display: Display) -> Outcome:
    """Airflow shares the `lock` and the `database`, since it goes on driving the run if this process is killed."""
    (request := database.path.with_name("request.json")).write_text(job.model_dump_json())
    log = embedded.airflow_home() / "logs" / f"run-{os.getpid()}.log"
    log.parent.mkdir(exist_ok=True)
    reader, writer = os.pipe()
    reference, error, stops = None, None, 0
    with log.open("w") as airflow_output, open(reader) as events:
        airflow = subprocess.Popen(
            [*embedded.AIRFLOW_FOR_ONE_RUN, "dags", "test", job.dag_id, "--conf", json.dumps(job.request.values)],
            env=embedded.environment(job.configs, database.path)
            | {
                relay.VARIABLE: str(writer),
                terminal.VARIABLE: str(request),
                "_AIRFLOW_PARSING_CONTEXT_DAG_ID": job.dag_id,
            },
            stdin=subprocess.DEVNULL,
            stdout=airflow_output,
            stderr=airflow_output,
            pass_fds=[writer, lock, database.holder],
            start_new_session=True,
            # A shell starts background commands with Ctrl-C ignored, and Airflow would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )
        os.close(writer)

        def interrupt(number: int, _: object) -> None:
            nonlocal stops
            stops += not stops or number == signal.SIGINT  # A terminal that closes may send several signals.
            airflow.send_signal(signal.SIGTERM if stops == 1 else signal.SIGKILL)
            news = "and collecting what was saved. Ctrl-C again skips the collecting" if stops == 1 else "the job"
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"\nStopping{',' * (stops == 1)} {news}.\n".encode())

        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # Respects nohup.
        before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM, *hangup)}
        try:
            for event in map(json.loads, events):
                reference = event["run"] or reference
                if event["level"] >= logging.ERROR:
                    error = error or event["text"]
                else:
                    display.show(event["kind"], event["level"], event["text"])
        except BaseException:
            airflow.send_signal(signal.SIGTERM)
            events.close()
            raise
        finally:
            airflow.wait()
            for each, handler in before.items():
                signal.signal(each, handler)
    return Outcome(airflow.returncode == 0, reference, error, log, stops)


def print_record(run: Run, as_json: bool) -> None:
    """The path of the trained model comes last, where it is easiest to find."""
    record = run.read()
    if as_json:
        print_json(record.model_dump(mode="json"))
        return
    if record.trials:
        print_table(table.rows(run.config, record))
        print()
    kind = "run" if record.trials is None else "sweep"
    rows = [(kind, f"{record.run_id}, {record.state} after {human_duration(record.seconds)}")]
    if record.rerun_of or record.resume_of:
        rows.append(("repeats", record.rerun_of) if record.rerun_of else ("resumes", str(record.resume_of)))
    if record.best:
        rows.append(("best", f"trial {record.best.number}, run {record.best.run_id}"))
    if len(record.attempts) > 1 or (record.moves and record.attempts):
        told = ((each.cause or "running") + f" on {each.cluster}" * bool(record.moves) for each in record.attempts)
        rows.append(("attempts", ", ".join(told)))
    if record.metrics:
        shown = [f"{name} {number(value)}" for name, value in record.metrics.items()]
        if not run.config.metrics and len(shown) > _METRICS_SHOWN:
            shown[_METRICS_SHOWN:] = [f"and {len(shown) - _METRICS_SHOWN} more"]
        rows.append(("metrics", ", ".join(shown)))
    if record.promotion:
        rows.append(("promotion", record.promotion))
    if record.mlflow:
        rows.append(("MLflow", record.mlflow.url))
    rows.append(("directory", record.directory))
    if record.checkpoint:
        rows.append(("checkpoint", record.checkpoint.path))
    if record.result and record.result != record.checkpoint:
        rows.append(("result", record.result.path))
    print_table(rows)
