"""One metric's points, in bounded memory, and how a number is read from text."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Iterable, Optional, Tuple

MAX_POINTS = 2000
_NUMBER = re.compile(
    r"""(?:[\w.]+\(\[?|[\['"(])*"""  # As in tensor(0.5) or '0.5'.
    r"([-+]?(?:nan|inf(?:inity)?|(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d*)?(?:e[-+]?\d+)?))"
    r"""(?:$|[\s;)\]}%'"]|[.,](?!\d))""",
    re.IGNORECASE,
)

Point = Tuple[int, Optional[float], float]
"""How many came before it, its step if it has one, and its value."""


@dataclass
class Series:
    """Keeps evenly spaced points, the lowest, the highest and the last."""

    spaced: list[Point] = field(default_factory=list)
    notable: dict[str, Point] = field(default_factory=dict)
    seen: int = 0
    stride: int = 1
    unread: str | None = None
    """The last text that stood for a value and is no number."""
    rank: int = 0

    def add(self, step: object, value: object) -> None:
        if (found := number(value)) is None:
            self.unread = self.unread if value is None else str(value)[:40]
            return
        point = self.notable["last"] = (self.seen, number(step), found)
        if math.isfinite(found):
            if found < self.notable.setdefault("low", point)[2]:
                self.notable["low"] = point
            if found > self.notable.setdefault("high", point)[2]:
                self.notable["high"] = point
        if self.seen % self.stride == 0:
            self.spaced.append(point)
        self.seen += 1
        if len(self.spaced) > MAX_POINTS:
            self.spaced = self.spaced[::2]
            self.stride *= 2

    def points(self, before: int = 0) -> list[tuple[float, float]]:
        """A point with no step is numbered, after `before` others."""
        kept = {index: (step, value) for index, step, value in (*self.spaced, *self.notable.values())}
        return [(before + index + 1 if step is None else step, value) for index, (step, value) in sorted(kept.items())]


def thinned(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    series = Series()
    for point in points:
        series.add(*point)
    return series.points()


def number(value: object) -> float | None:
    if isinstance(value, float):
        return value
    match = None if value is None or isinstance(value, list) else _NUMBER.match(str(value).strip())
    return float(match[1].replace(",", "")) if match else None
