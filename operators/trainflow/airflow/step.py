"""What all of trainflow's operators share: finding their run, and failing with a plain message."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowRescheduleException
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from trainflow.agent import files
from trainflow.airflow import interrupts, states
from trainflow.airflow.configs import bundle_folder, find_project, use_own_checkout
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.airflow.links import RunPageLink
from trainflow.airflow.terminal import INTERRUPTED
from trainflow.backends import close_backends, series
from trainflow.errors import ConfigError, TrainflowError, Unreachable
from trainflow.events import log
from trainflow.runs.attempts import ending
from trainflow.runs.request import resolve_request
from trainflow.runs.retrying import until_reachable
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run
from trainflow.runs.sweeps.opening import swept_params
from trainflow.runs.unchanged import SCHEDULED
from trainflow.spec.config import Config, RunStamp
from trainflow.spec.document import Place
from trainflow.spec.hiding import hide
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.resolve import Resolver

CREDENTIALS = AirflowCredentials()
_HAND_BACK = timedelta(seconds=30)
"""A worker reports a task's end up to 5 s late. If the task is queued again by then, the scheduler fails it."""


def is_dags_test(context: Context) -> bool:
    """Whether this is `airflow dags test`, which runs all tasks in one process at a person's terminal."""
    return getattr(context["dag_run"], "triggering_user_name", None) == "dag_test"


def is_scheduled(context: Context) -> bool:
    return str(context["dag_run"].run_type.value) in SCHEDULED


class Step(BaseOperator):
    operator_extra_links = (RunPageLink(),)
    ui_color = "#dbeafe"
    is_last_on_cluster = False
    """In a model's DAG, no later task needs the cluster."""

    def __init__(self, *, prepared_by: str | None = None, configs: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prepared_by = prepared_by
        self.configs = configs
        self.own_reference: dict[str, Any] | None = None
        """That of its run, once it is known."""
        self._cancellation: str | None = None

    @contextlib.contextmanager
    def working(self, context: Context) -> Iterator[None]:
        """A TrainflowError fails the task with no retry. The steps wait out outages, and other errors would recur."""
        log.debug("%s", self.task_id, extra={"kind": "step"})
        if on_worker := not is_dags_test(context):
            series.join(f"{self.dag_id} {context['run_id']}", last=self.is_last_on_cluster and bool(self.prepared_by))
        else:
            interrupts.catch_terminal_signals(f"{self.dag_id} {context['run_id']}")
        try:
            with self.stoppable(context):
                yield
        except TrainflowError as error:
            log.error("%s", error)
            self._note_failure(str(error))
            raise AirflowFailException(str(error)) from None
        except Exception as error:
            if not isinstance(error, AirflowException):
                self._note_failure(f"task '{self.task_id}' crashed with {hide(files.explain(error))}; see its log")
            raise
        finally:
            if on_worker:
                close_backends()
        if not (on_worker or self.is_in_a_models_dag):  # The next task may be none of ours.
            interrupts.release()

    def _note_failure(self, error: str) -> None:
        """So that `collect` does not take the run for one that was stopped. The store may be what has failed."""

        def note(record: Record) -> None:
            if record.state == "running" and not (record.error or record.unfinished or record.trained):
                record.error = error

        with contextlib.suppress(TrainflowError):
            if self.own_reference:
                Run.at(self.own_reference, CREDENTIALS, is_patient=False).update(note)

    @property
    def is_in_a_models_dag(self) -> bool:
        return bool(self.prepared_by)

    def on_kill(self) -> None:
        interrupts.terminate()

    def on_stopped(self) -> None:
        """Airflow has ended this task while it ran, as opposed to its worker."""

    @contextlib.contextmanager
    def stoppable(self, context: Context) -> Iterator[None]:
        """A worker that shuts down leaves the task to another one. That uses up none of its retries."""
        try:
            with interrupts.abandoning():
                yield
        except interrupts.Terminated:
            if is_dags_test(context):
                raise TrainflowError(self.call_off(context)) from None
            if self._cancellation:
                raise TrainflowError(self._cancellation) from None
            if is_still_wanted(context):
                series.continues = True
                log.info("this worker is stopping, so the task will go on in another; a job that it started runs on")
                raise AirflowRescheduleException(datetime.now(UTC) + _HAND_BACK) from None  # type: ignore[no-untyped-call]
            self.on_stopped()
            raise AirflowException("the task was stopped in Airflow") from None

    def call_off(self, context: Context) -> str:
        """A person at the terminal has stopped the run. Returns the task's error."""
        run = Run.at(self.own_reference, CREDENTIALS) if self.own_reference else self.prepared_run(context)
        record = ending.cancel(run, INTERRUPTED) if run else None
        return (record.error if record and record.is_called_off else None) or INTERRUPTED

    @contextlib.contextmanager
    def until_cancelled(self, run: Run) -> Iterator[None]:
        """`trainflow cancel` stops jobs itself. This ends the work that comes before one."""

        def is_cancelled() -> bool:
            record = run.read()
            is_idle = not (record.collected or record.unfinished or record.trained or record.trials)
            self._cancellation = record.error if record.is_called_off and is_idle else None
            return bool(self._cancellation)

        self.own_reference = run.reference
        with interrupts.terminating_once(is_cancelled):
            yield

    def project(self) -> Project:
        return find_project(self.configs, near=self.dag.fileloc)

    def prepared_run(self, context: Context) -> Run | None:
        reference = context["ti"].xcom_pull(task_ids=self.prepared_by) if self.prepared_by else None
        return Run.at(reference, CREDENTIALS) if reference else None

    def require_run(self, context: Context) -> Run:
        if not (run := self.prepared_run(context)):
            raise TrainflowError(f"task '{self.prepared_by}' has not prepared a run; clear it")
        self.own_reference = run.reference
        return self.with_own_files(run, context)

    def with_own_files(self, run: Run, context: Context) -> Run:
        """Lets a run find its code, its data and its addresses' credentials on this worker."""
        given, project = context["dag_run"].conf or {}, self.project()

        def read(cluster: str | None = None) -> Config:
            values = {**swept_params(run.config), **given, **({"cluster": cluster} if cluster else {})}
            return resolve_request(project, run.model, values, run.config.run, CREDENTIALS).config

        run.read_again = run.read_for = read
        run.store_of = project.store_of
        return until_reachable(lambda: use_own_checkout(run, context))

    def stamp(self, context: Context, model: str) -> RunStamp:
        """The run's id, created once for each DAG run. The task's state keeps it across retries and clears."""
        state = context["task_state_store"]
        saved = state.get("trainflow_stamp")
        if isinstance(saved, list):
            return RunStamp(*map(str, saved))
        stamp = RunStamp.new(model)
        state.set("trainflow_stamp", list(stamp), retention=NEVER_EXPIRE)
        return stamp

    def resolve_keys(self, context: Context, keys: Mapping[str, Any], name: str, stamp: RunStamp) -> Config:
        """An operator's arguments, checked and resolved as a model file in the DAG's folder would be."""
        params = dict(context["params"])
        origin = Place(Path(self.dag.fileloc).absolute())
        if not isinstance(keys.get("cluster") or "", str):
            raise ConfigError(
                f"{origin}: task '{self.task_id}' takes one 'cluster'; only a model's file can list several"
            )
        cluster = self.project().cluster(params.get("cluster") or keys.get("cluster") or "local", origin)
        return Resolver(name, origin, cluster, stamp, params).resolve({"command": "true", **keys})


def airflow_identity(context: Context) -> dict[str, Any]:
    ids = {"dag_id": context["ti"].dag_id, "run_id": context["run_id"], "run_type": context["dag_run"].run_type.value}
    return {**ids, "bundle": bundle_folder(context)}


def is_still_wanted(context: Context) -> bool:
    try:
        return states.state_of(context["ti"]) in states.WANTED
    except Unreachable:  # A worker that cannot reach Airflow ends its tasks too, and that says nothing about them.
        return True
