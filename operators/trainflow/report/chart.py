"""Lays out line and scatter charts as coordinates, for the templates to draw in SVG.

That drawing is all that a saved page has. A served page replaces it with Plotly's, from the same series.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 10, 26

Points = Sequence[tuple[float, float | None]]
Ticks = list[tuple[float, str]]


class Series(NamedTuple):
    name: str
    points: Points
    style: str = ""
    """Its classes in the style sheet."""

    @property
    def broken(self) -> list[tuple[float, float | None]]:
        """With a gap where a relaunch went back to an earlier step. A NaN is a gap already."""
        points: list[tuple[float, float | None]] = []
        for step, value in self.points:
            points += [(step, None), (step, value)] if points and step < points[-1][0] else [(step, value)]
        return points


class Chart(NamedTuple):
    paths: list[tuple[Series, str]]
    """Each with its SVG path."""
    x_ticks: Ticks
    y_ticks: Ticks
    plot: dict[str, Any]
    """What the script of a served page draws."""
    box: tuple[int, int, int, int] = (WIDTH, HEIGHT, LEFT, WIDTH - RIGHT)


def chart(*series: Series, labels: Sequence[str] = (), log: bool = False, highest: float = math.inf) -> Chart:
    """With `labels`, each x is the index of one. A value above `highest` is drawn at the top."""
    curves = [each.broken for each in series]
    xs = [x for points in curves for x, _ in points]
    x, x_ticks = _categories(labels) if labels else _log_axis(xs) if log else _axis(xs, LEFT, WIDTH - RIGHT)
    values = [min(value, highest) for points in curves for _, value in points if value is not None]
    y, y_ticks = _axis(values, HEIGHT - BOTTOM, TOP)

    def path(points: Points) -> str:
        commands, pen = [], "M"
        for step, value in points:
            if value is not None:
                commands.append(f"{pen}{x(step):.1f},{y(value):.1f}h0")
            pen = "M" if value is None else "L"
        return "".join(commands)

    lines = [
        {"name": each.name, "x": [x for x, _ in points], "y": [y for _, y in points]}
        for each, points in zip(series, curves, strict=True)
    ]
    plot = {"series": lines, "labels": labels, "log": log, "top": highest if highest < math.inf else None}
    return Chart(list(zip(series, map(path, curves), strict=True)), x_ticks, y_ticks, plot)


def _categories(labels: Sequence[str]) -> tuple[Callable[[float], float], Ticks]:
    def scale(index: float) -> float:
        return LEFT + (index + 0.5) / len(labels) * (WIDTH - RIGHT - LEFT)

    every = math.ceil(len(labels) / 8)
    return scale, [(round(scale(index), 1), labels[index][:10]) for index in range(0, len(labels), every)]


def _log_axis(values: list[float]) -> tuple[Callable[[float], float], Ticks]:
    scale, ticks = _axis(list(map(math.log10, values)), LEFT, WIDTH - RIGHT)
    return lambda value: scale(math.log10(value)), [(x, f"{10 ** float(label):.2g}") for x, label in ticks]


def _axis(values: list[float], start: float, end: float) -> tuple[Callable[[float], float], Ticks]:
    """A scale, and ticks at round numbers."""
    limit = 1e300
    low, high = max(min(values, default=0), -limit), min(max(values, default=1), limit)
    if high - low <= abs(high) * 1e-9 + 1 / limit:
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 5)

    def scale(value: float) -> float:
        return start + (min(max(value, low), high) - low) / (high - low) * (end - start)

    ticks = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    return scale, [(round(scale(tick), 1), f"{tick:.6g}") for tick in ticks]
