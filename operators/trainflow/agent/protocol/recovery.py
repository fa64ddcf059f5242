"""The part of launch.json with which a job recovers by itself."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from trainflow.agent.observations import Outcome
from trainflow.agent.protocol.documents import Action


class Search(NamedTuple):
    """Where a model's checkpoints are, and what they look like."""

    format: str = ""
    """Empty if the model has none."""
    pattern: str | None = None
    complete_when: Sequence[str] = ()
    path: str | None = None
    workdir: str = ""
    codes: Sequence[str] = ()
    """The folder of each version of the code that an attempt has run."""
    ignored: Sequence[Sequence[tuple[str, bool]]] = ()
    world_size: int | None = None
    """None if the program starts its own ranks."""


class Goal(NamedTuple):
    """The metric that a model is judged by."""

    name: str
    direction: str | None
    use: str | None
    key: str | None
    pattern: str | None


class Rule(NamedTuple):
    then: Action
    log: str | None = None
    exit_code: int | None = None


class InPlaceData(NamedTuple):
    """A dataset that was on the cluster already, as it was when the run began."""

    path: str
    selection: Sequence[Sequence[tuple[str, bool]]]
    files: int
    bytes: int


class Restart(NamedTuple):
    """What the leader needs to start the next attempt as the controller would."""

    history: Sequence[Outcome]
    restarts: int
    max_attempts: int
    search: Search
    goal: Goal | None
    keep: int
    data: Sequence[InPlaceData]
    fresh: Mapping[str, Any]
    """The launch's `env` and `commands` for an attempt that starts from the beginning."""
    resuming: Mapping[str, Any]
    """The same for one that resumes from `placeholder`."""
    placeholder: str
    accepts: str
    """A regular expression for the paths that stay text when they take the placeholder's place."""

    @classmethod
    def from_json(cls, document: Any) -> Restart:
        parts = {
            "history": [Outcome.from_json(outcome) for outcome in document["history"]],
            "search": Search(**document["search"]),
            "goal": document["goal"] and Goal(**document["goal"]),
            "data": [InPlaceData(**dataset) for dataset in document["data"]],
        }
        return cls(**{**document, **parts})
