"""What `trainflow run` hands to the `airflow dags test` that it starts."""

import functools
import os
from pathlib import Path

from pydantic import BaseModel

from trainflow.runs.request import Request
from trainflow.spec.config import SWEEP_SUFFIX, step_task

VARIABLE = "TRAINFLOW_TERMINAL_RUN"
INTERRUPTED = "the run was interrupted"


class TerminalRun(BaseModel):
    configs: Path
    request: Request
    """It is resolved and checked, so the DAG does not read the model's file again. A sweep's DAG does."""
    sweeps: bool = False

    @property
    def dag_id(self) -> str:
        return self.request.config.name + SWEEP_SUFFIX * self.sweeps

    @property
    def stages(self) -> dict[str, list[str]]:
        """Each stage's task, with the steps' tasks that it needs."""
        configs = self.request.config.on_each
        return {task: list(map(step_task, stage.made)) for each in configs for task, stage in each.stages.items()}


@functools.cache
def terminal_run() -> TerminalRun | None:
    """None in any other Airflow process. The variable is taken out, so that no job inherits it."""
    path = os.environ.pop(VARIABLE, None)
    return TerminalRun.model_validate_json(Path(path).read_bytes()) if path else None
