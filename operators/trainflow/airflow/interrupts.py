"""Signals that ask a task to stop.

At a terminal, a handler sets a flag, and the task checks it between steps so that each one finishes. A worker has only
seconds left after SIGTERM, so there the step is abandoned. Every step can be repeated.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

_COMMS = "airflow.sdk.execution_time.comms"

requested = False
_abandons = False


class Terminated(BaseException):
    """The task was sent SIGTERM. That does not say whether the task is to end, or only its worker."""


@contextlib.contextmanager
def abandoning_on_sigterm() -> Iterator[None]:
    global _abandons  # noqa: PLW0603
    try:
        _abandons = True
        if requested:
            raise Terminated
        yield
    finally:
        _abandons = False


def terminate() -> None:
    """Called from Airflow's handler for SIGTERM."""
    global _abandons  # noqa: PLW0603
    if not _abandons:
        request()
    elif any(frame.f_globals.get("__name__") == _COMMS for frame, _ in traceback.walk_stack(sys._getframe())):
        # Half a message to the supervisor would leave the task unable to report its state.
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        _abandons = False
        raise Terminated


def request(*_: Any) -> None:
    global requested  # noqa: PLW0603
    requested = True
    release()


def catch_terminal_signals() -> None:
    """For `dags test`, where Ctrl-C would end Airflow and leave the job running. A second Ctrl-C still does that."""
    if threading.current_thread() is threading.main_thread() and not requested:
        signal.signal(signal.SIGINT, request)
        signal.signal(signal.SIGHUP, request)


def release() -> None:
    if signal.getsignal(signal.SIGINT) is request:
        signal.signal(signal.SIGINT, signal.default_int_handler)
