"""What the agent's inventory of checkpoints must know of a model, as plain data."""

from collections.abc import Sequence

from trainflow.agent.protocol.recovery import Goal, Search
from trainflow.artifacts.patterns import rules
from trainflow.spec.keys.model import Model


def search_for(model: Model, codes: Sequence[str] = ()) -> Search:
    search = Search(workdir=model.workdir or "", codes=codes, ignored=rules(model.collect.ignore))
    if not (keys := model.checkpoints):
        return search
    ranks = model.world_size if model.launcher.starts_every_rank else None
    return search._replace(
        format=keys.format, pattern=keys.pattern, complete_when=keys.complete_when, path=keys.path, world_size=ranks
    )


def goal_of(model: Model) -> Goal | None:
    if not model.goal:
        return None
    name, metric = model.goal
    return Goal(name, metric.goal, metric.use, metric.label, metric.pattern)
