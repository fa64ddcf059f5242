"""Watches a task's jobs from the triggerer, so that no worker is held while they run."""

import asyncio
import functools
import random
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
    """Fires, with `resume` as its payload, when a job has ended or a worker has something to do for it."""

    def __init__(self, watch: str | list[str], resume: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch
        self.resume = resume
        self._stop_task: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"watch": self.watch, "resume": self.resume}

    @functools.cached_property
    def _watchers(self) -> list[Watcher]:
        texts = [self.watch] if isinstance(self.watch, str) else self.watch
        return [Watcher(Watch.from_json(text), AirflowCredentials()) for text in texts]

    async def _in_thread(self, watcher: Watcher, work: Callable[[], T]) -> T:
        cluster = watcher.watch.cluster
        threads = _threads(f"{cluster.type} {cluster.connection} {cluster.hosts}")
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            await self._wait()
        except asyncio.CancelledError as error:
            # Airflow cancels a killed trigger every second, so a busy triggerer may never get as far as `on_kill`.
            # The cancellation has a message, unless the triggerer is only shutting down.
            if error.args:
                self._begin_stopping()
            raise
        yield TriggerEvent(self.resume)  # type: ignore[no-untyped-call]

    async def _wait(self) -> None:
        due = dict.fromkeys(self._watchers, 0.0)
        while not interrupts.requested:
            watcher = min(due, key=due.__getitem__)
            if (left := due[watcher] - time.monotonic()) > 0:
                await asyncio.sleep(min(left, 0.5) if interrupts.is_at_a_terminal() else left)
            elif (pause := await self._in_thread(watcher, watcher.poll)) is None:
                return
            else:
                # Uneven, or the jobs that once waited for the same answer would all wake together from then on.
                due[watcher] = time.monotonic() + pause * random.uniform(0.75, 1.25)

    async def on_kill(self) -> None:
        await asyncio.shield(self._begin_stopping())

    def _begin_stopping(self) -> asyncio.Task[None]:
        """In a task of its own, which outlives Airflow's next cancellation."""
        if self._stop_task is None:
            self._stop_task = asyncio.create_task(self._stop_job())
            _stopping.add(self._stop_task)
            self._stop_task.add_done_callback(_stopping.discard)
        return self._stop_task

    async def _stop_job(self) -> None:
        while True:
            try:
                return await self._in_thread(self._watchers[0], self._cancel_unless_moved)
            except Unreachable:
                await asyncio.sleep(_RETRY_SECONDS)

    def _cancel_unless_moved(self) -> None:
        """A triggerer that was late with its heartbeat is told to kill the triggers that another has taken over."""
        if not self.task_instance or states.state_of(self.task_instance) not in states.AT_WORK:
            for watcher in self._watchers:
                watcher.cancel(STOPPED_IN_AIRFLOW)
