"""A store in a folder."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from trainflow.agent import files
from trainflow.artifacts.store.base import Change, Store, Write
from trainflow.errors import TrainflowError, Unreachable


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

    def chunks(self, path: str) -> Iterator[bytes]:
        with self._explained("read"), open(self.url(path), "rb", 0) as file:
            while chunk := file.read(files.CHUNK):
                yield chunk

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[Write]:
        target = Path(self.url(path))
        temporary = files.temporary_name(str(target))
        try:
            with self._explained():
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(temporary, "wb") as file:

                    def write(data: bytes) -> None:
                        file.write(data)
                        # Starts writing to disk now, so that fsync has little left, and frees the page cache.
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

                    yield write
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(temporary, target)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def update(self, path: str, change: Change) -> None:
        from filelock import FileLock

        folder, name = os.path.split(self.url(path))
        # Release 1 takes flock on this same file. It would not notice filelock's fallback, a marker file.
        lock = FileLock(f"{folder}/.{name}.lock", poll_interval=0.005, fallback_to_soft=False)
        with self._explained(), contextlib.ExitStack() as held:
            try:
                held.enter_context(lock)
            except OSError as error:  # Lustre and NFS can be mounted without locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            if (data := change(self.read(path))) is not None:
                self.write(path, data)

    def names(self, folder: str) -> list[str]:
        with self._explained("read"):
            return sorted(files.names(self.url(folder)))

    def remove(self, path: str) -> None:
        with self._explained():
            files.remove(self.url(path))

    @contextlib.contextmanager
    def folder(self, path: str) -> Iterator[str]:
        temporary = files.temporary_name(path)
        try:
            yield temporary
            self.remove(path)
            with self._explained():
                os.rename(self.url(temporary), self.url(path))
        finally:
            self.remove(temporary)
