"""Reads metrics out of logs and JSON files on the cluster, so that only the numbers are sent."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from typing import Iterator

from trainflow.agent.protocol.replies import Curve
from trainflow.agent.protocol.requests import SCAN, request

MAX_POINTS = 2000
_LARGEST_DOCUMENT = 16 << 20
_PREFIX = re.compile(r"\[rank (\d+)\] ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_FINITE = re.compile(r"(?<![A-Za-z_])[-+]?(nan|inf(inity)?)(?![A-Za-z_])", re.IGNORECASE)
_STAND_IN = "0.00000000"
_NUMBER = re.compile(
    r"""(?:[\w.]+\(\[?|[\['"(])*"""  # As in tensor(0.5) or '0.5'.
    r"([-+]?(?:nan|inf(?:inity)?|(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d*)?(?:e[-+]?\d+)?))"
    r"""(?:$|[\s;)\]}%'"]|[.,](?!\d))""",
    re.IGNORECASE,
)


class _Series:
    """Keeps evenly spaced points, the lowest, the highest and the last, in bounded memory."""

    def __init__(self) -> None:
        self.spaced: list[tuple[int, float, float]] = []
        self.notable: dict[str, tuple[int, float, float]] = {}
        self.seen = 0
        self.stride = 1
        self.unread: str | None = None

    def add(self, step: object, value: object) -> None:
        number, position = _number(value), _number(step)
        if number is None:
            self.unread = self.unread if value is None else str(value)[:40]
            return
        point = self.notable["last"] = (self.seen, self.seen + 1 if position is None else position, number)
        if math.isfinite(number):
            self.notable["low"] = min(self.notable.get("low", point), point, key=lambda each: each[2])
            self.notable["high"] = max(self.notable.get("high", point), point, key=lambda each: each[2])
        if self.seen % self.stride == 0:
            self.spaced.append(point)
        self.seen += 1
        if len(self.spaced) > MAX_POINTS:
            self.spaced = self.spaced[::2]
            self.stride *= 2

    def answer(self) -> Curve:
        points = {index: (step, value) for index, step, value in (*self.spaced, *self.notable.values())}
        return Curve([point for _, point in sorted(points.items())], self.unread)


def _number(value: object) -> float | None:
    match = None if isinstance(value, list) else _NUMBER.match(str(value).strip())
    return float(match[1].replace(",", "")) if match else None


def _lines(path: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="replace") as file:
        yield from file


def _by_rank(path: str) -> Iterator[tuple[int, str]]:
    """The lines of an attempt's output, or of one rank's own log."""
    own = re.search(r"/rank-(\d+)\.log$", path)
    for line in _lines(path):
        if own:
            yield int(own[1]), line.rstrip("\n")
        elif prefix := _PREFIX.match(line):
            yield int(prefix[1]), line[prefix.end() :].rstrip("\n")


@request(SCAN)
def from_logs(paths: list[str], patterns: dict[str, str]) -> dict[str, Curve]:
    """Each pattern's points, from the lowest rank that prints it."""
    compiled = {name: re.compile(pattern) for name, pattern in patterns.items()}
    found: dict[str, dict[int, _Series]] = {name: {} for name in patterns}
    for rank, text in (pair for path in paths for pair in _by_rank(path)):
        for name, pattern in compiled.items():
            point = _point(pattern, _COLOUR.sub("", text)) or ("\x1b" in text and _point(pattern, text))
            if point:
                found[name].setdefault(rank, _Series()).add(*point)
    return {
        name: min(ranks.items(), key=lambda item: (not item[1].seen, item[0]), default=(0, _Series()))[1].answer()
        for name, ranks in found.items()
    }


def step_in(pattern: re.Pattern[str], line: str) -> str | None:
    point = _point(pattern, _COLOUR.sub("", line))
    return point[0] if point else None


def _point(pattern: re.Pattern[str], text: str) -> tuple[str | None, str] | None:
    """A line's step and value."""
    groups = pattern.groupindex
    value = groups.get("value", 2 if groups.get("step") == 1 else 1)
    if match := pattern.search(text):
        return match.groupdict().get("step"), match[value]
    # A pattern that takes only digits would skip the line that shows that training has diverged.
    words = list(_NOT_FINITE.finditer(text))
    if words and (match := pattern.search(_NOT_FINITE.sub(_STAND_IN, text))):
        starts = {len(_NOT_FINITE.sub(_STAND_IN, text[: word.start()])): word[0] for word in words}
        return match.groupdict().get("step"), starts.get(match.start(value), match[value])
    return None


@request(SCAN)
def from_file(path: str, key: str) -> Curve:
    series = _Series()
    for entry in _entries(path):
        if isinstance(entry, dict):
            series.add(entry.get("step", entry.get("epoch")), _under(entry, key))
    return series.answer()


def _entries(path: str) -> Iterator[object]:
    """Of a file that is one JSON document, as evaluations write them, or else of each of its lines."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        if os.path.getsize(path) <= _LARGEST_DOCUMENT:
            whole = json.loads("".join(_lines(path)))
            yield from whole if isinstance(whole, list) else [whole]
            return
    for line in _lines(path):
        with contextlib.suppress(ValueError):  # The last line may be half written.
            yield json.loads(line)


def _under(entry: object, key: str) -> object:
    """A key with dots may also be a path through nested objects."""
    if not isinstance(entry, dict):
        return None
    first, dot, rest = key.partition(".")
    return entry.get(key) if key in entry or not dot else _under(entry.get(first), rest)
