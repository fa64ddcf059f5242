"""The operators before and after training: prepare, stage, package and collect."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from trainflow.airflow import interrupts
from trainflow.airflow.configs import bundle_folder, in_checkout
from trainflow.airflow.links import REFUSAL
from trainflow.airflow.step import CREDENTIALS, Step, airflow_identity, is_dags_test, is_scheduled, is_still_wanted
from trainflow.airflow.terminal import INTERRUPTED, terminal_run
from trainflow.airflow.trigger import STOPPED_IN_AIRFLOW
from trainflow.backends import close_backends
from trainflow.errors import Busy, ConfigError, TrainflowError
from trainflow.events import log
from trainflow.report import store_report
from trainflow.runs import preflight
from trainflow.runs.attempts import ending
from trainflow.runs.cautions import cautions
from trainflow.runs.inputs import choose_datasets
from trainflow.runs.request import Request, open_request, resolve_request
from trainflow.runs.retrying import until_reachable
from trainflow.runs.state.patient_store import check_answers
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, has_begun
from trainflow.runs.steps import move, package, stage
from trainflow.runs.steps.collect import collect
from trainflow.runs.steps.prepare import prepare, recording_failure
from trainflow.runs.sweeps import opening
from trainflow.spec.config import RunStamp
from trainflow.spec.hiding import hidden, hide
from trainflow.spec.keys.params import RERUN, RESUME

# Seconds for which a scheduled run waits for an unreachable cluster, since nobody is there to start it again.
# Any run waits as long for one that has no room.
_PATIENCE = 1800


class PrepareRunOperator(Step):
    """Reads the model's file, once for the whole run, and checks all that can be checked before submitting."""

    def __init__(self, *, model: str, problem: str | None = None, sweeps: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.problem = problem
        self.sweeps = sweeps
        self._collect_can_find_it = False

    @property
    def is_in_a_models_dag(self) -> bool:
        return True

    def call_off(self, context: Context) -> str:
        with contextlib.suppress(TrainflowError):
            if self.own_reference and has_begun(self.own_reference, CREDENTIALS):
                context["ti"].xcom_push("return_value", self.own_reference)
                return super().call_off(context)
        return INTERRUPTED

    def on_stopped(self) -> None:
        if self.own_reference and not self._collect_can_find_it and has_begun(self.own_reference, CREDENTIALS):
            ending.abandon(Run.at(self.own_reference, CREDENTIALS), STOPPED_IN_AIRFLOW)

    def execute(self, context: Context) -> dict[str, Any]:
        with self.working(context):
            state = context["task_state_store"]
            if earlier := state.get("trainflow_run"):
                # Even if this try fails, `collect` must find the run, which may have a job already.
                self._hand_on(context, earlier)
            try:
                run = self._open(context, earlier)
            except TrainflowError as error:
                context["ti"].xcom_push(REFUSAL, hide(str(error)))
                raise
            state.set("trainflow_run", run.reference, retention=NEVER_EXPIRE)
            self._hand_on(context, run.reference)
            step = functools.partial(prepare, run, self.project().store_of)
            with self.until_cancelled(run), recording_failure(run):
                try:
                    until_reachable(step, _PATIENCE if is_scheduled(context) else 0)
                except Busy:
                    until_reachable(step, _PATIENCE)
            return run.reference

    def _hand_on(self, context: Context, reference: Any) -> None:
        """If this task is marked failed, `collect` starts at once, and this worker is told only seconds later."""
        context["ti"].xcom_push("return_value", reference)
        if not (self._collect_can_find_it or is_dags_test(context) or is_still_wanted(context)):
            raise interrupts.Terminated
        self._collect_can_find_it = True

    def _open(self, context: Context, earlier: object) -> Run:
        request = self._request(context)
        config, identity = request.config, airflow_identity(context)
        if not (earlier or is_scheduled(context)):
            check_answers(config.store, CREDENTIALS)
        if isinstance(earlier, dict) and earlier["store"] != config.store.model_dump():
            raise TrainflowError(f"{config.where('store')}: this run began in another store; trigger a new run")
        identity["bundle"] = request.bundle or identity["bundle"]
        self.own_reference = config.reference
        run = open_request(request, CREDENTIALS, identity)
        for caution in cautions(config, request.has_stored_code):
            log.warning("%s", caution)
        if earlier and identity["bundle"] and run.read().config == hidden(config.model_dump(mode="json")):
            run.update(lambda record: record.airflow.update(identity))  # Frozen again, with this worker's paths.
        if self.sweeps:
            opening.open_sweep(run, self.project().model(self.model), context["dag_run"].conf or {})
        return run

    def _request(self, context: Context) -> Request:
        if (terminal := terminal_run()) and not self.sweeps:
            return terminal.request
        given = context["dag_run"].conf or {}
        stamp = terminal.request.config.run if terminal else self.stamp(context, self.model)
        if self.problem and not given.get(RERUN):
            raise ConfigError(self.problem)
        if not self.sweeps:
            request = resolve_request(self.project(), self.model, given, stamp, CREDENTIALS)
        elif given.get(RESUME) or given.get(RERUN):
            raise ConfigError(f"a sweep cannot follow an earlier run; trigger the DAG {self.model}")
        else:
            request = Request(config=opening.resolve_sweep(self.project().model(self.model), given, stamp))
        if request.rerun_of and (lacking := request.config.stages.keys() - set(self.dag.task_ids)):
            cure = f"put it back in the model's file, or use 'trainflow rerun {request.rerun_of}'"
            raise ConfigError(f"run {request.rerun_of} had the stage '{min(lacking)}', which this DAG lacks; {cure}")
        preflight.check(in_checkout(request.config, request.bundle, bundle_folder(context)), request.has_stored_code)
        return request


class StageDatasetOperator(Step):
    """Copies datasets into a cluster's cache, verified. Returns each one's path, hash and size.

    :param cluster: the name of a cluster file.
    :param data: as in a model file. Relative paths start from the DAG's folder.
    :param keys: `store` (of a `model` source), and `image` and `kubernetes` (for the pod that moves files).
    """

    def __init__(self, *, cluster: str = "local", data: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        keys: dict[str, Any] = {key: kwargs.pop(key) for key in ("store", "image", "kubernetes") if key in kwargs}
        super().__init__(**kwargs)
        self.keys = {"cluster": cluster, "data": data, **keys}

    def execute(self, context: Context) -> dict[str, Any]:
        with self.working(context):
            if self.prepared_by:
                run, data = self.require_run(context), {}
                with self.until_cancelled(run), recording_failure(run), move.or_elsewhere(run):
                    data = stage.stage_data(run)
            else:
                config = self.resolve_keys(context, self.keys, self.dag_id, RunStamp.new(self.dag_id))
                inputs = choose_datasets(config, self.project().store_of, CREDENTIALS)
                data = stage.Stager(config, CREDENTIALS).data(inputs)
            return {name: staged.model_dump(mode="json") for name, staged in data.items()}


class PackageCodeOperator(Step):
    """Packs code into a reproducible model.zip and puts it on a cluster. Returns its hash and commit.

    :param cluster: the name of a cluster file.
    :param code: as in a model file: a folder, `{path, exclude}` or `{git, ref, path}`.
    """

    def __init__(self, *, cluster: str = "local", code: Any = None, **kwargs: Any) -> None:
        keys: dict[str, Any] = {key: kwargs.pop(key) for key in ("image", "kubernetes") if key in kwargs}
        super().__init__(**kwargs)
        self.keys = {"cluster": cluster, "code": code, **keys}

    def execute(self, context: Context) -> dict[str, Any] | None:
        with self.working(context):
            if self.prepared_by:
                run, code = self.require_run(context), None
                with self.until_cancelled(run), recording_failure(run), move.or_elsewhere(run):
                    code = package.package_code(run)
            else:
                config = self.resolve_keys(context, self.keys, self.dag_id, RunStamp.new(self.dag_id))
                code = package.send_code(stage.Stager(config, CREDENTIALS))
            return code.model_dump(mode="json") if code else None


class CollectCheckpointsOperator(Step):
    """Stops the job if it is still alive, and copies its checkpoints, outputs, logs and metrics to the store.

    It fails whenever the run did, so that a teardown cannot hide the failure. Returns its checkpoint and result.

    :param job: the output of a `LaunchTrainingOperator`.
    """

    template_fields: Sequence[str] = ("job",)
    is_last_on_cluster = True

    def __init__(self, *, job: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job

    def call_off(self, context: Context) -> str:
        """What was saved is collected all the same."""
        self.own_reference = self.job or self.own_reference
        error = super().call_off(context)
        if run := self._run(context):
            self._collect(run, context)
        return error

    def on_stopped(self) -> None:
        if self.own_reference:
            ending.abandon(Run.at(self.own_reference, CREDENTIALS), STOPPED_IN_AIRFLOW)

    def _run(self, context: Context) -> Run | None:
        return Run.at(self.job, CREDENTIALS) if self.job else self.prepared_run(context)

    def _collect(self, run: Run, context: Context) -> Record:
        self.own_reference = run.reference
        try:
            with recording_failure(run):
                record = collect(run)
            store_report(run)
            return record
        finally:
            self._release_cluster(run, context)

    def execute(self, context: Context) -> dict[str, Any]:
        with self.working(context):
            if not (run := self._run(context)):
                raise TrainflowError("no run was started, so there is nothing to collect")
            record = self._collect(run, context)
            log.info("the run is in %s", record.directory)
            if record.state == "skipped":
                raise AirflowSkipException(record.error)
            if record.state != "succeeded":
                raise TrainflowError(record.error or f"the run is {record.state}")
            saves = {"checkpoint": record.checkpoint, "result": record.result}
            named = {key: save and {"path": save.path, "step": save.step} for key, save in saves.items()}
            return {**run.reference, "directory": record.directory, **named, "metrics": record.metrics}

    def _release_cluster(self, run: Run, context: Context) -> None:
        if is_dags_test(context):
            close_backends()
        else:  # A run that never trained has not opened it here, and `working` closes only what is open.
            with contextlib.suppress(TrainflowError):
                _ = run.workspace().backend
