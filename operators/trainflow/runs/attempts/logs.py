"""Reads a run's output, from wherever it is at the moment."""

import contextlib
from collections.abc import Callable

from trainflow.agent.serve import storage
from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.runs.state.parts import AttemptRecord
from trainflow.runs.state.run import Run
from trainflow.transport.remote import Remote, ask_each


def name_of(rank: int | None) -> str:
    return "output.log" if rank is None else f"rank-{rank}.log"


def is_stored(attempt: AttemptRecord, collected: bool) -> bool:
    return bool(collected or attempt.logs_stored or attempt.abandoned)


def tail(run: Run, attempt: AttemptRecord, collected: bool, rank: int | None, limit: int) -> str:
    """The last `limit` bytes of a rank's log, or of all ranks'."""
    name, folder = name_of(rank), f"{run.path}/logs/attempt-{attempt.number}"
    if not is_stored(attempt, collected):
        holder, path = _on_cluster(run, attempt, name)
        return (holder and holder.call(storage.read_tail, path, limit)) or ""
    if not (size := run.store.sizes(folder).get(name)):
        return ""
    return b"".join(run.store.chunks(f"{folder}/{name}", max(0, size - limit))).decode(errors="replace")


def _on_cluster(run: Run, attempt: AttemptRecord, name: str) -> tuple[Remote | None, str]:
    workspace = run.workspace(attempt)
    folder = workspace.folder.attempt(attempt.number)
    path = folder.output if name == name_of(None) else f"{folder.logs}/{name}"
    holders = ask_each(workspace.backend.readable_remotes(), lambda remote: remote.exists(path))
    return next(filter(holders.get, holders), None), path


class LogReader:
    def __init__(self, run: Run, rank: int | None, write: Callable[[bytes], object]) -> None:
        self.run = run
        self.name = name_of(rank)
        self.write = write
        self.copied: dict[int, int] = {}
        self._silent: set[int] = set()

    def copy_new(self, attempt: AttemptRecord, collected: bool) -> None:
        """Write what has been added to an attempt's log since the last call."""
        offset = self.copied.get(attempt.number, 0)

        def take(chunk: bytes) -> None:
            self.copied[attempt.number] = self.copied.get(attempt.number, 0) + len(chunk)
            self.write(chunk)

        if is_stored(attempt, collected):
            with contextlib.suppress(FileNotFoundError):
                for chunk in self.run.store.chunks(
                    f"{self.run.path}/logs/attempt-{attempt.number}/{self.name}", offset
                ):
                    take(chunk)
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
        holder, path = _on_cluster(self.run, attempt, self.name)
        if holder:
            holder.call(storage.send_file, path, offset, take)
