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
    path: Line | None = None
    keep: Count = 1
    collect_every: Period | None = None
    pattern: Annotated[Line, checked(_check_layout)] | None = None
    complete_when: Lines = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pattern and self.format != "auto":
            raise ValueError("give 'format' or 'pattern', not both")
        if self.complete_when and not self.pattern:
            raise ValueError("'complete_when' needs a 'pattern', such as \"step-{step}\"")
        return self


class Collect(Section):
    max_size: Size = 10 << 30
    ignore: Lines = ()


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
    file: Line | None = None
    key: Line | None = None
    goal: Literal["min", "max"] | None = None
    use: Literal["last", "best"] | None = None
    allow_nan: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.pattern) == bool(self.file):
            raise ValueError("give either 'pattern' or 'file'")
        if self.use == "best" and not self.goal:
            raise ValueError("'use: best' must know which way is better; add 'goal: min' or 'goal: max'")
        return self


class Promote(Section):
    short = "metric"

    metric: Line
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    approval: bool = False


class StoreAddress(Section):
    short = "url"

    url: Annotated[Line, matching(r"(s3://[^/]+.*|file://.+|(?!.*://).*)", "a store is a folder or an s3:// address")]
    connection: Line | None = None
