"""A save as the record describes it, and the choice among saves: where to resume, the result, what is superseded."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Sequence, TypeVar

from trainflow.agent.checkpoints.formats import Order, Role, names
from trainflow.agent.protocol.recovery import Goal

S = TypeVar("S", bound="Save")

SETTLE_SECONDS = 2
_WITH_AN_END = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".keras")


@dataclass
class Score:
    """What a framework has recorded of a checkpoint."""

    values: dict[str, float]
    monitor: str | None = None
    """The value by which the framework ranks."""
    goal: str | None = None
    """min or max. None beside a `monitor` means that the framework called this one its best so far."""


@dataclass
class Save:
    """A whole checkpoint or model, on the cluster or in the store."""

    name: str
    """What to load, inside its area: a file, a folder or a prefix."""
    label: str
    """Identifies this version of it, and names its folder under checkpoints/ in the store."""
    format: str
    bytes: int
    written_at: float
    area: str | None = None
    """The folder on the cluster, from the run's own. None for the first that is searched."""
    step: int | None = None
    epoch: int | None = None
    order: Order = (0, 0)
    role: Role = "state"
    series: str | None = None
    wanted: bool = True
    """It is where and what the model says that its checkpoints are."""
    score: Score | None = None
    pointer: tuple[str, str] | None = None
    aliases: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.order == (0, 0):
            self.order = (0, self.written_at)

    @classmethod
    def from_json(cls: type[S], document: dict[str, Any]) -> S:
        score = document["score"] and Score(**document["score"])
        pointer, aliases = document["pointer"] and tuple(document["pointer"]), tuple(map(tuple, document["aliases"]))
        parts = {"order": tuple(document["order"]), "score": score, "pointer": pointer, "aliases": aliases}
        return cls(**{**document, **parts})

    @property
    def facts(self) -> dict[str, Any]:
        """The fields that do not depend on where it is."""
        return {each.name: getattr(self, each.name) for each in fields(Save)}

    @property
    def position(self) -> tuple[int, int] | None:
        """Its epoch and step, where the user's pattern or the framework's pointer confirms them."""
        is_confirmed = self.format == "own" or self.pointer
        return (self.epoch or 0, self.step) if is_confirmed and self.step is not None else None


@dataclass
class Candidate(Save):
    """A save on the cluster."""

    files: Sequence[str] = field(default=(), repr=False)
    is_folder: bool = False
    flaw: str | None = None
    is_kept: bool = False
    """Its files are no longer where the program wrote them, but in the run's `kept` folder."""

    @property
    def shows_its_end(self) -> bool:
        """Then it is known to be whole. While a program runs, any other save must stay unchanged for a moment."""
        return tuple(self.files) == (self.name,) and self.name.endswith(_WITH_AN_END)


@dataclass
class Stored(Save):
    """A save that is in the store, verified."""

    path: str = ""
    """What to load."""
    directory: str = ""
    """The folder that the names in `files` start from."""
    files: dict[str, str] = field(default_factory=dict)
    base: str = ""
    """`directory`, inside the folder of its label."""


@dataclass
class Choice(Generic[S]):
    points: list[S]
    """The resume points, oldest first."""
    result: S | None

    @property
    def newest(self) -> S | None:
        return self.points[-1] if self.points else None

    @property
    def for_resuming(self) -> list[S]:
        """What must be in place for the next attempt. Empty if it starts from the beginning.

        A framework expects its best model to be there still. The newest comes last, so that pointers name it.
        """
        newest, result = self.newest, self.result
        if not newest or not is_offered(newest):
            return []
        is_needed = result and result is not newest and (result.role == "best" or result.score)
        return [result, newest] if result and is_needed else [newest]


def is_offered(save: Save) -> bool:
    """Whether a program is told to resume from it. Under its working directory, plain weights may be a download."""
    return save.role == "state" or not (save.area or "").startswith("code")


def oldest_first(saves: Sequence[S]) -> list[S]:
    """In the order in which they were made, but those of a pattern with {step} among themselves by step."""
    made = sorted(saves, key=lambda save: (save.order, save.epoch or 0, save.step or 0))

    def by_pattern(save: S) -> bool:
        return save.format == "own" and save.step is not None

    stepped = iter(sorted(filter(by_pattern, made), key=lambda save: save.step or 0))
    return [next(stepped) if by_pattern(save) else save for save in made]


def current(saves: Sequence[S]) -> list[S]:
    """Oldest first, without those that were overwritten since."""
    ordered = oldest_first(saves)
    latest = {(save.area, save.name): save for save in ordered}
    return [save for save in ordered if latest[save.area, save.name] is save]


def resume_points(saves: Sequence[S]) -> list[S]:
    """Oldest first. A best or final model seldom holds the optimizer, so it is used only if there is nothing else."""
    wanted = [save for save in oldest_first(saves) if save.wanted]
    tiers = (("state",), ("best", "final", "export"), ("other",))
    by_tier = ([save for save in wanted if save.role in roles] for roles in tiers)
    return next(filter(None, by_tier), [])


def choose(saves: Sequence[S], goal: Goal | None) -> Choice[S]:
    ordered = current(saves)
    if not (points := resume_points(ordered)):
        return Choice([], None)
    ours = [save for save in ordered if not _is_of_an_earlier_stage(save, points)]
    best, final = _named_best(ours, goal), _final(ours, points)
    # Where nothing records the best model's score, a metric's last value belongs to the final one.
    by_name = (final or best) if goal and goal.use != "best" else (best or final)
    return Choice(points, _recorded_best(ours, goal) or by_name or points[-1])


def _is_of_an_earlier_stage(save: S, points: list[S]) -> bool:
    """Whether training went on in another folder, and not merely because of a restart, as Lightning's does."""
    newest = points[-1]
    here, there = names.training_folder(save.name), names.training_folder(newest.name)
    if here == there or save.area != newest.area or save.order > newest.order or newest.role != "state":
        return False
    if names.masked(here) == names.masked(there):
        return save.order[0] == newest.order[0]
    if save.score and save.score.goal:  # Lightning may keep its ranking apart from its resume points.
        return False
    return save.role == "final" or any(names.training_folder(point.name) == here for point in points)


def _recorded_best(ordered: list[S], goal: Goal | None) -> S | None:
    def ranking(save: S) -> tuple[str, str | None] | None:
        if save.score and save.score.monitor:
            return save.score.monitor, save.score.goal
        keys = [key for key in save.score.values if _is_goal(key, goal)] if goal and save.score else []
        return (max(keys, key=len), goal.direction) if goal and keys else None

    ranked = [(save, found) for save in ordered if (found := ranking(save))]
    if not ranked:
        return None
    last, (monitor, direction) = ([pair for pair in ranked if goal and _is_goal(pair[1][0], goal)] or ranked)[-1]
    if not direction:
        return last
    rivals = [save for save, found in ranked if found == (monitor, direction)]
    pick = min if direction == "min" else max
    return pick(rivals, key=lambda save: save.score.values[monitor] if save.score else 0)


def _words(text: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def _is_goal(key: str, goal: Goal) -> bool:
    return names_metric(key, goal.name, goal.key, goal.pattern)


def names_metric(key: str, *spellings: str | None) -> bool:
    """Whether a framework's name for a score appears in a metric's name, key or pattern."""
    return any(_words(key) in _words(text or "") for text in spellings)


def _named_best(ordered: list[S], goal: Goal | None) -> S | None:
    """Of best_loss.pt and best_acc.pt, the one that the goal names."""
    bests = [save for save in ordered if save.role == "best"]
    word = _words(goal.name).split()[-1][:3] if goal and _words(goal.name).strip() else None
    return next(reversed([save for save in bests if word and f" {word}" in _words(save.name)] or bests), None)


def _final(ordered: list[S], points: list[S]) -> S | None:
    """An export counts if training did not go on after it.

    One that is called final may be a copy of an earlier checkpoint, or precede a last one. So it counts unless a later
    attempt saved a checkpoint, or its name marks an early stage, as in stage1_final.pt.
    """
    for role in ("final", "export"):
        if last := next((save for save in reversed(ordered) if save.role == role), None):
            later = [point for point in points if point.role == "state" and point.order > last.order]
            is_for_good = role == "final" and not re.search(r"stage|phase|pretrain|warm", last.name.lower())
            if not later or (is_for_good and later[-1].order[0] == last.order[0]):
                return last
    return None


def superseded(whole: Sequence[Save], torn: Sequence[Save] = ()) -> list[Save]:
    """Saves that have a later whole one in their series. A save with a score is kept, since it may be the best."""
    followed, found, is_torn = set(), [], {save.label for save in torn}
    for save in reversed(oldest_first([*whole, *torn])):
        if save.series and save.role != "other":
            if (save.area, save.series) in followed and not save.score:
                found.append(save)
            if save.label not in is_torn:
                followed.add((save.area, save.series))
    return found
