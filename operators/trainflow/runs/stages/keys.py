"""A preprocessing step's key: a hash of all that decides its output. Pure."""

import hashlib
import json
from collections.abc import Mapping

from trainflow.agent import trees
from trainflow.artifacts.code import Packaged
from trainflow.artifacts.datasets import Staged
from trainflow.backends.attempt import Attempt
from trainflow.spec.config import Config, RunStamp


def key_of(step: Config, code: Packaged | None, data: Mapping[str, Staged]) -> str:
    """Templates are rendered, so a param counts only if the step uses it. The run's id and folders never count."""
    assert step.stage
    model, anywhere = step.model, RunStamp("RUN", step.stage.run.date)
    inputs = {name: _unplaced(data[name]) for name in sorted((*model.data, *step.made))}
    config = step.model_copy(update={"run": anywhere, "stage": step.stage.model_copy(update={"run": anywhere})})
    attempt = Attempt(config, data=inputs)
    commands = [attempt.command(each) for each in (model.command, model.launcher.needs.worker_command) if each]
    facts = {
        "code": code and code.sha256,
        "inputs": {name: (staged.path, staged.sha256, staged.select) for name, staged in inputs.items()},
        "command": (commands, model.workdir),
        "environment": (model.image, attempt.setup(), attempt.environment(), sorted(model.secrets)),
        "ranks": (model.launcher.model_dump(mode="json", exclude_defaults=True), model.nodes, model.world_size),
    }
    if model.environment:  # Its files are in the code.
        facts["packages"] = model.environment.model_dump(mode="json")
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _unplaced(staged: Staged) -> Staged:
    """The same whichever edition of its tree a run got."""
    path = staged.path.replace(staged.tree, trees.edition(staged.tree)[0]) if staged.tree else staged.path
    return staged.model_copy(update={"path": path})
