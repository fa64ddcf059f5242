"""A run's curves, in metrics.jsonl: one line per point, `{"metric", "step", "value"}`, with null for NaN."""

import json
import math
import posixpath
import re
from collections.abc import Sequence

from trainflow.agent.checkpoints.formats import names
from trainflow.agent.checkpoints.saves import Save
from trainflow.agent.protocol.launch import EVERY_NODE_IS_SHOWN_UP_TO
from trainflow.agent.serve.metrics import from_file, from_logs
from trainflow.artifacts.store import FORMAT
from trainflow.runs.results.scoring import best_of, judged, recorded_for
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote

Curves = dict[str, list[tuple[float, float | None]]]


def collect_metrics(run: Run, remotes: Sequence[Remote]) -> list[str]:
    """Returns warnings of matches that are no number."""
    model, record = run.config.model, run.read()
    metrics, attempts = model.metrics, record.stay
    if not metrics or not attempts:
        return []
    patterns = {name: metric.pattern for name, metric in metrics.items() if metric.pattern}
    folder = run.workspace(attempts[-1]).folder
    arrival = next((move for move in reversed(record.moves) if move.after < attempts[0].number), None)
    logs = [folder.attempt(each.number).output for each in attempts]
    curves = read_curves(run)
    unread: dict[str, str] = {}
    # The host that led the last attempt comes last, since the final value must be its.
    led = {host: each.number for each in attempts for host in (each.leader, *each.hosts[: not each.leader])}
    for remote in sorted(remotes, key=lambda remote: led.get(remote.name, 0)):
        found = remote.call(from_logs, logs, patterns) if patterns else {}
        unseen = {name: pattern for name, pattern in patterns.items() if not (found[name].points or curves.get(name))}
        if unseen and attempts[-1].cause and model.nodes > EVERY_NODE_IS_SHOWN_UP_TO:
            ranks = range(model.world_size)
            own = [folder.attempt(each.number).log(f"rank-{rank}") for each in attempts for rank in ranks]
            found |= remote.call(from_logs, own, unseen)
        for name, metric in metrics.items():
            if metric.file:
                found[name] = remote.call(from_file, posixpath.join(folder.output, metric.file), metric.key or name)
            if points := found[name].points:
                # A host that leads in another's place has only the later logs, and so has another cluster.
                is_split = arrival or (metric.pattern and len(led) > 1)
                if arrival and metric.pattern and "step" not in re.compile(metric.pattern).groupindex:
                    points = [(arrival.points.get(name, 0) + count, value) for count, value in points]
                first = min(step for step, _ in points)
                earlier = [point for point in curves.get(name, ()) if is_split and point[0] < first]
                curves[name] = earlier + [(step, value if math.isfinite(value) else None) for step, value in points]
        unread |= {name: answer.unread for name, answer in found.items() if answer.unread}
    lines = (_line(name, *point) for name, points in curves.items() for point in points if math.isfinite(point[0]))
    run.store.write(f"{run.path}/metrics.jsonl", "".join(lines).encode())
    run.set(metrics=judged(metrics, curves, run.read().result))
    return [f"metric {name} matched '{text}', which is no number and was left out" for name, text in unread.items()]


def divergence(run: Run) -> str | None:
    """Why the run has failed although it ran to its end, if a metric with a goal says so."""
    curves = read_curves(run)
    for name, metric in run.config.model.metrics.items():
        if metric.goal and not metric.allow_nan and curves.get(name) and curves[name][-1][1] is None:
            key, meaning = ("evaluate.metrics", "") if run.config.stage else ("metrics", ", so training has diverged")
            cure = f"if that is expected, set {key}.{name}.allow_nan: true"
            return f"every rank exited 0, but {name} ended as NaN or infinite{meaning}; {cure}"
    return None


def mismatches(run: Run) -> list[str]:
    """Warnings that the goal metric's value may not be that of the result's weights."""
    goal, record = run.config.model.goal, run.read()
    values = [value for _, value in read_curves(run).get(goal[0], ()) if value is not None] if goal else []
    result = record.result
    if not (goal and values and result):
        return []
    name, metric = goal
    best, recorded = best_of(metric, values), recorded_for(name, metric, values, result)
    if metric.use == "best":
        # A lone ckpt.pt may well be written only when the metric improves.
        is_another = recorded.value != best if recorded else best != values[-1] and _is_the_last(result)
        if is_another and not (recorded and recorded.is_ranked_by):
            return [f"{name} is its best value, but no model was saved for that, so the result is {result.name}"]
    elif not (metric.use or recorded or best == values[-1]):
        if result.role == "best" or result.score:
            cure = "if it chose that model, add 'use: best'"
            return [f"the result is {result.name}, but {name} is its last value; {cure}"]
        if result.name.endswith(".ckpt") and result.step is not None and not result.series:
            return [f"the result is the newest, {result.name}: with save_weights_only, Lightning records no ranking"]
    return []


def _is_the_last(result: Save) -> bool:
    return result.role != "best" and (result.step is not None or names.names_a_purpose(result.name))


def _line(metric: str, step: float, value: float | None) -> str:
    point = {"format": FORMAT, "metric": metric, "step": int(step) if float(step).is_integer() else step}
    return json.dumps({**point, "value": value}) + "\n"


def read_curves(run: Run) -> Curves:
    curves: Curves = {}
    for point in map(json.loads, (run.store.read(f"{run.path}/metrics.jsonl") or b"").splitlines()):
        curves.setdefault(point["metric"], []).append((point["step"], point["value"]))
    return curves
