"""Writes a model file as a person would: keys in the manual's order, short mappings on one line, scripts as blocks.

PyYAML's emitter cannot do this: one tab or trailing space turns a whole script into a quoted line of escapes.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from trainflow.spec.document import Plain, typed
from trainflow.spec.keys.fields import as_text
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.resources import KubernetesOptions

WIDTH = 100

_ORDER = {
    "": list(Model.model_fields),
    "resources": ["nodes", "processes_per_node", "accelerators", "cpus_per_process", "memory", "time_limit"],
    "launcher": list(Launcher.known_keys()),
    "kubernetes": list(KubernetesOptions.model_fields),
}
_NEEDS_NO_QUOTES = re.compile(r"(?:[\w/$]|[-.]+\w)(?:[^\s:#]|:(?=\S)| (?=[^\s#]))*")
_SPECIAL_IN_BRACKETS = re.compile(r"[][{},?]")
_STRING = "tag:yaml.org,2002:str"


def write_model(heading: str, keys: Mapping[str, Any], comments: Mapping[str, str]) -> str:
    """`comments` go beside their dotted keys."""
    return "".join(f"{line}\n" for line in (f"# {heading}", *_mapping(keys, "", 0, comments)))


def _mapping(keys: Mapping[str, Any], path: str, indent: int, comments: Mapping[str, str]) -> Iterator[str]:
    for key in sorted(keys, key=_ORDER[path].index) if path in _ORDER else keys:
        yield from _entry(f"{' ' * indent}{_scalar(key)}:", keys[key], f"{path}.{key}".lstrip("."), indent, comments)


def _entry(head: str, value: Any, path: str, indent: int, comments: Mapping[str, str]) -> Iterator[str]:
    """The lines of one value, which follows `head`: a key and its colon, or a dash."""
    inner = " " * (indent + 2)
    comment = "".join(char if char.isprintable() else " " for char in comments.get(path, ""))
    remark = f"  # {comment}" if comment else ""
    block = _block(value, WIDTH - len(head) - 1, WIDTH - len(inner)) if isinstance(value, str) else None
    if block:
        yield f"{head} {block[0]}{remark}"
        yield from (inner + line if line else "" for line in block[1:])
    elif not (value and isinstance(value, dict | list)):
        yield f"{head} {_scalar(value)}{remark}"
    elif indent and len(f"{head} {_inline(value)}") <= WIDTH:
        yield f"{head} {_inline(value)}"
    elif isinstance(value, list):
        yield head
        for item in value:
            yield from _entry(f"{inner}-", item, f"{path}.-", indent + 2, comments)
    else:
        first, *rest = _mapping(value, path, indent + 2, comments)
        yield from ([f"{head} {first.lstrip()}"] if head.endswith("-") else [head, first])
        yield from rest


def _block(text: str, room: int, width: int) -> list[str] | None:
    """A block scalar's header and lines, if `text` is easier to read that way and would read back unchanged."""
    if not text.strip() or not re.sub(r"[\t\n]", "", text).isprintable():
        return None
    if "\n" in text:
        chomping = "+" if text.endswith("\n\n") else "" if text.endswith("\n") else "-"
        return [f"|{'2' if text[0].isspace() else ''}{chomping}", *text.removesuffix("\n").split("\n")]
    if len(text) <= room or text != text.strip():
        return None
    # YAML turns each line break into one space, so lines are broken only at single spaces.
    first, *words = re.split(r"(?<=\S) (?=\S)", text)
    lines = [first]
    for word in words:
        if len(lines[-1]) + len(word) < width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [">-", *lines]


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return _quoted(value) if isinstance(value, str) and _SPECIAL_IN_BRACKETS.search(value) else _scalar(value)


def _scalar(value: Any) -> str:
    if not isinstance(value, str):
        return "null" if value is None else _inline(value) if isinstance(value, dict | list) else as_text(value)
    bare = value.isprintable() and _NEEDS_NO_QUOTES.fullmatch(value)
    # Text that had no quotes in the source gets none. Other text is quoted if it would read as another type.
    return value if bare and (isinstance(value, Plain) or _reads_as_text(value)) else _quoted(value)


def _reads_as_text(text: str) -> bool:
    resolved = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    return resolved == _STRING and isinstance(typed(Plain(text)), str) and text.lower() not in ("yes", "no")


def _quoted(text: str) -> str:
    style = "'" if text.isprintable() and re.search(r'["\\]', text) else '"'
    return yaml.safe_dump(str(text), default_style=style, allow_unicode=True, width=sys.maxsize).rstrip("\n")
