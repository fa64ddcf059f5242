"""The last task: makes a run its model's best, if it is better and, where asked for, a person agrees."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import quote

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowSkipException

from trainflow.airflow import interrupts
from trainflow.airflow.links import APPROVE, REJECT, asset_uri, base_path
from trainflow.airflow.step import Step, is_dags_test
from trainflow.airflow.terminal import INTERRUPTED, terminal_run
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.report import store_reports_of_promotion
from trainflow.runs.state.run import Run
from trainflow.runs.steps import promote


def model_asset(model: str) -> Asset:
    return Asset(name=model, uri=asset_uri(model), group="model")


class PromoteOperator(Step, HITLOperator):
    """Skipped when there is nothing new to announce, since Airflow emits a task's asset whenever it succeeds."""

    template_fields = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(subject="Promote this run?", options=[APPROVE, REJECT], **kwargs)

    def on_kill(self) -> None:
        """It takes a moment, and starting again would ask for an approval that has been given."""

    @contextlib.contextmanager
    def stoppable(self, context: Context) -> Iterator[None]:
        """Once it has begun, it goes on to its end."""
        try:
            if is_dags_test(context) and interrupts.requested:
                if (run := promote.candidate(self.require_run(context))).config.model.promote:
                    promote.note_decision(run, f"{INTERRUPTED}; 'trainflow promote {run.id}' does it")
                raise TrainflowError(f"{INTERRUPTED} after it had succeeded")
            yield
        finally:
            interrupts.release()

    def execute(self, context: Context) -> str | None:
        with self.working(context):
            run = promote.candidate(self.require_run(context))
            if not (rule := run.config.model.promote):
                return self._announce(context, run)
            if promote.needs_approval(run):
                if is_dags_test(context):
                    self._decline(run, promote.how_to_approve(run))
                value = run.read().metrics[rule.metric]
                self.subject = f"Promote {run.id}?"
                page = f"{base_path()}/runs/{quote(run.model)}/{run.id}"
                self.body = f"Its {rule.metric} is {value:g}, the best so far. [See the run]({page})."
                promote.note(run, promote.WAITING)
                HITLOperator.execute(self, context)
            return self._promote(context, run, "trainflow")

    def execute_complete(self, context: Context, event: dict[str, Any]) -> str | None:
        with self.working(context):
            run, answer = promote.candidate(self.require_run(context)), super().execute_complete(context, event)
            person = answer["responded_by_user"]["name"]
            if answer["chosen_options"] != [APPROVE] and not promote.was_promoted(run):
                self._decline(run, f"{person} rejected it")
            return self._promote(context, run, person)

    def _promote(self, context: Context, run: Run, by: str) -> str | None:
        if reason := promote.promote(run, by):
            self._decline(run, reason)
        store_reports_of_promotion(run)
        result = self._announce(context, run)
        log.info("run %s is now the best of %s", run.id, run.model)
        return result

    def _announce(self, context: Context, run: Run) -> str | None:
        """Starts the models that follow this one. Returns the result's address."""
        if (number := promote.unannounced(run)) is None:
            log.info("%s", reason := f"run {run.id} has been announced before, so no other model is started")
            raise AirflowSkipException(reason)
        details, asset = promote.announcement(run.read()), model_asset(run.model)
        self.outlets = [asset]
        context["outlet_events"][asset].extra = details

        def note_as_announced(_: Context) -> None:
            run.set(announced=number)

        # Only once Airflow has the event, or a crash would lose it. A run of the terminal has a database of its own.
        if not terminal_run():
            self.on_success_callback = [*self.on_success_callback, note_as_announced]
        path: str | None = details["result"]
        return path

    def _decline(self, run: Run, reason: str) -> NoReturn:
        promote.note_decision(run, reason)
        store_reports_of_promotion(run)
        log.info("not promoted: %s", reason)
        raise AirflowSkipException(f"not promoted: {reason}")
