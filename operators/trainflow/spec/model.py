"""The keys of a model file."""

import signal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from trainflow.spec.fields import (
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
from trainflow.spec.inputs import Code, Dataset, Secret
from trainflow.spec.params import Param
from trainflow.spec.placement import KubernetesOptions, Manifest, NodeResources, Resources, SlurmOptions
from trainflow.spec.results import Checkpoints, Collect, Metric, Promote, StoreAddress
from trainflow.spec.schedule import Schedule

_WORDS = TypeAdapter(tuple[Text, ...])


def _command(value: Any) -> str | tuple[str, ...]:
    words = _WORDS.validate_python(value if isinstance(value, list | tuple) else [value])
    if not words or not words[0].strip():
        raise ValueError("the command is empty")
    return words if isinstance(value, list | tuple) else words[0]


def _signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"a program cannot catch '{name}'; name a signal such as TERM, INT or USR1")
    return name


Command = Annotated[
    str | tuple[str, ...],
    PlainValidator(_command, json_schema_input_type=str | list[str]),
    PlainSerializer(lambda value: value),
]

_LAUNCHER_KEYS = {
    "ranks": (),
    "script": (),
    "torchrun": ("args", "program"),
    "msrun": ("args", "program"),
    "mpi": ("args", "program"),
    "ascend": ("rank_table", "hccn_conf", "rank_dir"),
    "nodes": ("hostfile_path", "worker_command", "worker_resources", "stop_workers", "ssh"),
}


class Launcher(Section):
    short = "type"

    type: Literal["ranks", "torchrun", "msrun", "mpi", "ascend", "nodes", "script"] = "ranks"
    args: tuple[Text, ...] = ()
    program: Line | None = None
    rank_table: Line | None = None
    hccn_conf: Line | None = None
    rank_dir: Annotated[Line, matching(r"[\w.-]*\{rank\}[\w.-]*", "give a folder name with {rank} in it")] | None = None
    hostfile_path: Line | None = None
    worker_command: Command | None = None
    worker_resources: NodeResources | None = None
    stop_workers: bool = False
    ssh: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in self:
            if value and key not in ("type", *_LAUNCHER_KEYS[self.type]):
                owners = " or ".join(name for name, keys in _LAUNCHER_KEYS.items() if key in keys)
                raise ValueError(f"'{key}' belongs to the {owners} launcher, not to {self.type}")
        return self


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
    launcher: Launcher = Field(default_factory=lambda: Launcher())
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
        devices = self.resources.devices
        return self.resources.processes_per_node or (
            devices.number if devices and self.launcher.type == "ascend" else 1
        )

    @property
    def goal(self) -> tuple[str, Metric] | None:
        """The metric that the model is judged by: the one that promotes it, or else the first with a goal."""
        names = [self.promote.metric] if self.promote else self.metrics
        return next(((name, self.metrics[name]) for name in names if self.metrics[name].goal), None)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node
