"""The configuration of one run. `prepare` saves it in the run's record, and every later step reads that copy."""

import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.fields import Section
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.results import StoreAddress
from trainflow.spec.rank_table import RankTable


def home() -> Path:
    return Path(os.environ.get("TRAINFLOW_HOME") or "~/.trainflow").expanduser().absolute()


def default_store() -> StoreAddress:
    return StoreAddress(url=str(home() / "store"))


class RunStamp(NamedTuple):
    """A run's id and date. Templates see it as `run`."""

    id: str
    date: str

    @classmethod
    def new(cls, model: str) -> "RunStamp":
        """A new id that is unique, sorts by time, and is valid as a path and in any Slurm or Kubernetes name."""
        now = datetime.now(UTC)
        slug = re.sub(r"[^a-z0-9]+", "-", model.lower()).lstrip("-0123456789")[:24].rstrip("-") or "run"
        return cls(f"{slug}-{now:%Y%m%d-%H%M%S}-{now.microsecond // 3907:02x}{secrets.token_hex(3)}", f"{now:%Y-%m-%d}")


def time_part(run_id: str) -> str:
    """The end of a run's id, which starts with its creation time. It sorts runs of different models."""
    return run_id[-24:]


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

    @property
    def store(self) -> StoreAddress:
        return self.model.store or default_store()

    def where(self, key: str) -> str:
        return f"{self.places.get(key) or self.places.get('', self.name)}: {key}"
