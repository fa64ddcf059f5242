"""Nested mappings as dotted names and back: {trainer: {steps: 3}} is trainer.steps. Pure."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(
    mapping: Mapping[str, Any], is_group: Callable[[str, Any], object] = lambda name, value: True, prefix: str = ""
) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Each value with its dotted name and its path. A mapping that is empty or not `is_group` is one value."""
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value and is_group(name, value):
            for inner, path, leaf in leaves(value, is_group, f"{name}."):
                yield inner, (key, *path), leaf
        else:
            yield name, (key,), value


def nested(flat: Mapping[str, Any], start: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`start` with the dotted names set in it. Where `a` and `a.b` both have a value, the longer name stays."""
    tree = dict(start or {})
    for name in sorted(flat, key=lambda name: name.count(".")):
        *groups, last = name.split(".")
        inner = tree
        for group in groups:
            inner[group] = dict(inner[group]) if isinstance(inner.get(group), dict) else {}
            inner = inner[group]
        inner[last] = flat[name]
    return tree


def under(flat: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name.removeprefix(f"{group}."): value for name, value in flat.items() if name.startswith(f"{group}.")}
