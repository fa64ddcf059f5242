"""The model file that an importer builds: its keys, the source line of each, and notes for the user."""

import os
import re
from pathlib import Path
from typing import Any

from trainflow.errors import ConfigError
from trainflow.importers.writing import write_model
from trainflow.runs import preflight
from trainflow.spec.document import Place, Table
from trainflow.spec.keys.params import RESERVED
from trainflow.spec.loading.project import ModelFile, Project

SECRET_NAME = r"(?:\w+_)?(?:PASSWORD|PASSWD|SECRET|TOKEN|(?:API|ACCESS|SECRET)_?KEY)"
"""Variables whose value should not be written in a model file."""

# Matches from a `{{` or `{%` to the line's last `}}` or `%}`. A final `{` would merge with a placeholder after it.
_LOOKS_LIKE_TEMPLATE = re.compile(r"\{+[{%](?:.*[%}]\})?|\{\Z")


def literal(text: str) -> str:
    """A template that renders as exactly `text`."""

    def protect(match: re.Match[str]) -> str:
        inside = re.sub(r"\{(?=%[-+]?\s*endraw)", "{{% endraw %}{% raw %}", match[0])
        return f"{{% raw %}}{inside}{{% endraw %}}"

    return _LOOKS_LIKE_TEMPLATE.sub(protect, text)


def identifier(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).lstrip("_0123456789").rstrip("_") or "value"


class Draft:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.cluster_type = ""
        self.keys = Table()
        self.comments: dict[str, str] = {}
        self._notes: list[tuple[int, str]] = []

    def set(self, key: str, value: Any, line: int = 0, comment: str = "") -> None:
        """Give a value to a dotted key, such as `resources.nodes`. None and empty collections are left out."""
        if value is None or value in ({}, []):
            return
        *parents, last = key.split(".")
        table, place = self.keys, Place(self.source, line or 1)
        for parent in parents:
            if parent not in table:
                table.put(parent, Table(), place)
            table = table[parent]
        table.put(last, value, place)
        if comment:
            self.comments[key] = comment

    def param(self, name: str, description: str, **keys: Any) -> str:
        """Declare a param, which is required unless it is given a default. Returns its placeholder."""
        name = identifier(name)
        name += "_value" if name in RESERVED else ""
        if name not in self.keys.get("params", ()):
            self.set(f"params.{name}", {**keys, "description": description})
        return f"{{{{ params.{name} }}}}"

    def unfilled(self, name: str, shown: str, line: int, **keys: Any) -> str:
        """Turn a placeholder that nobody filled in into a required param."""
        template = self.param(name, f"Was {shown} in {self.source.name}", **keys)
        name = template.strip("{ }").removeprefix("params.")
        self.note(line, f"{shown} is unfilled, and is now a required param; give it as -p {name}=...")
        return template

    def note(self, line: int, text: str) -> None:
        """Line 0 stands for the whole file."""
        self._notes.append((line, text))

    def error(self, line: int, text: str) -> ConfigError:
        return ConfigError(f"{Place(self.source, line)}: {text}")

    def finish(self) -> tuple[str, list[str]]:
        # Checked as any model is, but a problem is reported at the line of the source that led to it.
        preflight.check(ModelFile(Project(os.devnull), "imported", self.source, self.keys, ()).preview())
        cure = f"run it with --cluster NAME, or add 'cluster: NAME' (one of type {self.cluster_type})"
        model = write_model(f"Names no cluster: {cure}.", self.keys, self.comments)
        notes = sorted(dict.fromkeys(self._notes), key=lambda note: (not note[0], note[0]))
        return model, [f"line {line}: {text}" if line else text for line, text in notes]
