"""A save as the record describes it, and the choice among saves: where to resume, the result, what is superseded."""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from pydantic import BaseModel, model_validator

from trainflow.agent.checkpoints.formats import Order, Role, names
from trainflow.spec.keys.results import Metric

Goal = tuple[str, Metric] | None


class Score(BaseModel):
    """What a framework has recorded of a checkpoint."""

    values: dict[str, float]
    monitor: str | None = None
    """The value by which the framework ranks."""
    goal: str | None = None
    """min or max. None beside a `monitor` means that the framework called this one its best so far."""


class Save(BaseModel):
    """A whole checkpoint or model, on the cluster or in the store."""

    name: str
    """What to load, inside its area: a file, a folder or a prefix."""
    label: str
    """Identifies this version of it, and names its folder under checkpoints/ in the store."""
    area: str | None = None
    """The folder on the cluster, from the run's own. None for the first that is searched."""
    step: int | None = None
    epoch: int | None = None
    format: str
    bytes: int
    written_at: float
    order: Order = (0, 0)
    role: Role = "state"
    series: str | None = None
    wanted: bool = True
    """It is where and what the model says that its checkpoints are."""
    score: Score | None = None
    pointer: tuple[str, str] | None = None
    aliases: tuple[tuple[str, str], ...] = ()

    @model_validator(mode="after")
    def _order_by_time_if_unknown(self) -> "Save":
        if self.order == (0, 0):
            self.order = (0, self.written_at)
        return self

    @property
    def position(self) -> tuple[int, int] | None:
        """Its epoch and step, where the user's pattern or the framework's pointer confirms them."""
        is_confirmed = self.format == "own" or self.pointer
        return (self.epoch or 0, self.step) if is_confirmed and self.step is not None else None


class Stored(Save):
    """A save that is in the store, verified."""

    path: str
    """What to load."""
    directory: str
    """The folder that the names in `files` start from."""
    files: dict[str, str]
    base: str
    """`directory`, inside the folder of its label."""


S = TypeVar("S", bound=Save)


class Choice(NamedTuple, Generic[S]):
    points: list[S]
    """The resume points, oldest first."""
    result: S | None

    @property
    def newest(self) -> S | None:
        return self.points[-1] if self.points else None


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


def choose(saves: Sequence[S], goal: Goal) -> Choice[S]:
    ordered = current(saves)
    if not (points := resume_points(ordered)):
        return Choice([], None)
    ours = [save for save in ordered if not _is_of_an_earlier_stage(save, points)]
    best, final = _named_best(ours, goal), _final(ours, points)
    # Where nothing records the best model's score, a metric's last value belongs to the final one.
    by_name = (final or best) if goal and goal[1].use != "best" else (best or final)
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


def _recorded_best(ordered: list[S], goal: Goal) -> S | None:
    def ranking(save: S) -> tuple[str, str | None] | None:
        if save.score and save.score.monitor:
            return save.score.monitor, save.score.goal
        keys = [key for key in save.score.values if names_metric(key, *goal)] if goal and save.score else []
        return (max(keys, key=len), goal[1].goal) if goal and keys else None

    ranked = [(save, found) for save in ordered if (found := ranking(save))]
    if not ranked:
        return None
    last, (monitor, direction) = ([pair for pair in ranked if goal and names_metric(pair[1][0], *goal)] or ranked)[-1]
    if not direction:
        return last
    rivals = [save for save, found in ranked if found == (monitor, direction)]
    pick = min if direction == "min" else max
    return pick(rivals, key=lambda save: save.score.values[monitor] if save.score else 0)


def _words(text: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def names_metric(key: str, name: str, metric: Metric) -> bool:
    """Whether a framework's name for a score appears in a metric's name, key or pattern."""
    return any(_words(key) in _words(text or "") for text in (name, metric.key, metric.pattern))


def _named_best(ordered: list[S], goal: Goal) -> S | None:
    """Of best_loss.pt and best_acc.pt, the one that the goal names."""
    bests = [save for save in ordered if save.role == "best"]
    word = _words(goal[0]).split()[-1][:3] if goal and _words(goal[0]).strip() else None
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
