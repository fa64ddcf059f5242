"""Metrics in what the ranks print, found by regular expressions."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Sequence

from trainflow.agent.curves.reader import Reader
from trainflow.agent.curves.series import Series, number, thinned
from trainflow.agent.protocol.replies import Curve

_PREFIX = re.compile(r"\[rank (\d+)\] ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_FINITE = re.compile(r"(?<![A-Za-z_])[-+]?(nan|inf(inity)?)(?![A-Za-z_])", re.IGNORECASE)
_STAND_IN = "0.00000000"


class Log(Reader):
    """An attempt's output, or one rank's own log. Each pattern's points are those of the lowest rank that prints it."""

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        return {name: re.compile(pattern) for name, pattern in (self.wanted or {}).items()}

    @cached_property
    def _own_rank(self) -> re.Match[str] | None:
        return re.search(r"/rank-(\d+)\.log$", self.path)

    def take(self, line: str, is_whole: bool) -> None:
        if not (prefix := self._own_rank or _PREFIX.match(line)):
            return
        rank, text = int(prefix[1]), line if self._own_rank else line[prefix.end() :]
        for name, pattern in self._patterns.items():
            series = self.series.get(name)
            if series and series.seen and series.rank < rank:
                continue
            if point := _point(pattern, _COLOUR.sub("", text)) or ("\x1b" in text and _point(pattern, text)):
                if not series or (series.rank != rank and number(point[1]) is not None):
                    series = self.series[name] = Series(rank=rank)
                if series.rank == rank:
                    series.add(*point)


def joined(logs: Sequence[Reader], name: str) -> Curve:
    """`logs` are in the order of their attempts."""
    found = [log.series[name] for log in logs if name in log.series]
    rank = min(found, key=lambda series: (not series.seen, series.rank), default=Series()).rank
    points: list[tuple[float, float]] = []
    count, unread = 0, None
    for series in (series for series in found if series.rank == rank):
        points += series.points(count)
        count, unread = count + series.seen, series.unread or unread
    return Curve(thinned(points), unread)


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
