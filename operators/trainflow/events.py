"""Logs a run's messages, the program's output and the progress of transfers.

All of it goes through one logger, which Airflow sends to the task log and the command line to the terminal.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar

from trainflow.humanize import human_size

log = logging.getLogger("trainflow")

speaker: ContextVar[str] = ContextVar("speaker", default="")
"""Names the trial that a thread works for. Its messages say so, and its program's output is not shown."""

# Large output is logged in blocks, since Airflow's logging takes about as long for a long record as for a short one.
_LINES_LOGGED_SINGLY = 200
_BLOCK_LINES = 500


@contextlib.contextmanager
def speaking(name: str) -> Iterator[None]:
    token = speaker.set(name)
    try:
        yield
    finally:
        speaker.reset(token)


def _name_the_speaker(record: logging.LogRecord) -> bool:
    if name := speaker.get():
        record.msg = f"{name}: {record.msg}"
        record.kind = "detail" if record.levelno < logging.WARNING else ""
    return True


log.addFilter(_name_the_speaker)


def show_output(text: str) -> None:
    lines = text.removesuffix("\n").split("\n") if text else []
    block = 1 if len(lines) <= _LINES_LOGGED_SINGLY else _BLOCK_LINES
    for start in range(0, len(lines), block):
        log.info("%s", "\n".join(lines[start : start + block]), extra={"kind": "output"})


class Progress:
    """Reports a transfer, less often as it goes on, so that a long one does not fill the log."""

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self._started = time.monotonic()
        self._next = self._started + 0.5

    def add(self, size: int) -> None:
        self.done += size
        now = time.monotonic()
        if now >= self._next:
            elapsed = now - self._started
            self._next = now + min(max(elapsed / 10, 0.5), 30)
            amounts = map(human_size, (self.done, max(self.total, self.done), self.done / elapsed))
            log.info("%s: %s of %s at %s/s", self.label, *amounts, extra={"kind": "progress"})
