"""The keys of a model file."""

import signal
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from trainflow.spec.keys.fields import (
    Command,
    Count,
    Duration,
    Environment,
    Line,
    Lines,
    Name,
    NoNulls,
    OneOrMany,
    Period,
    Section,
    Text,
    matching,
)
from trainflow.spec.keys.inputs import Code, Dataset, Secret
from trainflow.spec.keys.launcher import AnyLauncher
from trainflow.spec.keys.params import Param
from trainflow.spec.keys.resources import KubernetesOptions, Manifest, Resources, SlurmOptions
from trainflow.spec.keys.results import Checkpoints, Collect, Metric, Promote, StoreAddress
from trainflow.spec.keys.schedule import Schedule


def _signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"a program cannot catch '{name}'; name a signal such as TERM, INT or USR1")
    return name


class Recovery(Section):
    restarts: Annotated[int, Field(ge=0)] = 3
    max_attempts: Count = 100
    stall_timeout: Period | None = None
    signal: Annotated[Line, AfterValidator(_signal)] = "SIGTERM"
    grace: Duration = 30
    start_timeout: Period = 600
    lease: Annotated[Duration, Field(ge=5)] = 60


class Notifier(Section):
    short = "notifier"

    notifier: Annotated[Line, matching(r"\w+(\.\w+)+", "give the notifier's class, as in package.module.Class")]
    args: Manifest = Field(default_factory=dict)


class AirflowOptions(Section):
    tags: Annotated[tuple[Annotated[Line, Field(max_length=100)], ...], OneOrMany] = ()
    owner: Line = "trainflow"
    pool: Line | None = None
    queue: Line | None = None
    max_active_runs: Count = 1
    retries: Annotated[int, Field(ge=0)] = 3
    deferrable: bool = True
    execution_timeout: Period | None = None
    dagrun_timeout: Period | None = None
    notify: Annotated[tuple[Notifier, ...], OneOrMany] = ()


class Model(Section):
    description: Text = ""
    cluster: Line = "local"
    schedule: Schedule | None = None
    params: dict[Name, Param] = Field(default_factory=dict)
    code: Code | None = None
    data: Annotated[dict[Name, Dataset], NoNulls] = Field(default_factory=dict)
    resources: Resources = Field(default_factory=lambda: Resources())
    launcher: AnyLauncher = Field(default="ranks", validate_default=True)
    image: Line | None = None
    workdir: Line | None = None
    setup: Lines = ()
    env: Environment = Field(default_factory=dict)
    secrets: Annotated[dict[Name, Secret], NoNulls] = Field(default_factory=dict)
    command: Command
    start_from: Annotated[Line | None, BeforeValidator(lambda value: None if value in ("", "none") else value)] = None
    checkpoints: Checkpoints | None = None
    outputs: Lines = ()
    collect: Collect = Field(default_factory=lambda: Collect())
    metrics: Annotated[dict[Line, Metric], NoNulls] = Field(default_factory=dict)
    promote: Promote | None = None
    recovery: Recovery = Field(default_factory=lambda: Recovery())
    store: StoreAddress | None = None
    slurm: SlurmOptions = Field(default_factory=dict)
    kubernetes: KubernetesOptions = Field(default_factory=lambda: KubernetesOptions())
    airflow: AirflowOptions = Field(default_factory=lambda: AirflowOptions())

    @property
    def nodes(self) -> int:
        return self.resources.nodes or 1

    @property
    def processes_per_node(self) -> int:
        return self.resources.processes_per_node or self.launcher.default_processes(self.resources)

    @property
    def goal(self) -> tuple[str, Metric] | None:
        """The metric that the model is judged by: the one that promotes it, or else the first with a goal."""
        names = [self.promote.metric] if self.promote else self.metrics
        return next(((name, self.metrics[name]) for name in names if self.metrics[name].goal), None)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node
