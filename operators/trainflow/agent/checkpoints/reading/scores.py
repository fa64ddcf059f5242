"""Reads what frameworks record of their checkpoints' scores: Transformers, Lightning and Orbax."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import zipfile
from typing import Any, Iterator

from trainflow.agent.checkpoints.reading import pickles
from trainflow.agent.checkpoints.reading.probes import UNREADABLE
from trainflow.agent.protocol.replies import ScoreEntry
from trainflow.agent.protocol.requests import SCAN, request

HOLDERS = re.compile(
    r"(^|/)(trainer_state\.json|metrics/metrics|common\.pt)$|\.ckpt(/meta\.pt|/.*00_model_states\.pt)?$"
)
_COUNTERS = ("step", "global_step", "epoch")


@request(SCAN)
def read(folder: str, names: list[str]) -> dict[str, list[ScoreEntry]]:
    found: dict[str, list[ScoreEntry]] = {}
    for name in names:
        reader = _trainer if name.endswith(".json") else _orbax if name.endswith("metrics") else _lightning
        with contextlib.suppress(*UNREADABLE):  # Scores are optional, so an unreadable file is skipped.
            found[name] = list(reader(os.path.join(folder, name)))
    return found


def _load(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        return dict(json.load(file))


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in values.items() if type(value) in (int, float) and math.isfinite(value)}


def _trainer(path: str) -> Iterator[ScoreEntry]:
    state = _load(path)
    if not (best := state.get("best_model_checkpoint")):
        return
    history = state.get("log_history", [])
    evaluated = [(key, value) for line in history for key, value in line.items() if key.startswith("eval_")]
    monitor = next((key for key, value in evaluated if value == state["best_metric"]), "best_metric")
    # best_metric may be that of a step which was evaluated and not saved, so the history is asked first.
    step = int(best.rpartition("-")[2])
    at_step = {key: value for line in reversed(history) if line.get("step") == step for key, value in line.items()}
    yield ScoreEntry(best, _numbers({monitor: state["best_metric"], **at_step}), monitor)


def _lightning(path: str) -> Iterator[ScoreEntry]:
    with zipfile.ZipFile(path) as archive:
        saved = pickles.TorchFile(archive)
        for key, callback in pickles.entries(saved.entries.get("callbacks")).items():
            state, goal = pickles.entries(callback), re.search(r"'mode': '(min|max)'", str(key))
            monitor = state.get("monitor")
            if not goal or not isinstance(monitor, str) or monitor in _COUNTERS:
                continue
            ranked = pickles.entries(state.get("best_k_models"))
            for name, score in (ranked or {state["best_model_path"]: state["best_model_score"]}).items():
                if isinstance(name, str) and (scores := _numbers({monitor: saved.number(score)})):
                    yield ScoreEntry(name, scores, monitor, goal[1])


def _orbax(path: str) -> Iterator[ScoreEntry]:
    """Written only by a manager that has a `best_fn`, which is not stored."""
    yield ScoreEntry(None, _numbers(_load(path)))
