"""File operations that stay correct on shared file systems and under crashes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import stat
from typing import Callable, Iterator, Sequence, Tuple, cast

from trainflow.agent.protocol.layout import JsonFile, T
from trainflow.agent.protocol.requests import BULK_WORK, SCAN, request

CHUNK = 1 << 20
_PASSING = (
    errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.EHOSTUNREACH,
    errno.ECONNABORTED, errno.EREMOTEIO,
)  # fmt: skip

Selection = Sequence[Sequence[Tuple[str, bool]]]


class AgentError(Exception):
    """A problem that the user can fix. They see the message unchanged."""


def is_passing(error: BaseException) -> bool:
    """Whether a network file system gives this error while its server is away, or for a file replaced elsewhere."""
    return isinstance(error, OSError) and error.errno in _PASSING


def temporary_name(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")


@request()
def write(path: str, data: bytes, /, mode: int = 0o666, replace: bool = True) -> None:
    """Write a file so that readers see all of it or none. A private file gets a private folder."""
    os.makedirs(os.path.dirname(path), 0o777 if mode & 0o077 else 0o700, exist_ok=True)
    if not replace and os.path.exists(path):
        return
    temporary = temporary_name(path)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise


def write_json(path: JsonFile[T], value: T, replace: bool = True) -> None:
    write(path, json.dumps(value).encode(), replace=replace)


def read_json(path: JsonFile[T]) -> T | None:
    """The file's value, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return cast(T, json.load(file))
    except FileNotFoundError:
        return None


@request()
def names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def touch(path: str) -> float:
    """Returns the file system's own time, which may differ from this machine's."""
    with open(path, "ab"):
        os.utime(path)
    return os.stat(path).st_mtime


@request(SCAN)
def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        with contextlib.suppress(OSError):
            os.chmod(path, 0o700)
        for name in names(path):
            remove(os.path.join(path, name))
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def walk(
    top: str, prefix: str = "", skip: Callable[[os.DirEntry[str]], bool] | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    """Each regular file under `top`, by relative path. Files may vanish meanwhile; links to folders are skipped."""
    try:
        entries = list(os.scandir(top))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        try:
            if skip and skip(entry):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path, f"{prefix}{entry.name}/", skip)
            elif entry.is_file():
                yield prefix + entry.name, entry.stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
                raise


def walk_dataset(
    top: str, rules: Selection, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.stat_result]]:
    """The files under `top` that `rules` select, following links. Raises for anything that cannot be read."""
    real = os.path.realpath(top)
    if real in above:
        raise AgentError(f"{top} links back to a folder that holds it; remove the link")
    with os.scandir(top) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from walk_dataset(entry.path, rules, f"{prefix}{entry.name}/", (*above, real))
            elif (not rules or selected(prefix + entry.name, rules)) and stat.S_ISREG(entry.stat().st_mode):
                yield prefix + entry.name, entry.stat()


def selected(path: str, rules: Selection) -> bool:
    """Whether every list of rules takes `path`. Within a list, the last rule that matches decides."""
    return all(next((take for regex, take in reversed(some) if re.search(regex, path)), False) for some in rules)


@request(BULK_WORK)
def sha256_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", 0) as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def try_lock(descriptor: int, operation: int) -> bool:
    """False if the lock is taken, or if the file system has no locks (Lustre can be mounted without)."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


@contextlib.contextmanager
def locked(path: str, shared: bool = False) -> Iterator[None]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        try_lock(file.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def explain(error: BaseException) -> str:
    if isinstance(error, AgentError):
        return str(error)
    if not isinstance(error, OSError):
        return f"{type(error).__name__}: {error}"
    subject = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{subject}the disk is full ({error.strerror}); free some space, for instance with 'trainflow gc'"
    return f"{subject}{error.strerror or error}"
