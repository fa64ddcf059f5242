"""Reads YAML into dicts, lists and text that record their file and line.

Scalars stay text, and the field that receives one decides its type. That is why `1.10` survives in `env` and
`12:00:00` is a duration, not a number in base 60.
"""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainflow.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_VALUES = 100_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)")
_NUMBER = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")

KeyPath = tuple[str | int, ...]


class Place(NamedTuple):
    file: Path
    line: int = 0

    def __str__(self) -> str:
        shown = str(self.file).removeprefix(f"{os.getcwd()}/")
        return f"{shown}:{self.line}" if self.line else shown


class Plain(str):
    """A scalar written without quotes, which may therefore mean a number or a truth value."""


class Table(dict[str, Any]):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, Place] = {}

    def put(self, key: str, value: Any, place: Place | None) -> None:
        self[key] = value
        if place:
            self.places[key] = place


class Items(list[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[int, Place] = {}

    def add(self, value: Any, place: Place | None) -> None:
        if place:
            self.places[len(self)] = place
        self.append(value)


def place_of(container: Any, key: str | int) -> Place | None:
    place: Place | None = getattr(container, "places", {}).get(key)
    return place


def locate(root: Any, path: Sequence[str | int], fallback: Place) -> Place:
    """The file and line of `path`, or of its nearest parent that is in the file."""
    for key in path:
        place = place_of(root, key)
        if not place or (isinstance(root, dict) and key not in root):
            break
        fallback, root = place, root[key]
    return fallback


def merge(base: Any, over: Any) -> Any:
    """Mappings merge; lists and scalars replace."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    merged = Table()
    for key in {**base, **over}:
        if key in over:
            merged.put(key, merge(base.get(key), over[key]), place_of(over, key) or place_of(base, key))
        else:
            merged.put(key, base[key], place_of(base, key))
    return merged


def rewrite(value: Any, path: KeyPath, change: Callable[[KeyPath, str], Any]) -> Any:
    """A copy of `value` with `change` applied to each piece of text."""
    if isinstance(value, dict):
        table = Table()
        for key, item in value.items():
            table.put(key, rewrite(item, (*path, key), change), place_of(value, key))
        return table
    if isinstance(value, list | tuple):
        items = Items()
        for index, item in enumerate(value):
            items.add(rewrite(item, (*path, index), change), place_of(value, index))
        return items
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return change(path, value) if isinstance(value, str) else value


def typed(value: Any) -> Any:
    """Types a value that has no declared type. Numbers and true/false are read as in YAML 1.2."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _INTEGER.fullmatch(value) and len(value) < 100:
        return int(value)
    return float(value) if _NUMBER.fullmatch(value) else str(value)


def _read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{Place(path)}: cannot read the file: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{Place(path)}: the file is over {limit >> 20} MiB; is it the right one?")
    return data


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A small UTF-8 file, with or without a BOM, and with any kind of line ending."""
    try:
        return io.TextIOWrapper(io.BytesIO(_read_bytes(path, limit)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{Place(path, line)}: this is not UTF-8 text; save the file as UTF-8") from None


def parse(data: bytes, path: Path, problems: list[str]) -> list[Any]:
    """Every non-empty document. PyYAML decodes `data`. Mistakes that leave the rest readable go to `problems`."""
    try:
        return _Builder(data, path, problems).documents()
    except yaml.MarkedYAMLError as error:
        raise ConfigError(*problems, _syntax_problem(error, data, path)) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{Place(path, line)}: {error.reason}; save the file as plain UTF-8 text") from None


def load(path: Path, problems: list[str]) -> Table:
    documents = parse(_read_bytes(path), path, problems)
    if len(documents) > 1:
        raise ConfigError(f"{Place(path, 1)}: the file holds {len(documents)} documents; give each its own file")
    if documents and not isinstance(documents[0], Table):
        raise ConfigError(f"{Place(path, 1)}: expected 'key: value' lines, with a space after each colon")
    return documents[0] if documents else Table()


def _syntax_problem(error: yaml.MarkedYAMLError, data: bytes, path: Path) -> str:
    unclosed = error.context_mark and any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if unclosed else error.problem_mark
    text = data.decode("utf-8-sig", "replace")  # Only to choose the cure.
    lines = re.split(r"\r\n?|\n", text)
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if "nesting" in (error.problem or ""):  # PyYAML may reach its own depth limit before MAX_DEPTH.
        return f"{Place(path, number + 1)}: nested more than {MAX_DEPTH} deep; flatten it"
    if ":\xa0" in text:
        cure = "a non-breaking space follows a colon; retype it as an ordinary space"
    elif line.startswith("```"):
        cure = "remove the Markdown fence around the text"
    elif re.match(r" *[\t\xa0]", line):
        cure = "indent with ordinary spaces"
    elif "{{" in line or "{%" in line or line.count(": ") > 1:
        cure = "put the whole value in quotes, or on its own line after '>-'"
    elif "escape" in (error.problem or ""):
        cure = "use single quotes around text with backslashes"
    else:
        cure = "check the indentation, quotes and brackets"
    return f"{Place(path, number + 1)}: not valid YAML ({error.problem}); {cure}"


class _Builder:
    """Builds from the event stream, so that depth and size are bounded before anything is expanded."""

    def __init__(self, data: bytes, path: Path, problems: list[str]) -> None:
        self.events: Iterator[yaml.Event] = yaml.parse(data, _Loader)
        self.path = path
        self.problems = problems
        self.anchors: dict[str | None, tuple[Any, int, int]] = {}
        self.values = 0
        self.deepest = 0

    def documents(self) -> list[Any]:
        found = [self.build(event, 1) for event in self.events if isinstance(event, yaml.NodeEvent)]
        return [document for document in found if document != ""]

    def place(self, event: yaml.Event) -> Place:
        return Place(self.path, event.start_mark.line + 1 if event.start_mark else 0)

    def count(self, event: yaml.Event, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{self.place(event)}: nested more than {MAX_DEPTH} deep; flatten it")
        if self.values > MAX_VALUES:
            raise ConfigError(f"{self.place(event)}: the file expands to over {MAX_VALUES:,} values; use fewer aliases")

    def build(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cure = "put text that starts with '*' in quotes"
                raise ConfigError(f"{self.place(event)}: '*{event.anchor}' names no finished anchor above it; {cure}")
            value, values, height = self.anchors[event.anchor]
            self.count(event, values, depth + height)
            return value
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|map|seq)", event.tag):
            self.problems.append(f"{self.place(event)}: tags such as '{event.tag}' are not read; remove or quote it")
        before, outer, self.deepest = self.values, self.deepest, 0
        if isinstance(event, yaml.ScalarEvent):
            self.count(event, 1 + len(event.value) // 100, depth - 1)
            value = event.value if event.style or (event.tag or "").endswith(":str") else Plain(event.value)
        else:
            self.count(event, 1, depth)
            value = self.table(depth) if isinstance(event, yaml.MappingStartEvent) else self.items(depth)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.values - before, self.deepest - depth)
        self.deepest = max(self.deepest, outer)
        return value

    def items(self, depth: int) -> Items:
        items = Items()
        for event in takewhile(lambda event: not isinstance(event, yaml.SequenceEndEvent), self.events):
            items.add(self.build(event, depth + 1), self.place(event))
        return items

    def table(self, depth: int) -> Table:
        table = Table()
        inherited: list[Any] = []
        for event in takewhile(lambda event: not isinstance(event, yaml.MappingEndEvent), self.events):
            place = self.place(event)
            key, value = self.build(event, depth + 1), self.build(next(self.events), depth + 1)
            if not isinstance(key, str):
                name = next(iter(key), "")
                problem = f"{place}: '{{{{ {name} }}}}' is an unfilled placeholder; fill it in, or quote the template"
                raise ConfigError(*self.problems, problem)
            if key == "<<" and isinstance(key, Plain):
                inherited += value if isinstance(value, list) else [value]
                if not all(isinstance(source, Table) for source in inherited):
                    raise ConfigError(f"{place}: '<<' takes a mapping or a list of mappings")
            elif key in table:
                self.problems.append(f"{place}: '{key}' is repeated (first on line {table.places[key].line}); keep one")
            else:
                table.put(str(key), None if isinstance(value, Plain) and value in _NULLS else value, place)
        for source in inherited:
            for key in source:
                if key not in table:
                    table.put(key, source[key], source.places[key])
        return table
