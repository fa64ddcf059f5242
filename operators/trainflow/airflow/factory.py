"""One DAG per model file. All have the same tasks, even if the file is broken, so an edit never stops an active run."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator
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
from airflow.sdk import Param as FormField
from airflow.sdk.definitions.param import ParamsDict

from trainflow.airflow import operators
from trainflow.airflow.launch import LaunchTrainingOperator
from trainflow.airflow.promote import PromoteOperator, model_asset
from trainflow.errors import ConfigError
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import as_text
from trainflow.spec.keys.model import AirflowOptions
from trainflow.spec.keys.params import RESERVED, Param
from trainflow.spec.keys.schedule import Schedule
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.validation import validate

_START = datetime(2025, 1, 1, tzinfo=UTC)
_RETRY = timedelta(seconds=5)
_NUMBER = r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"


def build_dags(configs_dir: str | os.PathLike[str]) -> dict[str, DAG]:
    """The DAGs of the models in `configs_dir`, by id. Put them in a DAG file's globals."""
    project, wanted = Project(configs_dir), get_parsing_context()
    # A worker needs only one DAG, so the others are not built.
    if wanted.dag_id and project.has_model(wanted.dag_id):
        names = [wanted.dag_id]
    else:
        names = [name for name in project.model_names if wanted.dag_id in (None, _dag_id(name))]
    with _garbage_collection_paused():
        return {_dag_id(name): _dag_for(project, name, with_form=not wanted.task_id) for name in names}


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


def _dag_id(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:200].replace("..", "__")


def _dag_for(project: Project, name: str, with_form: bool) -> DAG:
    """A worker gets no form, since Airflow would check a run's old values against a file that may have changed."""
    try:
        config = project.model(name).preview()
        model = config.model
        summary = model.description.strip().partition("\n")[0]
        schedule = _timetable(model.schedule)
        notifiers = _notifiers(model.airflow, config.where("airflow"))
        dag = _new_dag(name, model.airflow, summary, _describe(config), schedule, notifiers)
        _add_tasks(dag, project, name, model.airflow, promotes=bool(model.promote))
        if with_form:  # After the tasks, each of which would otherwise copy it several times.
            dag.params = ParamsDict(_form(project, config))
        return dag
    except ConfigError as error:
        return _broken_dag(project, name, str(error))
    except Exception as error:  # If Airflow refuses one model, the others must still get their DAGs.
        return _broken_dag(project, name, f"{name}: Airflow cannot use this model: {error}")


def _broken_dag(project: Project, name: str, problem: str) -> DAG:
    """The DAG of a broken model. It keeps any readable schedule and notifiers, so that scheduled runs fail visibly."""
    options = AirflowOptions()
    schedule = notifiers = None
    with contextlib.suppress(Exception):
        written = project.model(name).document
        options = validate(AirflowOptions, written.get("airflow") or {}, []) or options
        schedule = _timetable(validate(Schedule, written.get("schedule") or {}, []))
        notifiers = _notifiers(options, name)
    options = options.model_copy(update={"tags": (*options.tags, "broken")})
    page = f"### This model's file has errors\n\n{_verbatim(problem)}"
    dag = _new_dag(name, options, f"Broken: {problem}", page, schedule, notifiers)
    _add_tasks(dag, project, name, options, problem=problem)
    return dag


def _new_dag(name: str, options: AirflowOptions, summary: str, page: str, schedule: Any, notifiers: Any) -> DAG:
    return DAG(
        _dag_id(name),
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


def _add_tasks(
    dag: DAG, project: Project, name: str, options: AirflowOptions, promotes: bool = False, problem: str | None = None
) -> None:
    common: dict[str, Any] = {"dag": dag, "owner": options.owner, "retries": options.retries, "retry_delay": _RETRY}
    common |= {"queue": options.queue} if options.queue else {}
    common["configs"] = str(project.folder)
    prepare = operators.PrepareRunOperator(task_id="prepare", model=name, problem=problem, **common)
    common["prepared_by"] = prepare.task_id
    stage = operators.StageDatasetOperator(task_id="stage_data", **common)
    package = operators.PackageCodeOperator(task_id="package_code", **common)
    train = LaunchTrainingOperator(task_id="train", pool=options.pool, **common)
    collect = operators.CollectCheckpointsOperator(task_id="collect", **common).as_teardown(on_failure_fail_dagrun=True)
    promote = PromoteOperator(task_id="promote", outlets=[model_asset(name)] if promotes else None, **common)
    prepare >> [stage, package] >> train >> collect
    [train, collect] >> promote


def _timetable(schedule: Schedule | None) -> Any:
    if not schedule:
        return None
    assets = [Asset(name) if "://" in name else model_asset(name) for name in schedule.assets]
    either = AssetAny(*assets) if assets else None
    if not schedule.cron or schedule.cron == "@once":
        return either or schedule.cron
    cron = CronTriggerTimetable(schedule.cron, timezone=schedule.timezone)
    return AssetOrTimeSchedule(timetable=cron, assets=either) if either else cron


def _form(project: Project, config: Config) -> dict[str, FormField]:
    fields = {name: _field(param) for name, param in config.model.params.items()}
    placing: dict[str, Any] = {"section": "Where and how"}
    where = RESERVED["cluster"].description
    fields["cluster"] = FormField(config.model.cluster, where, type="string", enum=project.cluster_names, **placing)
    for name in ("nodes", "processes_per_node", "start_from"):
        fields[name] = _field(RESERVED[name], optional=True, **placing)
    return fields


def _field(param: Param, optional: bool = False, **schema: Any) -> FormField:
    schema |= {key: value for key, value in param if key in ("minimum", "maximum", "enum") and value is not None}
    types, value = [str(param.type)], param.default
    if param.type in ("integer", "number") and not param.enum:
        # Airflow's number field drops the 'e' of 1e-4 and clamps to the limits. This schema gets a plain text field,
        # and `prepare` reads the text. Only `examples` keeps Airflow from reformatting a value of two types.
        types.insert(0, "string")
        schema |= {"pattern": _NUMBER, "examples": [] if value is None else [as_text(value)]}
        value = str(value) if isinstance(value, int) and abs(value) > 2**53 else value  # JavaScript would round it.
    if optional or value in ("", []):  # Airflow's form will not send an empty field unless it may be null.
        types.append("null")
    schema["type"] = types if len(types) > 1 else types[0]
    default = {} if param.required and not optional else {"default": value}
    return FormField(description=param.description or None, **default, **schema)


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
    return (
        f"{model.description}\n\n"
        f"Runs on **{model.cluster}** ({config.cluster.type}): {model.nodes} node(s) with "
        f"{model.processes_per_node} process(es){devices}, under the `{model.launcher.type}` launcher.\n\n"
        f"{_verbatim(command)}\n\nResults go to `{config.store.url}`."
    )


def _verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
