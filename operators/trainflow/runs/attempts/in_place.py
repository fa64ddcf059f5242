"""What a job is told so that it can start further attempts by itself. Its agents cannot render a template."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.recovery import InPlaceData, Restart
from trainflow.artifacts.patterns import rules
from trainflow.artifacts.search import goal_of, search_for
from trainflow.backends.attempt import Attempt
from trainflow.errors import ConfigError
from trainflow.plugins import FORMATS
from trainflow.spec.keys.model import Model
from trainflow.spec.templates import jinja

_PLACEHOLDERS = {
    # It has spaces, so a script gets it as a variable in single quotes.
    "/the checkpoint to resume from": r"[^'$`\n]+",
    # For the places where a script can have only a plain word.
    "/the-checkpoint-to-resume-from": r"(?a)[\w./,:@%+=-]+",
}
_LOOKS_AT_FILES = re.compile(r"\$\(|[`*]|\[ |\btest -")


def obstacle(model: Model) -> str | None:
    """Why each attempt needs a job of its own, although the model does not ask for that."""
    if not (model.recovery.in_place and model.recovery.restarts):
        return None
    if _setup_uses(model, "TRAINFLOW_ATTEMPT"):
        return "'setup' uses TRAINFLOW_ATTEMPT, and runs only once in a job"
    elsewhere = [model.checkpoints.path] if model.checkpoints and model.checkpoints.path else []
    folders = ["output_dir", "TRAINFLOW_OUTPUT_DIR", *elsewhere]
    if _setup_uses(model, *folders) and _LOOKS_AT_FILES.search("\n".join(model.setup)):
        return "'setup' may look for checkpoints, and runs only once in a job; move such lines to 'command'"
    if not model.checkpoints:
        return None
    if _setup_uses(model, "resume_from", "TRAINFLOW_RESUME_FROM"):
        return "'setup' uses the checkpoint's path, and runs only once in a job"
    commands = filter(None, (model.command, model.launcher.needs.worker_command))
    texts = [*model.env.values(), *(text for command in commands for text in jinja.words(command))]
    if any(jinja.takes_apart(text, "resume_from") for text in texts):
        return "a template computes with resume_from, which only Airflow can do"
    if model.checkpoints.format in FORMATS or (model.checkpoints.format == "auto" and FORMATS.working):
        return "a plugin may have to recognise the checkpoints; if none does, name a built-in checkpoints.format"
    return None


def _setup_uses(model: Model, *words: str) -> bool:
    """Itself, or through a variable of `env`."""
    names = [*words, *(name for name, text in model.env.items() if any(word in text for word in words))]
    return bool(re.search(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)", "\n".join(model.setup)))


def restart(attempt: Attempt, build: Callable[[Attempt], Launch]) -> Restart | None:
    model = attempt.config.model
    if not (model.recovery.in_place and model.recovery.restarts) or obstacle(model):
        return None
    fresh = build(attempt.resuming(""))
    for placeholder, accepts in _PLACEHOLDERS.items():
        with contextlib.suppress(ConfigError):
            resuming = build(attempt.resuming(placeholder)) if model.checkpoints else fresh
            if resuming._replace(env=fresh.env, commands=fresh.commands, resumed_from=None) != fresh:
                return None  # A launcher from a plugin has put the path somewhere else.
            codes = list(dict.fromkeys(map(attempt.run.code, (*attempt.codes, attempt.code_sha256))))
            unstaged = [staged for staged in attempt.data.values() if staged.path and not staged.tree]
            return Restart(
                history=attempt.history,
                restarts=model.recovery.restarts,
                max_attempts=model.recovery.max_attempts,
                search=search_for(model, codes),
                goal=goal_of(model),
                keep=model.checkpoints.keep if model.checkpoints else 0,
                data=[InPlaceData(each.path, rules(*each.select), each.files, each.bytes) for each in unstaged],
                fresh=_parts(fresh),
                resuming=_parts(resuming),
                placeholder=placeholder,
                accepts=accepts,
            )
    return None


def _parts(launch: Launch) -> dict[str, Any]:
    return {"env": launch.env, "commands": launch.commands}
