"""Reads metrics out of logs and JSON Lines files where they lie, so that only the numbers travel."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, Iterator

MAX_POINTS = 2000
_PREFIX = re.compile(r"\[rank (\d+)\] ")


class _Series:
    """Keeps evenly spaced points and the last, in bounded memory."""

    def __init__(self) -> None:
        self.points: list[tuple[float, str]] = []
        self.last: list[tuple[float, str]] = []
        self.seen = 0
        self.stride = 1

    def add(self, step: object, value: object) -> None:
        number, position = _number(value), _number(step)
        if number is None:
            return
        # As text, since JSON has no NaN.
        self.last = [(self.seen + 1 if position is None else position, repr(number))]
        if self.seen % self.stride == 0:
            self.points += self.last
            self.last = []
        self.seen += 1
        if len(self.points) > MAX_POINTS:
            self.points = self.points[::2]
            self.stride *= 2


def _number(value: object) -> float | None:
    try:
        return None if isinstance(value, bool) else float(str(value).strip().rstrip(",;)]}%").rstrip("."))
    except ValueError:
        return None


def _lines(path: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="replace") as file:
        yield from file


def from_logs(paths: list[str], patterns: dict[str, str]) -> dict[str, Any]:
    """Each pattern's points, from the lowest rank that prints it."""
    compiled = {name: re.compile(pattern) for name, pattern in patterns.items()}
    found: dict[str, dict[int, _Series]] = {name: {} for name in patterns}
    for line in (line for path in paths for line in _lines(path)):
        if not (prefix := _PREFIX.match(line)):
            continue
        for name, pattern in compiled.items():
            if match := pattern.search(line[prefix.end() :].rstrip("\n")):
                groups = pattern.groupindex
                value = match[groups.get("value", 2 if groups.get("step") == 1 else 1)]
                found[name].setdefault(int(prefix[1]), _Series()).add(match.groupdict().get("step"), value)
    lowest = {
        name: next((ranks[r] for r in sorted(ranks) if ranks[r].seen), _Series()) for name, ranks in found.items()
    }
    return {name: series.points + series.last for name, series in lowest.items()}


def from_file(path: str, key: str) -> list[tuple[float, str]]:
    series = _Series()
    for line in _lines(path):
        with contextlib.suppress(ValueError):  # The last line may be half written.
            if isinstance(entry := json.loads(line), dict):
                series.add(entry.get("step", entry.get("epoch")), entry.get(key))
    return series.points + series.last
