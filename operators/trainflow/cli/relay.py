"""Sends a run's events from `airflow dags test` to `trainflow run` through a pipe, apart from Airflow's own log."""

import contextlib
import json
import logging
import os

from trainflow.events import log

VARIABLE = "TRAINFLOW_EVENTS_FD"


class _ToPipe(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.pipe = open(descriptor, "w", buffering=1)  # noqa: SIM115

    def emit(self, record: logging.LogRecord) -> None:
        event = {"kind": getattr(record, "kind", ""), "level": record.levelno, "text": record.getMessage()}
        with contextlib.suppress(OSError):  # The run must still end properly if the terminal is gone.
            print(json.dumps({**event, "run": getattr(record, "run", None)}), file=self.pipe)


def relay_events() -> None:
    if descriptor := os.environ.pop(VARIABLE, None):
        log.addHandler(_ToPipe(int(descriptor)))
        log.setLevel(logging.DEBUG)
        log.propagate = False
