"""File patterns, which all follow the rules of .gitignore."""

import re
from collections.abc import Sequence

import pathspec

from trainflow.agent.files import Selection

_WILDCARD = re.compile(r"[*?\[]")


def rules(*groups: Sequence[str]) -> Selection:
    """Regular expressions for `agent.files.selected`: a path must be selected by every group that is not empty."""
    return [_compile(group) for group in groups if group]


def _compile(group: Sequence[str]) -> list[tuple[str, bool]]:
    patterns = pathspec.GitIgnoreSpec.from_lines(line.removeprefix("./") for line in group).patterns
    regexes = (pattern for pattern in patterns if isinstance(pattern, pathspec.RegexPattern))
    return [(each.regex.pattern, each.include) for each in regexes if each.regex and each.include is not None]


def split_glob(path: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the rest as a pattern anchored there."""
    if not (wildcard := _WILDCARD.search(path)):
        return path.rstrip("/") or "/", []
    cut = path.rfind("/", 0, wildcard.start())
    return path[:cut] or "/", [path[cut:]]
