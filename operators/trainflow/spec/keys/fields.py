"""The building blocks of model and cluster files: a strict section, and the types of its values."""

import re
from collections.abc import Callable, Collection
from itertools import chain
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    model_validator,
)
from pydantic.fields import FieldInfo

from trainflow.errors import suggest
from trainflow.plugins import Registry
from trainflow.spec.keys.units import format_duration, format_size, parse_duration, parse_size


class Section(BaseModel):
    """A mapping with fixed keys. A null value counts as a missing key, so an override can remove a key."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    short: ClassVar[str | None] = None
    """The key that a bare value stands for: `launcher: mpi` is `launcher: {type: mpi}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return without_nulls(value)
        return {cls.short: value} if cls.short and not isinstance(value, cls) else value

    @classmethod
    def known_keys(cls) -> dict[str, FieldInfo]:
        """The keys that an error message may suggest."""
        return cls.model_fields


def without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def as_text(value: Any) -> str:
    """The text that a program receives for a value."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return re.sub(r"e([-+])0(?=\d)", r"e\1", repr(value))
    return "" if value is None else str(value)


def _text(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("expected text, but YAML read a mapping; put text that holds ': ' or '{' in quotes")
    if isinstance(value, list | tuple):
        raise ValueError("expected text, but YAML read a list; put text that starts with '[' in quotes")
    if "\0" in as_text(value):
        raise ValueError("no program can be given a NUL character; remove it")
    return as_text(value)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def matching(pattern: str, cure: str) -> AfterValidator:
    def check(value: str) -> None:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} will not do; {cure}")

    return checked(check)


def checked(check: Callable[[Any], object]) -> AfterValidator:
    """Keep a value as written, once `check` accepts it."""

    def validate(value: Any) -> Any:
        check(value)
        return value

    return AfterValidator(validate)


def one_of(*groups: Collection[str] | Registry[Any]) -> GetPydanticSchema:
    """Like `Literal`, for a key to which plugins can add choices."""

    def check(value: str) -> None:
        if not any(value in group for group in groups):
            raise ValueError(f"unknown value '{value}'; {suggest(value, chain(*groups))}")

    return GetPydanticSchema(checked(check).__get_pydantic_core_schema__, lambda *_: {"enum": list(chain(*groups))})


OneOrMany = BeforeValidator(_listed)
NoNulls = BeforeValidator(without_nulls)

Text = Annotated[str, BeforeValidator(_text)]
Line = Annotated[Text, matching(r"[^\n\r]*\S[^\n\r]*", "give one line of text")]
Lines = Annotated[tuple[Text, ...], OneOrMany]
Name = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "use letters, digits and '_', and no digit first")]
ParamName = Annotated[
    str,
    matching(r"(?a)[A-Za-z_]\w*([./]\w+)*", "use letters, digits and '_', with '.' between parts, and no digit first"),
]
ClusterPath = Annotated[Line, matching(r"/.*", "give an absolute path on the cluster ('~' and '$' are not expanded)")]
Labels = Annotated[dict[str, Text], NoNulls]
Environment = Annotated[dict[Name, Text], NoNulls]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(format_size)]
Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
Period = Annotated[Duration, Field(gt=0)]

_WORDS = TypeAdapter(tuple[Text, ...])


def _command(value: Any) -> str | tuple[str, ...]:
    words = _WORDS.validate_python(_listed(value))
    if not words or not words[0].strip():
        raise ValueError("the command is empty")
    return words if isinstance(value, list | tuple) else words[0]


Command = Annotated[
    str | tuple[str, ...],
    PlainValidator(_command, json_schema_input_type=str | list[str]),
    PlainSerializer(lambda value: value),
]
