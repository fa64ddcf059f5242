"""Errors that must not fail a run: waits for a cluster that does not answer, and skips optional work that fails."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log

T = TypeVar("T")


@contextlib.contextmanager
def only_warning(what: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except unless:
        raise
    except TrainflowError as error:
        log.warning("%s: %s", what, error)


def until_reachable(step: Callable[[], T], give_up_after: float = float("inf")) -> T:
    """Repeat an idempotent step for as long as the cluster or the store cannot be reached."""
    started, said = time.monotonic(), float("-inf")
    while True:
        try:
            return step()
        except Unreachable as error:
            waited = time.monotonic() - started
            if waited >= give_up_after:
                raise
            if waited - said > 300:
                said = waited
                log.warning("%s; waiting for it to answer", error)
            time.sleep(min(1 + waited / 10, 30))
