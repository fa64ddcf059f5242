"""What looks wrong in a model before it runs, but may not be. Each caution is a warning, and stops nothing."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

from trainflow.agent import patterns
from trainflow.artifacts.code_files import code_files
from trainflow.errors import TrainflowError
from trainflow.runs.preflight import where_to_find
from trainflow.spec.config import Config

_STARTS_A_SCRIPT = re.compile(
    r"""\b(?:python[\d.]*|torchrun|deepspeed|accelerate[ ]launch|bash|sh)[ \t]+
    (?:-(?![cm]\b)[-\w]+(?:=\S+|[ \t]+(?:\$\S+|[\w.:]+(?<!\.py)(?<!\.sh)))?[ \t]+){0,40}
    ["']?(?P<script>(?:\./)?\w[\w./-]*\.(?:py|sh))(?=["'\s;&|)]|$)""",
    re.VERBOSE,
)
_BRINGS_FILES = re.compile(
    r"\b(git\s+clone|tar|unzip|rsync|cp\s+-\w*[ar]|make)\b|\b(cd|pushd)\s+(?![\w.]|\S*SUBMIT_DIR)"
)
_SENTENCES = (
    "Loading the pretrained weights from the previous checkpoint and preparing the data loaders for training.",
    "0123456789" * 6 + " steps, " + "=" * 60 + " " * 60 + "done!",
)


def cautions(config: Config, has_stored_code: bool = False) -> list[str]:
    jobs = [job for each in config.on_each for job in each.jobs.values()]
    found = [each for job in jobs for each in (*(() if has_stored_code else _absent_scripts(job)), *_slow(job))]
    return list(dict.fromkeys(found))


def _absent_scripts(config: Config) -> Iterator[str]:
    """`preflight` refuses a command that plainly starts with one. This looks at every line of a script."""
    model = config.model
    command = model.command if isinstance(model.command, str) else " ".join(model.command)
    text = re.sub(r"(?m)(^|\s)#.*", "", "\n".join((*model.setup, command)).replace("\\\n", " "))
    scripts = [match["script"] for match in _STARTS_A_SCRIPT.finditer(text)]
    is_elsewhere = (model.workdir or "").startswith("/") or _BRINGS_FILES.search(text)
    if not (scripts and model.code) or model.code.git or is_elsewhere:
        return
    with contextlib.suppress(TrainflowError), code_files(model.code) as (folder, names):
        for script in dict.fromkeys(scripts):
            path = posixpath.normpath(posixpath.join(model.workdir or "", script))
            # A line that names it otherwise may make it, and after `cd` it may be in any folder.
            may_be_made = text.count(posixpath.basename(script)) > scripts.count(script)
            ending = f"/{posixpath.normpath(script)}" if re.search(r"\b(cd|pushd|chdir)\b", text) else "\0"
            if not (may_be_made or path in names or any(f"/{name}".endswith(ending) for name in names)):
                yield f"{config.where('command')}: '{script}' is not in the code; {where_to_find(path, folder, names)}"


def _slow(config: Config) -> Iterator[str]:
    sources = {metric.pattern: "metrics" for metric in config.model.metrics.values()}
    for source, key in (sources | {rule.log: "recovery" for rule in config.model.recovery.rules}).items():
        try:
            with patterns.timed():
                for sentence in _SENTENCES if source else ():
                    patterns.Pattern(source or "").search(sentence)
        except patterns.TooSlow:
            problem = f"'{source}' is too slow for an ordinary sentence, so such lines will be skipped"
            yield f"{config.where(key)}: {problem}; {patterns.CURE}"
