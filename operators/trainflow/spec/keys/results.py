"""What comes out of a run, and where it goes: checkpoints, metrics, promotion and the store."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainflow.plugins import FORMATS
from trainflow.spec.keys.fields import Count, Line, Lines, Period, Section, Size, checked, matching, one_of

BUILT_IN_FORMATS = (
    "auto", "torch", "safetensors", "torch_distributed", "huggingface", "deepspeed", "megatron", "tensorflow",
    "mindspore", "oneflow", "orbax", "accelerate", "keras", "nemo",
)  # fmt: skip


def _check_layout(pattern: str) -> None:
    names = re.findall(r"\{([^}]*)\}", pattern)
    if set(names) - {"step", "rank"} or len(set(names)) < len(names):
        raise ValueError("a pattern may hold {step} and {rank}, once each, and '*'")


class Checkpoints(Section):
    short = "format"

    format: Annotated[Line, one_of(BUILT_IN_FORMATS, FORMATS)] = "auto"
    """The layout of the checkpoints. auto recognises every known layout."""
    path: Line | None = None
    """Where to look: an absolute path, or one inside output_dir or the working directory. The default is both."""
    keep: Count = 1
    """How many of the newest checkpoints to store."""
    collect_every: Period | None = None
    """Also copy the newest checkpoint to the store this often during training, such as 1h."""
    pattern: Annotated[Line, checked(_check_layout)] | None = None
    """The name of a checkpoint's file or folder in a layout of your own. It may hold {step}, {rank} and *."""
    complete_when: Lines = ()
    """With `pattern`: the files that show that a checkpoint is whole, such as done-{rank}."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pattern and self.format != "auto":
            raise ValueError("give 'format' or 'pattern', not both")
        if self.complete_when and not self.pattern:
            raise ValueError("'complete_when' needs a 'pattern', such as \"step-{step}\"")
        return self


class Collect(Section):
    max_size: Size = 10 << 30
    """The most to store besides checkpoints and `outputs`. The rest stays on the cluster. The default is 10Gi."""
    ignore: Lines = ()
    """Files that are not worth storing, as .gitignore patterns."""


def _check_metric_pattern(pattern: str) -> None:
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if compiled.groups - ("step" in compiled.groupindex) < 1:
        raise ValueError(r"put the number in brackets, as in 'loss = (\S+)'")


class Metric(Section):
    short = "pattern"

    pattern: Annotated[Line, checked(_check_metric_pattern)] | None = None
    """A regular expression for a line of output. Its first group is the value, and a group named step the step."""
    file: Line | None = None
    """A CSV, JSON or JSON Lines file: a path in output_dir, or the end of a path there or in the code's folder."""
    tensorboard: Line | None = None
    """The tag of a scalar in TensorBoard's event files, such as train/loss."""
    key: Line | None = None
    """The value's column or key, with dots for a nested one. The default is the metric's name."""
    goal: Literal["min", "max"] | None = None
    """Whether lower or higher is better."""
    use: Literal["last", "best"] | None = None
    """Which value counts for the run. The default is the result's if the framework records it, or else the last."""
    allow_nan: bool = False
    """Let the run succeed although this metric has a `goal` and ends as NaN or infinite."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.pattern, self.file, self.tensorboard))) > 1:
            raise ValueError("give only one of 'pattern', 'file' and 'tensorboard'")
        if self.tensorboard and self.key:
            raise ValueError("'tensorboard' names the value already; remove 'key'")
        if self.use == "best" and not self.goal:
            raise ValueError("'use: best' must know which way is better; add 'goal: min' or 'goal: max'")
        return self

    @property
    def label(self) -> str | None:
        """What the program calls it, if the model says."""
        return self.tensorboard or self.key

    @property
    def sign(self) -> int:
        """Multiplied by this, a lower value is a better one."""
        return -1 if self.goal == "max" else 1


class Promote(Section):
    short = "metric"

    metric: Line
    """The metric by which a run must beat the current best. It needs a `goal`."""
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """A value that the metric must also reach."""
    approval: bool = False
    """Ask a person in Airflow's UI before promoting."""


class StoreAddress(Section):
    short = "url"

    url: Annotated[Line, matching(r"(s3://[^/]+.*|file://.+|(?!.*://).*)", "a store is a folder or an s3:// address")]
    """A folder, relative to this file, or s3://bucket/prefix."""
    connection: Line | None = None
    """The id of the Airflow connection with the bucket's keys and endpoint."""
