"""The operator that trains, on every back end and with every launcher."""

import time
from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from trainflow.airflow import interrupts
from trainflow.airflow.step import CREDENTIALS, Step, airflow_identity, is_dags_test, is_scheduled
from trainflow.airflow.trigger import STOPPED_IN_AIRFLOW, TrainingTrigger
from trainflow.artifacts.code import Packaged
from trainflow.artifacts.datasets import Staged
from trainflow.errors import TrainflowError, Unreachable
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.submission import expire_at
from trainflow.runs.attempts.watch import Watch, Watcher
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.state.run import Run
from trainflow.runs.steps import stage, train
from trainflow.runs.steps.prepare import open_run, prepare, recording_failure
from trainflow.runs.unchanged import skip_if_unchanged
from trainflow.spec.keys.model import Model

# The other keys of a model file are about its DAG, or belong to the operators that come before.
_KEYS = Model.model_fields.keys() - {"description", "schedule", "params", "airflow", "promote", "data", "code"}
_HAND_OVER_SECONDS = 300


class LaunchTrainingOperator(Step):
    """Trains until every rank has exited 0, relaunching from the newest checkpoint where that can help.

    Takes the keys of a model file as arguments: `cluster`, `command`, `resources`, `launcher`, `checkpoints` and so
    on. Their templates are trainflow's, not Airflow's. Returns a reference to the run, even if it fails.

    :param data: the output of a `StageDatasetOperator` for the same cluster.
    :param code: the output of a `PackageCodeOperator` for the same cluster.
    :param model: the name under which runs are stored; by default the DAG's id.
    :param deferrable: wait in the triggerer and not on a worker.
    """

    template_fields: Sequence[str] = ("data", "code")
    ui_color = "#93c5fd"

    def __init__(
        self, *, data: Any = None, code: Any = None, model: str | None = None, deferrable: bool = True, **kwargs: Any
    ) -> None:
        keys = {key: kwargs.pop(key) for key in _KEYS & kwargs.keys()}
        super().__init__(**kwargs)
        self.keys = keys
        self.data = data
        self.code = code
        self.model = model
        self.deferrable = deferrable
        self._owned: tuple[Run, str] | None = None

    def execute(self, context: Context) -> dict[str, Any]:
        with self.working(context):
            run = self.require_run(context) if self.prepared_by else self._open_own_run(context)
            schedule, options = train.model_of(run).schedule, run.config.model.airflow
            if schedule and schedule.only_if_changed and is_scheduled(context) and skip_if_unchanged(run):
                raise AirflowSkipException(run.read().error)
            timeout = self.execution_timeout.total_seconds() if self.execution_timeout else options.execution_timeout
            # Clearing the task increases max_tries, and a retry does not.
            owner = train.take_over(run, generation=context["ti"].max_tries)
            return self._train(context, run, owner, _deadline(context, timeout) if timeout else None)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        with self.working(context):
            run = self.with_own_files(Run.at(event["run"], CREDENTIALS), context)
            if not self.prepared_by:
                run.read_again = lambda: self.resolve_keys(
                    context, self._keys_with(run.read().data), run.model, run.config.run
                )
            return self._train(context, run, event["owner"], event["deadline"])

    def on_stopped(self) -> None:
        if self._owned:
            run, owner = self._owned
            ending.stop(run, STOPPED_IN_AIRFLOW, owner)

    def _train(self, context: Context, run: Run, owner: str, deadline: float | None) -> dict[str, Any]:
        self._owned = (run, owner)
        try:
            if is_dags_test(context):
                interrupts.catch_terminal_signals()
            else:
                with only_warning("cannot give the job its DAG run's timeout", unless=(Unreachable,)):
                    until_reachable(lambda: expire_at(run, _times_out_at(context)))
            while not interrupts.requested:
                if not (watch := train.advance(run, owner, deadline)):
                    interrupts.release()
                    return run.reference
                if self.deferrable and run.config.model.airflow.deferrable and not interrupts.requested:
                    watch = _without_late_wake(watch, context)
                    resume = {"run": run.reference, "owner": owner, "deadline": deadline}
                    self.defer(trigger=TrainingTrigger(watch.model_dump_json(), resume), method_name="execute_complete")
                Watcher(watch, CREDENTIALS).wait(until=lambda: interrupts.requested)
        except AirflowTaskTimeout:
            ending.stop(run, train.TIMED_OUT, owner)
            raise TrainflowError(train.TIMED_OUT) from None
        except TrainflowError:
            interrupts.release()
            raise
        ending.stop(run, "it was interrupted", owner)
        raise TrainflowError("training stopped: it was interrupted")

    def _keys_with(self, data: dict[str, Staged]) -> dict[str, Any]:
        sources = {key: {"source": staged.path, "in_place": True, "optional": True} for key, staged in data.items()}
        return {**self.keys, "data": sources}

    def _open_own_run(self, context: Context) -> Run:
        if "command" not in self.keys:
            raise TrainflowError(f"task '{self.task_id}' needs a 'command'")
        try:
            data = {name: Staged.model_validate(value) for name, value in (self.data or {}).items()}
            code = Packaged.model_validate(self.code) if self.code else None
        except (ValueError, AttributeError):
            cure = "'data' and 'code' take the outputs of StageDatasetOperator and PackageCodeOperator"
            raise TrainflowError(f"task '{self.task_id}': {cure}") from None
        name = self.model or self.dag_id
        config = self.resolve_keys(context, self._keys_with(data), name, self.stamp(context, name))
        run = open_run(config, CREDENTIALS, airflow_identity(context))
        context["ti"].xcom_push("return_value", run.reference)  # Now, so that a teardown finds the run after a failure.
        if not stage.is_fixed(run):
            with recording_failure(run):
                run.set(data=data, code=code)
                prepare(run, self.project().store_of)
                stage.stage_warm_start(run)
        return run


def _deadline(context: Context, timeout: float) -> float:
    """When this try times out. It is kept, since a try that was handed to another worker begins again."""
    state, number = context["task_state_store"], context["ti"].try_number
    saved = state.get("trainflow_started")
    if not (isinstance(saved, list) and saved[0] == number):
        saved = [number, time.time()]
        state.set("trainflow_started", saved, retention=NEVER_EXPIRE)
    return float(str(saved[1])) + timeout


def _times_out_at(context: Context) -> float | None:
    timeout, started = context["dag"].dagrun_timeout, context["dag_run"].start_date
    return (started + timeout).timestamp() if timeout and started else None


def _without_late_wake(watch: Watch, context: Context) -> Watch:
    """Stay in the triggerer near `dagrun_timeout`. A job stops itself then, but only the trigger removes all of it."""
    timeout, end = context["dag"].dagrun_timeout, _times_out_at(context)
    if timeout and end and watch.wake_at and watch.wake_at > end - min(timeout.total_seconds() / 2, _HAND_OVER_SECONDS):
        return watch.model_copy(update={"wake_at": None})
    return watch
