"""Typed run options: what the trigger form offers, and what `-p` and `--conf` may set."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError, model_validator

from trainflow.errors import ConfigError, suggest
from trainflow.spec.document import Plain, typed
from trainflow.spec.keys.fields import Section, Text, as_text, without_nulls

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALIASES = {python.__name__: name for python, name in _TYPES.items()}
_EXPECTED = {"boolean": "true or false", "integer": "a whole number", "number": "a number", "array": "a list"}


class Param(Section):
    type: Literal["string", "integer", "number", "boolean", "array"] = "string"
    """The value's type. If left out, it follows from `default` or `enum`."""
    default: Any = None
    """The value when a run gives none. A param without a default is required."""
    description: Text = ""
    """Help text, shown in Airflow's trigger form."""
    minimum: float | None = None
    """The lowest number allowed."""
    maximum: float | None = None
    """The highest number allowed."""
    enum: list[Any] | None = None
    """The only values allowed."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        keys = dict(without_nulls(value if isinstance(value, dict) else {"default": value}))
        choices = keys["enum"] if isinstance(keys.get("enum"), list) else []
        examples = [typed(item) for item in (keys.get("default"), *choices) if item is not None]
        if not examples and ("minimum" in keys or "maximum" in keys):
            examples = [0.0]
        kinds = {_TYPES.get(type(example), "string") for example in examples}
        inferred = "number" if kinds == {"integer", "number"} else kinds.pop() if len(kinds) == 1 else "string"
        kind = str(keys.get("type", inferred))
        keys["type"] = kind = _ALIASES.get(kind, kind)
        if kind in _TYPES.values():
            if choices:
                keys["enum"] = [_convert(choice, kind) for choice in choices]
            if "default" in keys:
                keys["default"] = _convert(keys["default"], kind)
        return keys

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in ("integer", "number") and (self.minimum, self.maximum) != (None, None):
            raise ValueError(f"a {self.type} has no minimum or maximum; set 'type: number'")
        if not self.required:
            self.accept(self.default)
        return self

    @property
    def required(self) -> bool:
        return self.default is None

    def accept(self, given: Any) -> Any:
        value = _convert(given, self.type)
        if self.enum is not None and value not in self.enum:
            raise ValueError(f"'{given}' is not allowed; {suggest(str(given), map(as_text, self.enum))}")
        if self.minimum is not None and value < self.minimum:
            raise ValueError(f"{given} is below the minimum, {self.minimum:g}")
        if self.maximum is not None and value > self.maximum:
            raise ValueError(f"{given} is above the maximum, {self.maximum:g}")
        return value

    def example(self, name: str) -> Any:
        """A value to validate the model's file with when the param was not given."""
        if not self.required:
            return self.default
        if self.enum:
            return self.enum[0]
        number = 1 if self.minimum is None else self.minimum
        examples = {"string": f"<{name}>", "integer": math.ceil(number), "number": number, "boolean": True, "array": []}
        return examples[self.type]


RESERVED = {
    "cluster": Param.model_construct(type="string", description="Where to train"),
    "nodes": Param.model_construct(type="integer", minimum=1, description="How many nodes; empty for the file's"),
    "processes_per_node": Param.model_construct(
        type="integer", minimum=1, description="How many ranks on each node; empty for the file's"
    ),
    "start_from": Param.model_construct(type="string", description="A warm start: latest, best, none or a run's id"),
}


def bind(declared: Mapping[str, Param], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Every declared param's value, and each reserved one that was given."""
    known = {**declared, **RESERVED}
    problems = [f"{where}: unknown param '{name}'; {suggest(name, known)}" for name in given if name not in known]
    values = {}
    for name, param in known.items():
        value = given.get(name)
        if value is not None and not (name in RESERVED and value == ""):
            try:
                values[name] = param.accept(value)
            except ValueError as error:
                problems.append(f"{where}: param '{name}': {error}")
        elif not param.required:
            values[name] = param.default
        elif name not in RESERVED:
            about = f" ({param.description})" if param.description else ""
            problems.append(f"{where}: param '{name}' is required{about}; give it in the form, or as -p {name}=...")
    if problems:
        raise ConfigError(*problems)
    return values


def _convert(given: Any, kind: str) -> Any:
    if kind == "string":
        if isinstance(given, dict | list) or "\0" in as_text(given):
            raise ValueError(f"expected text, not {given!r}")
        return as_text(given)
    value = typed(Plain(given.strip()) if isinstance(given, str) else given)
    with contextlib.suppress(ValidationError, json.JSONDecodeError):
        if kind == "boolean":
            return value if isinstance(value, bool) else TypeAdapter(bool).validate_python(value)
        if kind == "array" and isinstance(value, str):
            value = json.loads(value)
    if kind == "array" and isinstance(value, list):
        return value
    if type(value) in (int, float) and math.isfinite(value):
        if kind == "number":
            return value
        if kind == "integer" and value == int(value):
            return int(value)
    raise ValueError(f"expected {_EXPECTED[kind]}, not '{given}'")
