"""A DAG for each model file, and one for its sweep. A broken file keeps its tasks, so an edit never stops a run."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pkgutil import resolve_name
from typing import Any

from airflow.sdk import (
    DAG,
    Asset,
    AssetAny,
    AssetOrTimeSchedule,
    BaseNotifier,
    CronTriggerTimetable,
    get_parsing_context,
)
from airflow.sdk.definitions.param import ParamsDict

from trainflow.airflow.form import form
from trainflow.airflow.promote import model_asset
from trainflow.airflow.shapes import Shape, shape_of
from trainflow.airflow.tasks import CLEARING, add_tasks
from trainflow.airflow.terminal import terminal_run
from trainflow.errors import ConfigError
from trainflow.spec.config import SWEEP_SUFFIX, Config
from trainflow.spec.keys.model import AirflowOptions
from trainflow.spec.keys.schedule import Schedule
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.validation import validate

_START = datetime(2025, 1, 1, tzinfo=UTC)


def build_dags(configs_dir: str | os.PathLike[str]) -> dict[str, DAG]:
    """The DAGs of the models in `configs_dir`, by id. Put them in a DAG file's globals."""
    project, wanted = Project(configs_dir), get_parsing_context()
    if terminal := terminal_run():
        dags = _dags_of(project, terminal.request.config.name, terminal.dag_id, with_form=False)
        return {dag.dag_id: dag for dag in dags}
    # A worker needs only one DAG, so the others are not built.
    names = [name for name in (wanted.dag_id, (wanted.dag_id or "").removesuffix(SWEEP_SUFFIX)) if name]
    names = list(filter(project.has_model, names))[:1] or [
        name for name in project.model_names if wanted.dag_id in (None, _dag_id(name), _dag_id(name, sweeps=True))
    ]
    with _garbage_collection_paused():
        return {dag.dag_id: dag for name in names for dag in _dags_of(project, name, wanted.dag_id, not wanted.task_id)}


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pauses Python's garbage collector. Nothing built here becomes garbage, so it would only cost time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _dag_id(name: str, sweeps: bool = False) -> str:
    return (re.sub(r"[^\w.-]", "_", name)[:200] + (SWEEP_SUFFIX if sweeps else "")).replace("..", "__")


def _dags_of(project: Project, name: str, wanted: str | None, with_form: bool) -> Iterator[DAG]:
    """The model's DAG, and its sweep's if it has one."""
    written: Mapping[str, Any] = {}
    config, problem = None, ""
    try:
        written = (file := project.model(name)).document
        config = file.preview()
    except Exception as error:
        problem = _explained(name, error)
    written = written or project.salvage(name)
    shape = shape_of(project, name, written, config)
    if (terminal := terminal_run()) and not terminal.sweeps:  # A rerun has the stages that it had, and needs no file.
        shape = shape._replace(stages=terminal.stages)
    for sweeps in (False, True) if shape.has_sweep and not project.has_model(name + SWEEP_SUFFIX) else (False,):
        if wanted not in (None, _dag_id(name, sweeps)):
            continue
        try:
            dag = config and _dag_for(project, config, shape, sweeps, with_form)
        except Exception as error:
            dag, problem = None, _explained(name, error)
        yield dag or _broken_dag(project, name, written, shape, sweeps, problem)


def _explained(name: str, error: Exception) -> str:
    """Whatever is wrong with one model, the others must still get their DAGs."""
    return str(error) if isinstance(error, ConfigError) else f"{name}: Airflow cannot use this model: {error}"


def _dag_for(project: Project, config: Config, shape: Shape, sweeps: bool, with_form: bool) -> DAG:
    """A worker gets no form, since Airflow would check a run's old values against a file that may have changed."""
    model, sweep = config.model, config.model.sweep if sweeps else None
    summary, page = model.description.strip().partition("\n")[0], _describe(config)
    if sweep:
        summary, page = f"Sweep: {summary or config.name}", _describe_sweep(config) + page
    schedule = _timetable((sweep.schedule if sweep else None) if sweeps else model.schedule)
    notifiers = _notifiers(model.airflow, config.where("airflow"))
    dag = _new_dag(_dag_id(config.name, sweeps), model.airflow, summary, page, schedule, notifiers)
    add_tasks(dag, project, config.name, model.airflow, shape.stages, sweeps)
    if with_form:  # After the tasks, each of which would otherwise copy it several times.
        dag.params = ParamsDict(form(project, config, without=sweep.params if sweep else ()))
    return dag


def _broken_dag(
    project: Project, name: str, written: Mapping[str, Any], shape: Shape, sweeps: bool, problem: str
) -> DAG:
    """The DAG of a broken model. It keeps its schedule and notifiers, so that scheduled runs fail visibly."""
    options = AirflowOptions()
    schedule = notifiers = None
    for keys in (shape.timing, written):  # What can still be read in the file wins.
        with contextlib.suppress(Exception):
            when = (keys["sweep"] if sweeps else keys)["schedule"]
            schedule = _timetable(validate(Schedule, when, [])) or schedule
        with contextlib.suppress(Exception):
            options = validate(AirflowOptions, keys["airflow"], []) or options
            notifiers = _notifiers(options, name)
    options = options.model_copy(update={"tags": (*options.tags, "broken")})
    page = f"### This model's file has errors\n\n{_verbatim(problem)}"
    dag = _new_dag(_dag_id(name, sweeps), options, f"Broken: {problem}", page, schedule, notifiers)
    add_tasks(dag, project, name, options, shape.stages, sweeps, problem)
    return dag


def _new_dag(dag_id: str, options: AirflowOptions, summary: str, page: str, schedule: Any, notifiers: Any) -> DAG:
    return DAG(
        dag_id,
        description=summary[:2000] or None,
        doc_md=page,
        schedule=schedule,
        on_failure_callback=notifiers,
        start_date=_START,
        catchup=False,
        tags=["trainflow", *options.tags],
        max_active_runs=options.max_active_runs,
        dagrun_timeout=timedelta(seconds=options.dagrun_timeout) if options.dagrun_timeout else None,
        is_paused_upon_creation=None if schedule else False,
    )


def _timetable(schedule: Schedule | None) -> Any:
    if not schedule:
        return None
    assets = [Asset(name) if "://" in name else model_asset(name) for name in schedule.assets]
    either = AssetAny(*assets) if assets else None
    if not schedule.cron or schedule.cron == "@once":
        return either or schedule.cron
    cron = CronTriggerTimetable(schedule.cron, timezone=schedule.timezone)
    return AssetOrTimeSchedule(timetable=cron, assets=either) if either else cron


def _notifiers(options: AirflowOptions, where: str) -> list[Any] | None:
    notifiers = []
    for entry in options.notify:
        try:
            kind = resolve_name(entry.notifier)
            if not (isinstance(kind, type) and issubclass(kind, BaseNotifier)):
                raise TypeError("it is not an Airflow notifier")
            notifiers.append(kind(**entry.args))
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"{where}: cannot use {entry.notifier}: {error}; check its provider and 'args'") from None
    return notifiers or None


def _describe(config: Config) -> str:
    model = config.model
    devices = f", {model.resources.accelerators} each" if model.resources.accelerators else ""
    command = model.command if isinstance(model.command, str) else " ".join(model.command)
    others = "".join(f", or else on **{name}**" for name in config.clusters[1:])
    return (
        f"{model.description}\n\n"
        f"Runs on **{model.cluster}** ({config.cluster.type}){others}: {model.nodes} node(s) with "
        f"{model.processes_per_node} process(es){devices}, under the `{model.launcher.type}` launcher.\n\n"
        f"{_verbatim(command)}\n\nResults go to `{config.store.url}`.\n\n{CLEARING}"
    )


def _describe_sweep(config: Config) -> str:
    sweep = config.model.sweep
    assert sweep
    searched = ", ".join(f"`{name}`" for name in sweep.params)
    ranked = f"`{config.model.ranked_by(config.metrics)}`"
    return f"A {sweep.search} search over {searched} by {ranked}: {sweep.total} trial(s), {sweep.parallel} at once.\n\n"


def _verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
