"""A run's curves, in metrics.jsonl: one line per point, `{"metric", "step", "value"}`, with null for NaN."""

import json
import math
import posixpath
from collections.abc import Sequence

from trainflow.artifacts.store import FORMAT
from trainflow.runs.run import Run
from trainflow.transport.host import Host

Curves = dict[str, list[tuple[float, float | None]]]


def collect_metrics(run: Run, hosts: Sequence[Host]) -> None:
    metrics, attempts = run.config.model.metrics, run.read().attempts
    if not metrics or not attempts:
        return
    patterns = {name: metric.pattern for name, metric in metrics.items() if metric.pattern}
    logs = [run.folder.attempt(attempt.number).output for attempt in attempts]
    found: dict[str, list[tuple[float, str]]] = {}
    # The last attempt's first host comes last, since the final value must be its.
    for host in sorted(hosts, key=lambda host: (host.name,) == attempts[-1].hosts[:1]):
        here = host.call("metrics.from_logs", paths=logs, patterns=patterns) if patterns else {}
        for name, metric in metrics.items():
            if metric.file:
                here[name] = host.call(
                    "metrics.from_file", path=posixpath.join(run.folder.output, metric.file), key=metric.key or name
                )
        found |= {name: points for name, points in here.items() if points}
    curves = read_curves(run) | {
        name: [(step, _finite(value)) for step, value in points] for name, points in found.items()
    }
    lines = (_line(name, *point) for name, points in curves.items() for point in points if math.isfinite(point[0]))
    run.store.write(f"{run.path}/metrics.jsonl", "".join(lines).encode())
    run.set(metrics={name: points[-1][1] for name, points in curves.items()})


def _line(metric: str, step: float, value: float | None) -> str:
    point = {"format": FORMAT, "metric": metric, "step": int(step) if float(step).is_integer() else step}
    return json.dumps({**point, "value": value}) + "\n"


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def read_curves(run: Run) -> Curves:
    curves: Curves = {}
    for point in map(json.loads, (run.store.read(f"{run.path}/metrics.jsonl") or b"").splitlines()):
        curves.setdefault(point["metric"], []).append((point["step"], point["value"]))
    return curves
