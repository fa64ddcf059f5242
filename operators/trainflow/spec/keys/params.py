"""Typed run options: what the trigger form offers, and what `-p` and `--conf` may set."""

import contextlib
import difflib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError, model_validator

from trainflow.errors import ConfigError, suggest
from trainflow.spec.document import Plain, parse, typed
from trainflow.spec.keys.dotted import leaves, nested, under
from trainflow.spec.keys.fields import Section, Text, as_text, without_nulls

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALIASES = {python.__name__: name for python, name in _TYPES.items()}
_EXPECTED = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "array": "a list",
    "object": "a mapping",
}
# Hydra needs no space after a key's colon, and YAML does.
_TIGHT_KEY = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|([{,]\s*\w+:)(?!//)""")
ARGUMENTS = "--"
"""The param that holds a run's extra arguments. No model can declare this name."""
RESUME, RERUN = "--resume", "--rerun"
"""The params that name an earlier run to go on from, or to repeat."""


class Param(Section):
    type: Literal["string", "integer", "number", "boolean", "array", "object", "any"] = "string"
    """The value's type. If left out, it follows from `default` or `enum`. any is read as YAML, and may be null."""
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
        if kind in (*_TYPES.values(), "any"):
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
        return self.default is None and self.type != "any"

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
        examples = {"string": f"<{name}>", "integer": math.ceil(number), "number": number, "boolean": True}
        return {**examples, "array": [], "object": {}}[self.type]


def is_group(written: Mapping[str, Any]) -> bool:
    """Whether a mapping under `params` holds further params, as in Hydra's files, and does not declare one."""
    kinds = [*_ALIASES, *_TYPES.values(), "any"]
    # A misspelt type or key must be reported, and not taken for a param.
    has_a_type = difflib.get_close_matches(str(written.get("type")), kinds, cutoff=0.8)
    others = [key for key in written if key != "type" and len(key) > 3]
    return not (has_a_type or any(difflib.get_close_matches(key, Param.model_fields, cutoff=0.8) for key in others))


RESERVED = {
    "cluster": Param.model_construct(type="string", description="Where to train"),
    "nodes": Param.model_construct(type="integer", minimum=1, description="How many nodes; empty for the file's"),
    "processes_per_node": Param.model_construct(
        type="integer", minimum=1, description="How many ranks on each node; empty for the file's"
    ),
    "start_from": Param.model_construct(type="string", description="A warm start: latest, best, none or a run's id"),
    ARGUMENTS: Param.model_construct(type="array", description="More arguments for the command, one on each line"),
    RESUME: Param.model_construct(type="string", description="The id of a run to go on from"),
    RERUN: Param.model_construct(type="string", description="The id of a run to repeat"),
}


def bind(declared: Mapping[str, Param], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Every declared param's value, and each reserved one that was given."""
    known = {**declared, **RESERVED}
    given, offered = _by_declared_name(known, given, where), known.keys() - {ARGUMENTS, RESUME, RERUN}
    problems = [f"{where}: unknown param '{name}'; {suggest(name, offered)}" for name in given if name not in known]
    values = {}
    for name, param in known.items():
        value = given.get(name)
        if (value is not None or (param.type == "any" and name in given)) and not (
            name in RESERVED and value in ("", [])
        ):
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


def _by_declared_name(known: Mapping[str, Param], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A mapping may be given for a group of params, and a dotted name for a value inside a param that is a mapping."""

    def has_members(name: str, value: Any) -> bool:
        return bool(under(known, name)) and not (name in known and known[name].type == "object")

    given = {name: _read(value) if name not in known and under(known, name) else value for name, value in given.items()}
    flat = {name: value for name, _, value in leaves(given, has_members)}
    for name in (name for name, param in known.items() if param.type == "object"):
        inner = {key: flat.pop(f"{name}.{key}") for key in under(flat, name) if f"{name}.{key}" not in known}
        try:
            if inner:
                start = _convert(flat.get(name) or known[name].default or {}, "object")
                flat[name] = nested({key: typed(_read(value)) for key, value in inner.items()}, start)
        except ValueError as error:
            raise ConfigError(f"{where}: param '{name}': {error}") from None
    return flat


def _read(given: Any) -> Any:
    """Text as JSON, or as YAML or Hydra write a value on one line."""
    if not isinstance(given, str) or not given.strip().startswith(("{", "[")):
        return Plain(given) if isinstance(given, str) else given
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(given)
    with contextlib.suppress(ConfigError):
        return parse(
            _TIGHT_KEY.sub(lambda match: match[0] + " " * bool(match[1]), given).encode(errors="replace"), Path(), []
        )[0]
    return given


def _convert(given: Any, kind: str) -> Any:
    if kind == "any":
        return None if given == "null" else typed(_read(given))
    if kind == "string":
        if isinstance(given, dict | list) or "\0" in as_text(given):
            raise ValueError(f"expected text, not {given!r}")
        return as_text(given)
    value = typed(Plain(given.strip()) if isinstance(given, str) else given)
    with contextlib.suppress(ValidationError):
        if kind == "boolean":
            return value if isinstance(value, bool) else TypeAdapter(bool).validate_python(value)
    if kind in ("array", "object") and _TYPES.get(type(value := typed(_read(value)))) == kind:
        return value
    if type(value) in (int, float) and math.isfinite(value):
        if kind == "number":
            return value
        if kind == "integer" and value == int(value):
            return int(value)
    raise ValueError(f"expected {_EXPECTED[kind]}, not '{given}'")
