"""Reads a run's output, from wherever it is at the moment."""

import contextlib
from collections.abc import Callable

from trainflow.agent.serve import storage
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.state.record import AttemptRecord
from trainflow.runs.state.run import Run
from trainflow.transport.remote import ask_each


class LogReader:
    def __init__(self, run: Run, rank: int | None, write: Callable[[bytes], object]) -> None:
        self.run = run
        self.name = "output.log" if rank is None else f"rank-{rank}.log"
        self.write = write
        self.copied: dict[int, int] = {}
        self._silent: set[int] = set()

    def copy_new(self, attempt: AttemptRecord, collected: bool) -> None:
        """Write what has been added to an attempt's log since the last call."""
        offset = self.copied.get(attempt.number, 0)

        def take(chunk: bytes) -> None:
            self.copied[attempt.number] = self.copied.get(attempt.number, 0) + len(chunk)
            self.write(chunk)

        if collected or attempt.logs_stored or attempt.abandoned:
            with contextlib.suppress(FileNotFoundError):
                for chunk in self.run.store.chunks(f"{self.run.path}/logs/attempt-{attempt.number}/{self.name}"):
                    if len(chunk) > offset:
                        take(chunk[offset:])
                    offset = max(0, offset - len(chunk))
            return
        try:
            self._copy_from_cluster(attempt, offset, take)
        except TrainflowError as error:
            if attempt.cluster == self.run.read().cluster:
                raise
            log.warning("the output of attempt %d is only on %s: %s", attempt.number, attempt.cluster, error)
            self._silent.add(attempt.number)

    def _copy_from_cluster(self, attempt: AttemptRecord, offset: int, take: Callable[[bytes], None]) -> None:
        if attempt.number in self._silent:
            return
        workspace = self.run.workspace(attempt)
        folder = workspace.folder.attempt(attempt.number)
        path = folder.output if self.name == "output.log" else f"{folder.logs}/{self.name}"
        holders = ask_each(workspace.backend.readable_remotes(), lambda remote: remote.exists(path))
        if holder := next(filter(holders.get, holders), None):
            holder.call(storage.send_file, path, offset, take)
