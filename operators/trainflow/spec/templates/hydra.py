"""Writes values as Hydra's overrides spell them. YAML reads such a list or mapping too. Pure."""

import re
from collections.abc import Mapping
from typing import Any

from trainflow.spec.keys.dotted import leaves
from trainflow.spec.keys.fields import as_text

_PLAIN = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)


class Group(dict[str, Any]):
    """A mapping of params, as a template writes it."""

    def __str__(self) -> str:
        return spelled(self)


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spelled, value))}]"
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        # Hydra reads a backslash as an escape only before a quote.
        return '"' + re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + ('\\"' if match[2] else ""), value) + '"'
    return "null" if value is None else as_text(value)


def overrides(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One argument for each value, such as trainer.steps=3."""
    if not isinstance(values, dict):
        raise TypeError(f"'overrides' takes params or a group of them, not '{values}'")
    return [f"{prefix}{name}={spelled(value)}" for name, _, value in leaves(values)]
