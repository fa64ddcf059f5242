"""Finds a command that starts a launcher of its own under one that already starts ranks.

Each rank would start a group of its own, and the job would succeed with each of them training alone. A command can
also join its launchers by hand, or call one on a single rank, so one that may do either is left alone.
"""

import re
import shlex
from collections.abc import Iterator

from trainflow.plugins import LAUNCHERS
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at
from trainflow.spec.templates.shell import SHELL_SHEBANG

_TEXT = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_MAY_NOT_RUN = (
    r"\{#(?s:.*?)#\}|(?<!\S)#.*",
    r"""<<-? *['"]?(?P<end>\w+)(?s:.*?)\n\s*(?P=end)$""",
    r"=\([^)]*\)",
    r"\{%-? *if\b(?s:.*?)endif *-?%\}",
    r"(?<![\w-])(if|case)\s(?s:.*)[\s;](fi|esac)\b",
    r"(\[ |\[\[|\(\(|\btest ).*(&&|\|\|).*",
)
_UNCERTAIN = re.compile("|".join((f"(?P<text>{_TEXT})", r"\\\n", *_MAY_NOT_RUN)), re.MULTILINE)
_WRAPPER = r"\w+=\S*|exec|env|time|timeout \S+|do|(uv|poetry) run|conda run -[np] \S+"
_BEFORE_A_COMMAND = rf"(^|[;&|(])\s*(({_WRAPPER})\s+)*([^\s=]*/)?"
_SHELL = re.compile(r"(\S*/)?(ba|da|z)?sh")
_USES_ITS_RANK = re.compile(r"\$\{?((LOCAL_|GROUP_|TRAINFLOW_NODE_)?RANK|SLURM_(NODEID|PROCID))\b|\bPET_\w+")
_SIZES = re.compile(r"--?(np?|nproc.per.node|num.(processes|gpus)|config.file|mixed.precision)[ =](\{\{.*?\}\}|\S+)")
_MAY_JOIN_OTHERS = re.compile(r"(node|machine).rank|rdzv.endpoint|\$|\{\{")
_PROGRAM = re.compile(r"\s(\S+\.(py|sh)|python[\d.]*|-m|\./\S+)(\s|$)")


def nested_launchers(model: Model) -> Iterator[Problem]:
    script = _script(model.command)
    if not model.launcher.starts_ranks or model.world_size == 1:
        return
    if _USES_ITS_RANK.search(script) or "PET_" in " ".join([*model.setup, *model.env]):
        return
    # Of quoted text, only whether it holds a variable matters.
    certain = _UNCERTAIN.sub(lambda found: re.sub(r"[^$]+", "x", found["text"] or "") or " ", script)
    for name, kind in LAUNCHERS.working.items():
        call = rf"{_BEFORE_A_COMMAND}(?P<tool>{kind.replaces})(?P<rest>[ \t][^;&|\n]*)"
        found = re.search(call, certain, re.MULTILINE) if kind.replaces else None
        if found and _trains_alone(found["rest"]):
            problem = f"'{found['tool']}' starts ranks, and the {model.launcher.type} launcher runs it for every rank"
            choice = "" if name == model.launcher.type else f"write 'launcher: {name}', and "
            cure = f"{choice}leave only the program in 'command', or write 'launcher: nodes' to run it once on a node"
            yield at(("command",), f"{problem}; {cure}")


def _trains_alone(arguments: str) -> bool:
    options = _SIZES.sub("", _PROGRAM.split(arguments)[0])
    names_a_program = any(not word.startswith("-") for word in arguments.split())
    return names_a_program and not _MAY_JOIN_OTHERS.search(options)


def _script(command: str | tuple[str, ...]) -> str:
    if isinstance(command, str):
        return "" if command.startswith("#!") and not SHELL_SHEBANG.match(command) else command
    if _SHELL.fullmatch(command[0]) and len(command) > 2:
        return command[-1]
    return " ".join(word if "{{" in word else shlex.quote(word) for word in command)
