"""Lays out line and scatter charts as coordinates, for the templates to draw in SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 10, 26

Points = Sequence[tuple[float, float | None]]
Ticks = list[tuple[float, str]]


class Chart(NamedTuple):
    paths: list[str]
    """An SVG path for each curve or point."""
    x_ticks: Ticks
    y_ticks: Ticks
    box: tuple[int, int, int, int] = (WIDTH, HEIGHT, LEFT, WIDTH - RIGHT)


def chart(*curves: Points, labels: Sequence[str] = (), log: bool = False, highest: float = math.inf) -> Chart:
    """With `labels`, each x is the index of one. A value above `highest` is drawn at the top."""
    xs = [x for points in curves for x, _ in points]
    x, x_ticks = _categories(labels) if labels else _log_axis(xs) if log else _axis(xs, LEFT, WIDTH - RIGHT)
    values = [min(value, highest) for points in curves for _, value in points if value is not None]
    y, y_ticks = _axis(values, HEIGHT - BOTTOM, TOP)

    def path(points: Points) -> str:
        """The line has a gap at a NaN, and where a relaunch went back to an earlier step."""
        commands, last = [], math.inf
        for step, value in points:
            if value is not None:
                commands.append(f"{'L' if step >= last else 'M'}{x(step):.1f},{y(value):.1f}h0")
            last = math.inf if value is None else step
        return "".join(commands)

    return Chart(list(map(path, curves)), x_ticks, y_ticks)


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
