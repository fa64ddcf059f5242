"""Requests that read, write, move and remove files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from typing import Any, Callable, Iterator, Sequence

from trainflow.agent import caching, files
from trainflow.agent.protocol import layout
from trainflow.agent.protocol.documents import Versioned
from trainflow.agent.protocol.replies import Stamp
from trainflow.agent.protocol.requests import BULK_WORK, SCAN, request

_PIECE = 1 << 18
"""Several fit in a pipe, so the next is hashed while ssh takes the last."""


@request()
def open_root(path: str) -> int:
    """Make sure that trainflow can work under `path`. Returns the free bytes there."""
    root = layout.Root(path)
    try:
        files.write_json(root.format, Versioned(format=layout.FORMAT), replace=False)
        probe = files.temporary_name(root.format)
        files.write(probe, b"writable")
        os.unlink(probe)
    except OSError as error:
        if files.is_passing(error):
            raise
        error.filename = None
        problem = f"cannot write under {path}: {files.explain(error)}"
        raise files.AgentError(f"{problem}; check the cluster's 'root'") from None
    has_root(path)
    return shutil.disk_usage(path).free


@request()
def has_root(path: str) -> bool:
    """Whether trainflow has worked under `path`. It writes nothing, so it works on a full disk."""
    marker = layout.Root(path).format
    if not files.exists(marker):
        return False
    if (found := files.read_json(marker)) and found["format"] > layout.FORMAT:
        raise files.AgentError(f"{path} was laid out by a newer trainflow; upgrade this one")
    return True


@request(SCAN)
class Lock:
    """Held until the conversation or the session ends."""

    def __init__(self, path: str) -> None:
        self._held = contextlib.ExitStack()
        self._held.enter_context(files.locked(path))

    def close(self) -> None:
        self._held.close()


@request()
def read_json(path: str) -> Any:
    return files.read_json(layout.JsonFile[Any](path, object))


@request()
def read_tail(path: str, limit: int = 4000) -> str | None:
    caching.refresh(path)
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
            return file.read(limit).decode(errors="replace")
    except FileNotFoundError:
        return None


@request()
def make_folders(paths: list[str]) -> None:
    for path in paths:
        files.make_folder(path)


@request()
def date_back(path: str, seconds: float) -> None:
    modified = os.stat(path).st_mtime - seconds
    os.utime(path, (modified, modified))


@request()
def missing(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not files.exists(path)]


@request(BULK_WORK)
def move(source: str, target: str, paths: list[str]) -> None:
    """Move `paths` from one folder to the same places in another."""
    for path in paths:
        old, new = os.path.join(source, path), os.path.join(target, path)
        if os.path.lexists(old):
            files.remove(new)
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.move(old, new)


@request(SCAN)
def remove_empty_folders(folder: str, pattern: str) -> None:
    """Only those whose name matches `pattern`."""
    for parent, folders, _ in os.walk(folder):
        for name in folders:
            if re.search(pattern, name):
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(parent, name))


@request(BULK_WORK)
def copy(pairs: list[tuple[str, str]], older_than: str | None = None) -> None:
    """Never links, since the program may overwrite a target. `older_than` hides the copies from `written.survey`."""
    for source, target in pairs:
        with replacing(target, older_than) as temporary:
            shutil.copyfile(source, temporary)


def date_of_copies(marker: str) -> float:
    """The time that a file has which was put back into a run's folder, until the program writes to it."""
    return os.stat(marker).st_mtime - 60


@contextlib.contextmanager
def replacing(target: str, older_than: str | None) -> Iterator[str]:
    """Gives a path to write to, which then takes the place of `target`."""
    files.make_folder(os.path.dirname(target))
    temporary = files.temporary_name(target)
    try:
        yield temporary
        if older_than:
            os.utime(temporary, (os.stat(temporary).st_atime, date_of_copies(older_than)))
        os.replace(temporary, target)
    finally:
        files.remove(temporary)


@request(SCAN)
def survey(folder: str) -> dict[str, Stamp]:
    return {name: Stamp(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_mode) for name, s in files.walk(folder)}


@request()
def send_file(path: str, offset: int, send: Callable[[bytes], object], /, hash_all: bool = False) -> str | None:
    """Send a file up to its present end. Returns the hash of what was sent or of all of it, or None if it is gone."""
    digest = hashlib.sha256()
    caching.refresh(path)
    with contextlib.suppress(FileNotFoundError), open(path, "rb", 0) as file:
        at = file.seek(0 if hash_all else offset)
        end = os.fstat(file.fileno()).st_size
        while at < end and (chunk := file.read(min(end - at, _PIECE))):
            digest.update(chunk)
            send(chunk[max(0, offset - at) :])  # Even an empty one shows the controller that the agent is at work.
            at += len(chunk)
        return digest.hexdigest()
    return None
