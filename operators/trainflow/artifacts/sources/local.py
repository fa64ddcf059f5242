"""Files on the controller."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator, Sequence

from trainflow.agent import files
from trainflow.agent.folders import Walk
from trainflow.agent.serve.objects import EXECUTABLE
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.artifacts.sources.base import Listing, Missing, Source, SourceFile
from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.humanize import first_of


def unreadable(error: Exception, message: str) -> TrainflowError:
    return (Unreachable if files.is_passing(error) else TrainflowError)(message)


def _exists(path: str) -> bool:
    """os.path.exists says no while a file server is away, and an optional dataset would be left out."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        if files.is_passing(error):
            raise Unreachable(f"cannot read {files.explain(error)}") from None
        return False


def _version(status: os.stat_result) -> str:
    mark = EXECUTABLE if status.st_mode & stat.S_IXUSR else ""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}{mark}"


def as_listed(path: str, status: os.stat_result) -> SourceFile:
    return SourceFile(path, status.st_size, _version(status))


def read_unchanged(folder: str, file: SourceFile) -> Iterator[bytes]:
    """Raises at the end if the file is no longer as it was listed."""
    path = f"{folder}/{file.path}"
    try:
        descriptor, left = os.open(path, os.O_RDONLY), file.size or 0  # Sooner than `open`, for many small files.
        try:
            while left and (chunk := os.read(descriptor, min(left, files.CHUNK))):
                left -= len(chunk)
                yield chunk
            changed = _version(os.fstat(descriptor)) != file.version
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(error, f"cannot read {path}: {error.strerror}") from None
    if changed:
        raise TrainflowError(f"{path} changed while it was being copied; run again once it is written")


def _read_ahead(folder: str, file: SourceFile) -> None:
    with contextlib.suppress(OSError):  # Reading it reports what is wrong.
        descriptor = os.open(f"{folder}/{file.path}", os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)


def on_this_machine(address: str, include: Sequence[str]) -> Source:
    base, glob = (address, []) if _exists(address) else split_glob(address)
    if not _exists(base):
        raise Missing(f"{address} does not exist; check the path, which starts from the file that holds it")
    single, walk = os.path.isfile(base), Walk(base, rules(glob, include))
    try:
        found = [(os.path.basename(base), os.stat(base))] if single else walk.files()
        listed = Listing(as_listed(path, status) for path, status in found)
    except (OSError, files.AgentError) as error:
        raise unreadable(error, f"cannot read {files.explain(error)}") from None
    if walk.broken:
        log.warning("in %s, the link %s leads to nothing; it is staged as it is", base, first_of(walk.broken))
    folder = os.path.dirname(base) if single else base
    read, read_ahead = functools.partial(read_unchanged, folder), functools.partial(_read_ahead, folder)
    return Source(address, listed, read, include, single, shape=walk.shape, read_ahead=read_ahead)
