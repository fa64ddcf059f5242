"""Finds where in a shell command a run's extra arguments belong. The shell gets them as "$@", so they stay text."""

import re

from trainflow.spec.templates.jinja import TemplateError

_NAMES_THEM = re.compile(r"\$\{?[@*]")
_INERT = re.compile(r"""(?<!\S)#[^\n]*|\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|`[^`]*`|[<>]&|&>""", re.DOTALL)
_ONLY_PREPARES = re.compile(
    r"\s*((cd|export|unset|source|\.|set|module|conda|mkdir|echo|ulimit|umask)\s.*|\w+=\S*\s*)?"
)
_NOT_ONE_PROGRAM = re.compile(r"[|&()]|<<|\b(ba|da|z)?sh(\s+-\w+)*\s+-\w*c\s|^\s*eval\s")


def taking_arguments(script: str) -> str:
    """They go where the script says "$@", or else after its last command if no other can be meant."""
    if _NAMES_THEM.search(_INERT.sub(lambda match: "" if match[0].startswith(("#", "'")) else match[0], script)):
        return script
    bare = _INERT.sub(lambda match: (" " if match[0].startswith(("#", "\\\n")) else "x") * len(match[0]), script)
    end = len(bare.rstrip("; \t\n"))
    *earlier, last = re.split(r"&&|[;\n]", bare[:end])
    is_afterthought = "".join(earlier).strip() and last.split()[:1] == ["echo"]
    if _NOT_ONE_PROGRAM.search(last) or is_afterthought or not all(map(_ONLY_PREPARES.fullmatch, earlier)):
        raise TemplateError('it has several commands; write "$@" after the one that takes the extra arguments')
    return f'{script[:end]} "$@"{script[end:]}'
