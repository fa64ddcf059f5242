"""A request to stop, noted by a signal handler and acted on between two steps, so that none is cut in half."""

import signal
import threading
from typing import Any

requested = False


def request(*_: Any) -> None:
    global requested  # noqa: PLW0603
    requested = True
    release()


def catch_terminal_signals() -> None:
    """Under `dags test`, where Ctrl-C would end Airflow and leave the job. A second one still does."""
    if threading.current_thread() is threading.main_thread() and not requested:
        signal.signal(signal.SIGINT, request)
        signal.signal(signal.SIGHUP, request)


def release() -> None:
    if signal.getsignal(signal.SIGINT) is request:
        signal.signal(signal.SIGINT, signal.default_int_handler)
