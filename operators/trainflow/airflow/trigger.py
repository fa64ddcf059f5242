"""Watches a job from the triggerer, so that no worker is held while it runs."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from trainflow.airflow import interrupts, states
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.errors import Unreachable
from trainflow.runs.attempts.watch import Watch, Watcher

T = TypeVar("T")

STOPPED_IN_AIRFLOW = "its task was stopped in Airflow"
_RETRY_SECONDS = 5

_stopping: set[asyncio.Task[None]] = set()


@functools.cache
def _threads(cluster: str) -> ThreadPoolExecutor:
    """A thread pool for each cluster, so that a cluster that hangs blocks neither other clusters nor other triggers."""
    return ThreadPoolExecutor(4, thread_name_prefix="trainflow")


class TrainingTrigger(BaseTrigger):
    """Fires, with `resume` as its payload, when the job has ended or a worker has something to do for it."""

    def __init__(self, watch: str, resume: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self.resume = resume

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"watch": self.watch, "resume": self.resume}

    @functools.cached_property
    def _watcher(self) -> Watcher:
        return Watcher(Watch.from_json(self.watch), AirflowCredentials())

    async def _in_thread(self, work: Callable[[], T]) -> T:
        cluster = self._watcher.watch.cluster
        threads = _threads(f"{cluster.type} {cluster.connection} {cluster.hosts}")
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not interrupts.requested:
            pause = await self._in_thread(self._watcher.poll)
            if pause is None:
                break
            again = time.monotonic() + pause
            while not interrupts.requested and time.monotonic() < again:
                await asyncio.sleep(min(again - time.monotonic(), 0.5))
        yield TriggerEvent(self.resume)  # type: ignore[no-untyped-call]

    async def on_kill(self) -> None:
        # Airflow cancels this call too, a second later, so the work is a task that outlives it.
        task = asyncio.create_task(self._stop_job())
        _stopping.add(task)
        task.add_done_callback(_stopping.discard)
        await asyncio.shield(task)

    async def _stop_job(self) -> None:
        while True:
            try:
                return await self._in_thread(self._cancel_unless_moved)
            except Unreachable:
                await asyncio.sleep(_RETRY_SECONDS)

    def _cancel_unless_moved(self) -> None:
        """A triggerer that was late with its heartbeat is told to kill the triggers that another has taken over."""
        if not self.task_instance or states.state_of(self.task_instance) not in states.AT_WORK:
            self._watcher.cancel(STOPPED_IN_AIRFLOW)
