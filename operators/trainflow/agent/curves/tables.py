"""Metrics in CSV, as Lightning and Keras log them, and in JSON: lines, one document, or Transformers' state."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
from typing import Any, BinaryIO, Iterator, Mapping

from trainflow.agent.curves.reader import LONGEST, STEPS, Reader
from trainflow.agent.curves.series import number

_MISSING = ("", "NA")
_DEEPEST = 3
_QUOTED_NUMBER = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?")
_HAS_STEPS = re.compile(rf'(#.*\n)*\s*([^\r\n]*[,;\t])? *"?({"|".join(STEPS)})"? *[,;\t\r\n]', re.IGNORECASE)


def step_of(entry: Mapping[str, Any]) -> Any:
    given = {key.lower(): value for key, value in entry.items() if value not in (None, "")}
    return next((given[key] for key in STEPS if key in given), None)


class Csv(Reader):
    def take(self, line: str, is_whole: bool) -> None:
        if not line.strip() or line.startswith("#"):
            return
        separator = self.notes.setdefault("separator", max(",;\t", key=line.count))
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            cells = []
        header = self.notes.setdefault("header", cells)
        if cells == header:
            return
        if len(cells) == len(header):
            self._add_row(dict(zip(header, cells)))
        elif is_whole:
            self.complain(f"line {self.notes['line']} has {len(cells)} cells under {len(header)} headings")

    def read(self, file: BinaryIO) -> None:
        """A file that was only found, and has no column of steps, is something else: predictions, or a plain log."""
        if self.is_named or _HAS_STEPS.match(os.pread(file.fileno(), 1 << 16, 0).decode("utf-8-sig", "replace")):
            super().read(file)

    def _add_row(self, row: dict[str, str]) -> None:
        step = step_of(row)
        for name, cell in row.items():
            if name and cell not in _MISSING and (self.wanted is not None or number(cell) is not None):
                self.add(name, step, cell)


class Json(Reader):
    @property
    def _is_a_document(self) -> bool:
        return self.path.lower().endswith(".json")

    def read(self, file: BinaryIO) -> None:
        if not (self.offset or self.notes) and not _is_json(file.readline(LONGEST)):
            self._read_whole(file)
        if not self.notes.get("whole"):
            file.seek(self.offset)
            super().read(file)

    def _read_whole(self, file: BinaryIO) -> None:
        """If that fails, it may still be JSON Lines with a bad first line."""
        self.notes["whole"] = is_large = os.fstat(file.fileno()).st_size > LONGEST
        file.seek(0)
        try:
            if is_large and self._is_a_document:
                raise ValueError(f"it is over {LONGEST >> 20} MiB")
            self.notes["whole"] = not is_large and self._add_document(json.load(file))
        except (ValueError, RecursionError) as error:
            if self._is_a_document:
                self.complain(str(error))

    def take(self, line: str, is_whole: bool) -> None:
        try:
            self._add_document(json.loads(line))
        except (ValueError, RecursionError):
            if is_whole and line.strip():
                self.complain(f"line {self.notes['line']} is not JSON")

    def _add_document(self, document: Any) -> bool:
        history = document.get("log_history") if isinstance(document, dict) else document
        is_result = isinstance(document, dict) and self._is_a_document
        for entry in history if isinstance(history, list) else [document]:
            if isinstance(entry, dict):
                self._add_entry(entry, is_result)
        if isinstance(history, list) and isinstance(document, dict) and self.wanted:
            self._add_entry(document, is_result)
        return True

    def _add_entry(self, entry: dict[str, Any], is_result: bool) -> None:
        step = step_of(entry)
        if step is None and not (is_result or self.is_named):
            return
        for name, value in (
            _numbers(entry) if self.wanted is None else ((key, _under(entry, key)) for key in self.wanted)
        ):
            if value is not None:
                self.add(name, step, value)


def _is_json(line: bytes) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(line.partition(b"\r")[0]), (dict, list))
    return False


def _under(entry: object, key: str) -> object:
    """A key with dots may also be a path through nested objects."""
    if not isinstance(entry, dict):
        return None
    first, dot, rest = key.partition(".")
    return entry.get(key) if key in entry or not dot else _under(entry.get(first), rest)


def _numbers(entry: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, object]]:
    for key, value in entry.items():
        if type(value) in (int, float) or (isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value)):
            yield prefix + key, value
        elif isinstance(value, dict) and depth < _DEEPEST:
            yield from _numbers(value, f"{prefix}{key}.", depth + 1)
