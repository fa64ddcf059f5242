"""Lays out a line chart as coordinates, for the template to draw in SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 10, 26

Points = Sequence[tuple[float, float | None]]


class Chart(NamedTuple):
    own: str
    """An SVG path."""
    best: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    box: tuple[int, int, int, int] = (WIDTH, HEIGHT, LEFT, WIDTH - RIGHT)


def chart(own: Points, best: Points) -> Chart:
    x, x_ticks = _axis([step for step, _ in (*own, *best)], LEFT, WIDTH - RIGHT)
    y, y_ticks = _axis([value for _, value in (*own, *best) if value is not None], HEIGHT - BOTTOM, TOP)

    def path(points: Points) -> str:
        """The line has a gap at a NaN, and where a relaunch went back to an earlier step."""
        commands, last = [], math.inf
        for step, value in points:
            if value is not None:
                commands.append(f"{'L' if step >= last else 'M'}{x(step):.1f},{y(value):.1f}h0")
            last = math.inf if value is None else step
        return "".join(commands)

    return Chart(path(own), path(best), x_ticks, y_ticks)


def _axis(values: list[float], start: float, end: float) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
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
