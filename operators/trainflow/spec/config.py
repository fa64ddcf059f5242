"""The configuration of one run. `prepare` saves it in the run's record, and every later step reads that copy."""

import os
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from trainflow.spec.keys.cluster import Cluster, Container
from trainflow.spec.keys.fields import Section
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.results import Metric, StoreAddress
from trainflow.spec.rank_table import RankTable

TRAIN, EVALUATE = "train", "evaluate"
SWEEP_SUFFIX = ".sweep"
"""After a model's name, the id of its sweep's DAG."""


def step_task(name: str) -> str:
    """The name by which a preprocessing step is known as a stage, and as a task."""
    return f"preprocess_{name}"


def home() -> Path:
    return Path(os.environ.get("TRAINFLOW_HOME") or "~/.trainflow").expanduser().absolute()


def default_store() -> StoreAddress:
    return StoreAddress(url=str(home() / "store"))


class RunStamp(NamedTuple):
    """A run's id and date. Templates see it as `run`."""

    id: str
    date: str

    @classmethod
    def new(cls, model: str, stage: str | None = None) -> "RunStamp":
        """A new id that is unique, sorts by time, and is valid as a path and in any Slurm or Kubernetes name."""
        now = datetime.now(UTC)
        slug = f"{_slug(model, 12)}--{_slug(stage, 10)}" if stage else _slug(model, 24)
        return cls(f"{slug}-{now:%Y%m%d-%H%M%S}-{now.microsecond // 3907:02x}{secrets.token_hex(3)}", f"{now:%Y-%m-%d}")


def _slug(name: str, length: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:length].rstrip("-") or "run"


def is_stage(run_id: str) -> bool:
    return "--" in run_id


def time_part(run_id: str) -> str:
    """The end of a run's id, which starts with its creation time. It sorts runs of different models."""
    return run_id[-24:]


class StageOf(Section):
    """What a configuration is for, if that is not training."""

    task: str
    run: RunStamp
    """The run that it is a stage of."""
    makes: str | None = None
    """The dataset that a preprocessing step makes. None for an evaluation."""


class Config(Section):
    name: str
    run: RunStamp
    params: dict[str, Any]
    model: Model
    cluster: Cluster
    rank_table: RankTable | None = None
    places: dict[str, str] = Field(default_factory=dict)
    """Where each key was written, so that an error found later can still name the line."""
    guessed: tuple[str, ...] = ()
    """In a preview, the params that were not given and so hold example values."""
    stages: dict[str, "Config"] = Field(default_factory=dict)
    """The configuration of each stage, by its task, in an order in which they can run."""
    stage: StageOf | None = None
    made: tuple[str, ...] = ()
    """The datasets that it is given from preprocessing steps."""
    clusters: tuple[str, ...] = ()
    """If the run may use several, all of them in order of preference."""
    others: dict[str, "Config"] = Field(default_factory=dict)
    """The configuration on each of those but this one."""

    @staticmethod
    def joined(configs: Iterable["Config"]) -> "Config":
        """The first, holding the others."""
        first, *others = configs
        return first.model_copy(update={"others": {other.model.cluster: other for other in others}})

    @property
    def on_each(self) -> list["Config"]:
        """This one and then the others, each alone."""
        return [self.model_copy(update={"others": {}}), *self.others.values()]

    def on(self, cluster: str) -> "Config":
        """The same run on another of its clusters. It stays as it is if that is not one of them."""
        return Config.joined(sorted(self.on_each, key=lambda config: config.model.cluster != cluster))

    @property
    def steps(self) -> list[str]:
        return [task for task, config in self.stages.items() if config.makes]

    @property
    def evaluations(self) -> list[str]:
        return [task for task, config in self.stages.items() if config.evaluates]

    @property
    def jobs(self) -> dict[str, "Config"]:
        """The configurations of the steps, of training and of the evaluation, by task and in that order."""
        return {task: self.stages.get(task, self) for task in (*self.steps, TRAIN, *self.evaluations)}

    @property
    def makes(self) -> str | None:
        return self.stage.makes if self.stage else None

    @property
    def evaluates(self) -> bool:
        return bool(self.stage and not self.stage.makes)

    @property
    def metrics(self) -> dict[str, Metric]:
        """Those of the evaluation and of training. Where both have a name, the evaluation's counts."""
        evaluated = {name: each for stage in self.stages.values() for name, each in stage.model.metrics.items()}
        return evaluated | {name: each for name, each in self.model.metrics.items() if name not in evaluated}

    @property
    def container(self) -> Container | None:
        """The cluster's, if the model's ranks run in one."""
        return self.cluster.container if self.model.image and not self.model.launcher.is_batch_script else None

    @property
    def store(self) -> StoreAddress:
        return self.model.store or default_store()

    @property
    def reference(self) -> dict[str, Any]:
        """That of its run, which may have no record yet."""
        return {"store": self.store.model_dump(), "model": self.name, "run_id": self.run.id}

    def where(self, key: str) -> str:
        return f"{self.places.get(key) or self.places.get('', self.name)}: {key}"
