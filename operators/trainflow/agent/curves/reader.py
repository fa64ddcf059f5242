"""The base of every format: how far one file has been read, and what it has given."""

from __future__ import annotations

import os
import re
import zlib
from typing import Any, BinaryIO, Iterator, Mapping

from trainflow.agent import caching, files
from trainflow.agent.curves.series import Series

MAX_FOUND = 60
"""Of a model that names no metrics."""
LONGEST = 64 << 20
"""The bytes of one line, or of a file that can only be read whole."""
TELLING = re.compile(r"loss|acc|eval|val|test|reward|score", re.IGNORECASE)
STEPS = ("step", "global_step", "iteration", "iter", "epoch")
_NO_METRIC = re.compile(rf"(.*[/.])?({'|'.join(STEPS)}|hp_metric)|_.*|.{{200,}}", re.IGNORECASE | re.DOTALL)


class Reader:
    def __init__(self, path: str, wanted: Mapping[str, str] | None, is_named: bool = False) -> None:
        """`wanted` has the keys to read, for a log each with its pattern. None stands for whatever the file holds."""
        self.path = path
        self.wanted = wanted
        self.is_named = is_named
        """The model names this file, as opposed to one that was found."""
        self.tail = b""
        """A last line with no line end. It is read again next time, since it may be half written."""
        self.start_over()

    def start_over(self) -> None:
        self.offset = self.sample = 0
        self.stamp: list[int] = []
        self.series: dict[str, Series] = {}
        self.notes: dict[str, Any] = {}
        """What a format must remember. `problem` says why the file cannot be parsed."""

    def saved(self) -> dict[str, Any]:
        series = {name: vars(each) for name, each in self.series.items()}
        return {
            "offset": self.offset,
            "sample": self.sample,
            "stamp": self.stamp,
            "notes": self.notes,
            "series": series,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        vars(self).update(saved, series={name: Series(**each) for name, each in saved["series"].items()})

    def catch_up(self) -> bool:
        """Read what is new, or everything if the file was rewritten. Returns whether it had changed."""
        caching.refresh(self.path)
        with open(self.path, "rb") as file:
            status = os.fstat(file.fileno())
            stamp = [status.st_size, status.st_mtime_ns]
            has_changed, has_grown = stamp != self.stamp, stamp[:1] > self.stamp[:1]
            if has_changed and not (has_grown and self.sample == self._sample(file) and "whole" not in self.notes):
                self.start_over()
            file.seek(self.offset)
            self.read(file)
            self.stamp, self.sample = stamp, self._sample(file)
        return has_changed

    def _sample(self, file: BinaryIO) -> int:
        """Of the start and the end of what has been read. Lightning rewrites its CSV when a column is added."""
        size = min(self.offset, 4096)
        return zlib.crc32(b"".join(os.pread(file.fileno(), size, start) for start in (0, self.offset - size)))

    def read(self, file: BinaryIO) -> None:
        for line in self._lines(file):
            self.notes["line"] = self.notes.get("line", 0) + 1
            self.take(line, is_whole=True)

    def _lines(self, file: BinaryIO) -> Iterator[str]:
        while chunk := file.read(files.CHUNK):
            data = self.tail + chunk
            # A last CR may be the first half of CRLF.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 or len(data) * (len(data) > LONGEST)
            self.tail, self.offset = data[end:], self.offset + end
            yield from (line.decode("utf-8-sig", "replace") for line in data[:end].splitlines())

    def finish(self) -> None:
        """Call once the state has been saved."""
        if self.tail.strip():
            self.take(self.tail.decode("utf-8-sig", "replace").rstrip("\r"), is_whole=False)

    def take(self, line: str, is_whole: bool) -> None:
        raise NotImplementedError

    def add(self, name: str, step: object, value: object) -> None:
        if name not in self.series and self._wants(name):
            self.series[name] = Series()
        if name in self.series:
            self.series[name].add(step, value)

    def _wants(self, name: str) -> bool:
        if self.wanted is not None:
            return name in self.wanted
        # Room is left for losses and scores, which may come after many statistics of layers.
        return len(self.series) < MAX_FOUND * (2 if TELLING.search(name) else 1) and not _NO_METRIC.fullmatch(name)

    def complain(self, problem: str) -> None:
        self.notes.setdefault("problem", problem)
