"""Finds where in a shell command a run's extra arguments belong. The shell gets them as "$@", so they stay text."""

import re

from trainflow.spec.templates.jinja import TemplateError

_NAMES_THEM = re.compile(r"\$\{?[@*]")
_INERT = re.compile(r"""(?<!\S)#[^\n]*|\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|`[^`]*`|[<>]&|&>""", re.DOTALL)
_ONLY_PREPARES = re.compile(
    r"\s*((cd|export|unset|source|\.|set|module|conda|mkdir|echo|ulimit|umask)\s.*|\w+=\S*\s*)?"
)


def taking_arguments(script: str) -> str:
    """They go where the script says "$@", or else after its last command if no other can be meant."""
    bare = _INERT.sub(lambda match: (" " if match[0].startswith(("#", "\\\n")) else "x") * len(match[0]), script)
    if _NAMES_THEM.search(re.sub(r"(?m)^\s*#.*", "", script)):
        return script
    end = len(bare.rstrip("; \t\n"))
    *earlier, last = re.split(r"&&|[;\n]", bare[:end])
    if re.search(r"[|&()]|<<", last) or not all(map(_ONLY_PREPARES.fullmatch, earlier)):
        raise TemplateError('it has several commands; write "$@" after the one that takes the extra arguments')
    return f'{script[:end]} "$@"{script[end:]}'
