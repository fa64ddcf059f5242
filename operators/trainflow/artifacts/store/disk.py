"""A store in a folder."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from trainflow.agent import caching, files
from trainflow.agent.serve import storage
from trainflow.agent.serve.partial import Partial, PartialFile
from trainflow.artifacts.store.base import RESUMABLE_FROM, Change, Send, Store, damaged, is_cut
from trainflow.errors import TrainflowError, Unreachable

if TYPE_CHECKING:
    from filelock import BaseFileLock

_UNFINISHED = re.compile(r"(^|/)\.+[0-9a-f]{16}\.part(\.\w+\.tmp)?$")
_TEMPORARY = re.compile(r"(^|/)\.[^/]+\.[0-9a-f]{12}\.tmp$")
_LEASE_SECONDS = 90
"""After this long, the lease of a worker that died on another machine is taken over. It outlasts NFS's caches."""


class DiskStore(Store):
    @contextlib.contextmanager
    def _explained(self, action: str = "write to") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if files.is_passing(error):
                raise Unreachable(f"cannot {action} the store {self.base}: {error.strerror}") from None
            if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise
            raise TrainflowError(f"cannot {action} the store {self.base}: {error.strerror}; check 'store'") from None

    def chunks(self, path: str, start: int = 0) -> Iterator[bytes]:
        with self._explained("read"):
            caching.refresh(self.url(path))
            with open(self.url(path), "rb", 0) as file:
                file.seek(start)
                while chunk := file.read(files.CHUNK):
                    yield chunk

    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained("read"):
            return {name: status.st_size for name, status in files.walk(self.url(folder))}

    def copy(self, source: str, target: str) -> None:
        """A hard link where the file system has them. That is safe, since no stored file is edited."""
        with self._explained("read"):
            os.stat(self.url(source))
        with self._explained(), storage.replacing(self.url(target), None) as temporary:
            try:
                os.link(self.url(source), temporary)
            except OSError:
                shutil.copyfile(self.url(source), temporary)

    def write(self, path: str, data: bytes) -> None:
        target = self.url(path)
        temporary = files.temporary_name(target)
        try:
            with self._explained():
                files.make_folder(os.path.dirname(target))
                with open(temporary, "wb") as file:
                    file.write(data)
                    _sync(file)
                os.replace(temporary, target)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def receive(self, path: str, size: int, send: Send) -> str:
        target = self.url(path)
        if size < RESUMABLE_FROM:
            return self._receive_small(path, send)
        with self._explained():
            if os.path.isfile(target) and os.path.getsize(target) == size and (held := self._holds(path, size, send)):
                return held
            files.make_folder(os.path.dirname(target))
            partial = PartialFile(_unfinished(target))
            with _kept_if_cut(partial):
                if (sha256 := send(partial.file.tell(), partial.append)) != partial.digest.hexdigest():
                    os.unlink(partial.path)
                    partial.remove_others()
                    raise damaged(target)
                _sync(partial.file)
                os.replace(partial.path, target)
                partial.remove_others()  # Those of copies that were killed.
        return sha256

    def update(self, path: str, change: Change) -> None:
        from filelock import FileLock

        folder, name = os.path.split(self.url(path))
        # Release 1 takes flock on this file. That may be local to a machine, so a lease file is taken as well.
        lock = FileLock(f"{folder}/.{name}.lock", poll_interval=0.005, fallback_to_soft=False)
        with self._explained(), contextlib.ExitStack() as held:
            files.make_folder(folder)
            caching.refresh(lock.lock_file)
            try:
                held.enter_context(_acquired(lock))
            except OSError as error:  # Lustre and NFS can be mounted without locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            held.enter_context(_leased(f"{folder}/.{name}.lease"))
            if (data := change(self.read(path))) is not None:
                self.write(path, data)

    def names(self, folder: str) -> list[str]:
        with self._explained("read"):
            return sorted(files.names(self.url(folder)))

    def remove(self, path: str) -> None:
        with self._explained():
            files.remove(self.url(path))

    def discard_unfinished(self, folder: str) -> None:
        with self._explained():
            _remove_matching(self.url(folder), _UNFINISHED)

    @contextlib.contextmanager
    def folder(self, path: str) -> Iterator[str]:
        with self._explained():
            partial = Partial(_unfinished(self.url(path)))
        with _kept_if_cut(partial):
            yield os.path.relpath(partial.path, self.base)
            self.remove(path)
            with self._explained():
                _remove_matching(partial.path, _TEMPORARY)
                os.rename(partial.path, self.url(path))


def _acquired(lock: "BaseFileLock") -> contextlib.AbstractContextManager[object]:
    """filelock makes the folder once more, which fails for as long as this machine remembers it as missing."""
    while True:
        try:
            return lock.acquire()
        except FileExistsError:
            time.sleep(0.2)
            files.make_folder(os.path.dirname(lock.lock_file))


def _leased(path: str) -> contextlib.AbstractContextManager[object]:
    """A kill between making the file and writing it leaves it empty, and filelock never takes over an empty one."""
    from filelock import SoftFileLease, Timeout

    patience = _LEASE_SECONDS / 2 if caching.seconds(path) else 2
    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, poll_interval=0.01, timeout=patience)
    seen = None
    while True:
        with contextlib.suppress(Timeout):
            return _acquired(lease)
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if not status.st_size and seen == (status.st_ino, status.st_ctime_ns):
                os.unlink(path)
            seen = status.st_ino, status.st_ctime_ns


def _unfinished(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/.{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.part"


@contextlib.contextmanager
def _kept_if_cut(partial: Partial) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not (is_cut(error) or files.is_passing(error)):
            with contextlib.suppress(OSError):
                files.remove(partial.path)
        raise
    finally:
        partial.abandon()


def _remove_matching(folder: str, pattern: re.Pattern[str]) -> None:
    for name in [name for name, _ in files.walk(folder) if pattern.search(name)]:
        files.remove(f"{folder}/{name}")


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
