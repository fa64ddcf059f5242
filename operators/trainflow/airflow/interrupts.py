"""A request to stop. A signal handler sets the flag, and the task checks it between steps so that each one finishes."""

import signal
import threading
from typing import Any

requested = False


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
