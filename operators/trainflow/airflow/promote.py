"""The last task: makes a run its model's best, if it is better and, where asked for, a person agrees."""

from typing import Any
from urllib.parse import quote

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowSkipException

from trainflow.airflow.links import base_path
from trainflow.airflow.step import Step, is_dags_test
from trainflow.events import log
from trainflow.report import store_report
from trainflow.runs.state.run import Run
from trainflow.runs.steps import promote

APPROVE, REJECT = "Approve", "Reject"


def model_asset(model: str) -> Asset:
    return Asset(name=model, uri=f"trainflow://models/{quote(model)}", group="model")


class PromoteOperator(Step, HITLOperator):
    """Skipped when `promote` turns the run down, since Airflow emits a task's asset whenever it succeeds."""

    template_fields = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(subject="Promote this run?", options=[APPROVE, REJECT], **kwargs)

    def on_kill(self) -> None:
        """It takes a moment, and starting again would ask for an approval that has been given."""

    def execute(self, context: Context) -> str | None:
        with self.working(context):
            run = promote.candidate(self.require_run(context))
            if not (rule := run.config.model.promote):
                self._announce(context, run)
                return None
            if rule.approval and not promote.review(run):
                if is_dags_test(context):
                    self._decline(context, run, "it needs a person's approval, which only Airflow's UI can ask for")
                value = run.read().metrics[rule.metric]
                self.subject = f"Promote {run.id}?"
                page = f"{base_path()}/runs/{quote(run.model)}/{run.id}"
                self.body = f"Its {rule.metric} is {value:g}, the best so far. [See the run]({page})."
                HITLOperator.execute(self, context)
            return self._promote(context, run)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> str | None:
        with self.working(context):
            run, answer = promote.candidate(self.require_run(context)), super().execute_complete(context, event)
            if answer["chosen_options"] != [APPROVE]:
                self._decline(context, run, f"{answer['responded_by_user']['name']} rejected it")
            return self._promote(context, run)

    def _promote(self, context: Context, run: Run) -> str | None:
        if reason := promote.promote(run):
            self._decline(context, run, reason)
        self._store_reports(context, run)
        log.info("run %s is now the best of %s", run.id, run.model)
        return self._announce(context, run)

    def _announce(self, context: Context, run: Run) -> str | None:
        """Starts the models that follow this one. Returns the result's address."""
        record, asset = run.read(), model_asset(run.model)
        self.outlets = [asset]
        path, step = (record.result.path, record.result.step) if record.result else (None, None)
        details = {"run_id": run.id, "checkpoint": path, "result": path, "step": step, "metrics": record.metrics}
        outputs = f"{record.directory}/outputs" if record.outputs else None
        context["outlet_events"][asset].extra = {**details, "outputs": outputs}  # type: ignore[dict-item]
        return path

    def _decline(self, context: Context, run: Run, reason: str) -> None:
        promote.note_decision(run, reason)
        self._store_reports(context, run)
        log.info("not promoted: %s", reason)
        raise AirflowSkipException(f"not promoted: {reason}")

    def _store_reports(self, context: Context, run: Run) -> None:
        store_report(run)
        if run.read().parent:
            store_report(self.require_run(context))
