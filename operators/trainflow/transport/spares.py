"""Copies to all hosts of a cluster, where a spare one that fails must not fail the run."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from trainflow.agent.processes import in_parallel
from trainflow.errors import Busy, TrainflowError
from trainflow.events import log
from trainflow.transport.remote import Remote

T = TypeVar("T")


def on_enough(work: Callable[[Remote], T], remotes: Sequence[Remote], needed: int) -> list[T]:
    """`work` on every host, and its results. It may fail on some, as on a disk that fills, while `needed` are left."""
    if len(remotes) < needed:
        raise Busy(f"{needed} hosts are needed, and only {', '.join(remote.name for remote in remotes)} can be used")
    errors: dict[Remote, TrainflowError] = {}

    def attempt(remote: Remote) -> list[T]:
        try:
            return [work(remote)]
        except TrainflowError as error:
            errors[remote] = error
            return []

    results = [result for found in in_parallel(attempt, remotes) for result in found]
    if len(results) < needed:
        raise next(errors[remote] for remote in remotes if remote in errors)
    for remote, error in errors.items():
        log.warning("going on without %s: %s", remote.name, error)
    return results
