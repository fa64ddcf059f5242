"""The commands that start and end runs: run, cancel, collect and ui."""

from typing import Annotated

import typer

from trainflow.cli.options import ModelName, OnCluster, Params, RunName, credentials, given, model_name, named_run
from trainflow.cli.terminal import AsJson, Display, complain
from trainflow.errors import TrainflowError


def run(model: ModelName, cluster: OnCluster = None, params: Params = None, as_json: AsJson = False) -> None:
    """Train a model now, through its real DAG on an embedded Airflow."""
    from trainflow.cli.foreground import print_record, run_dag
    from trainflow.report import store_report
    from trainflow.runs import preflight
    from trainflow.runs.state.run import Run
    from trainflow.runs.steps import collect as step
    from trainflow.spec.keys.params import bind
    from trainflow.spec.loading.project import Project

    project, asked = Project(), given(cluster, params)
    config = project.model(model_name(model)).resolve(asked)
    preflight.check(config)
    outcome = run_dag(project.folder, config.name, bind(config.model.params, asked, model), Display(to_errors=as_json))
    unexplained = f"Airflow stopped early; its log is {outcome.log}"
    if not outcome.reference:
        raise TrainflowError(outcome.error or unexplained)
    started = Run.at(outcome.reference, credentials(embedded=True))
    record = started.read()
    if record.state == "running" and not outcome.error:
        record = step.collect(started, "Airflow stopped early")
        store_report(started)
    passed = outcome.passed and record.state == "succeeded"
    if passed:
        outcome.log.unlink()
    else:
        complain(f"\n{record.error or outcome.error or unexplained}")
    if not as_json:
        print()
    print_record(record, as_json)
    raise typer.Exit(not passed)


def cancel(run: RunName) -> None:
    """Stop a run's job, giving its ranks their time to save, and wait until it is gone."""
    from trainflow.runs.attempts import ending

    record = ending.cancel(named_run(run))
    if record.state != "cancelled":
        print(f"{record.run_id} has no job to stop; its state is {record.state}")
    elif record.collected:
        print(f"{record.run_id} is cancelled")
    else:
        print(f"{record.run_id} is cancelled. If no DAG run is left to collect it: trainflow collect {record.run_id}")


def collect(
    run: RunName,
    as_json: AsJson = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also files beyond collect.max_size, and torn checkpoints.")
    ] = False,
) -> None:
    """Copy a run's files to the store, when Airflow has given up on it or left some on the cluster."""
    from trainflow.cli.foreground import print_record
    from trainflow.report import store_report
    from trainflow.runs.attempts import ending
    from trainflow.runs.steps import collect as step

    found = named_run(run)
    attempt = found.read().unfinished
    workspace = found.workspace(attempt)
    if attempt and ending.is_carrying_on(workspace.backend, workspace.job(attempt)):
        cure = f"wait for it, or stop it with 'trainflow cancel {found.id}'"
        raise TrainflowError(f"{found.id} is still training; {cure}")
    record = step.collect(found, "Airflow gave up on it")
    if everything:
        record = step.collect_the_rest(found)
    store_report(found)
    print_record(record, as_json)
    if not record.collected:
        raise TrainflowError(record.error or "not everything could be collected")


def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 8080) -> None:
    """Start a local Airflow with every model in it, on loopback. Ctrl-C stops it."""
    from trainflow.cli.services import serve
    from trainflow.spec.loading.project import Project

    serve(Project().folder, port)
