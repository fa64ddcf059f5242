"""Where runs are kept: a folder, or a bucket. A file appears whole or not at all, and updates are never lost."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.errors import TrainflowError
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Connection, Credentials

FORMAT = 1

Write = Callable[[bytes], object]
Change = Callable[[bytes | None], bytes | None]
"""From a file's content (None if there is none) to its next content (None to leave it)."""


class Store(ABC):
    def __init__(self, address: StoreAddress) -> None:
        self.address = address
        self.base = address.url.removeprefix("file://").rstrip("/")

    def url(self, path: str) -> str:
        return f"{self.base}/{path}".rstrip("/")

    def read(self, path: str) -> bytes | None:
        try:
            return b"".join(self.chunks(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_json(self, path: str) -> Any:
        """The JSON document at `path`, or None if there is none."""
        data = self.read(path)
        return None if data is None else self.decode(path, data)

    def decode(self, path: str, data: bytes) -> Any:
        try:
            document = json.loads(data)
            newer = document["format"] > FORMAT
        except (ValueError, LookupError, TypeError):
            raise TrainflowError(f"{self.url(path)} is damaged; restore it from a backup, or remove it") from None
        if newer:
            raise TrainflowError(f"{self.url(path)} was written by a newer trainflow; upgrade this one")
        return document

    def write(self, path: str, data: bytes) -> None:
        with self.writer(path) as write:
            write(data)

    def identity(self, create: bool = True) -> str | None:
        """A random id that tells this store from one at the same path on another machine."""
        if create and self.read("store.json") is None:
            fresh = json.dumps({"format": FORMAT, "id": uuid.uuid4().hex}).encode()
            self.update("store.json", lambda old: None if old else fresh)
        return (self.read_json("store.json") or {}).get("id")

    @abstractmethod
    def chunks(self, path: str) -> Iterator[bytes]:
        """Raises FileNotFoundError."""

    @abstractmethod
    def writer(self, path: str) -> contextlib.AbstractContextManager[Write]: ...

    @abstractmethod
    def update(self, path: str, change: Change) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def folder(self, path: str) -> contextlib.AbstractContextManager[str]:
        """Yields where to write the files of the folder `path`. If the block fails, nothing of them is left."""

    def confirm(self, path: str, sha256: str) -> None:  # noqa: B027
        """Check a file that was just written, where writing may fail unnoticed."""


class DiskStore(Store):
    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainflowError(f"cannot write to the store {self.base}: {error.strerror}; check 'store'") from None

    def chunks(self, path: str) -> Iterator[bytes]:
        with open(self.url(path), "rb", 0) as file:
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


class BucketStore(Store):
    def __init__(self, address: StoreAddress, connection: Connection | None) -> None:
        super().__init__(address)
        self._connection = connection

    @functools.cached_property
    def _files(self) -> Any:
        return objects.filesystem(self.base, self._connection)

    def read(self, path: str) -> bytes | None:
        return self._read_versioned(path)[0]

    def _read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        from fsspec.asyn import sync

        bucket, key, _ = self._files.split_path(self.url(path))
        with contextlib.suppress(FileNotFoundError), objects.explained(self.url(path)):
            response = self._files.call_s3("get_object", Bucket=bucket, Key=key)
            return sync(self._files.loop, response["Body"].read), response["ETag"]
        return None, None

    def chunks(self, path: str) -> Iterator[bytes]:
        with objects.explained(self.url(path)), self._files.open(self.url(path), block_size=16 << 20) as file:
            while chunk := file.read(files.CHUNK):
                yield chunk

    @contextlib.contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        try:
            with objects.explained(self.url(path)):
                yield
        except FileNotFoundError:
            raise TrainflowError(f"the bucket of the store {self.base} does not exist; create it") from None

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[Write]:
        with self._writing(path):
            file = self._files.open(self.url(path), "wb", block_size=32 << 20, autocommit=False)
            try:
                yield file.write
            except BaseException:
                file.closed = True
                file.discard()
                raise
            file.close()
            file.commit()

    def update(self, path: str, change: Change) -> None:
        bucket, key, _ = self._files.split_path(self.url(path))
        with self._writing(path):
            while True:
                old, version = self._read_versioned(path)
                if (new := change(old)) is None:
                    return
                condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
                try:
                    self._files.call_s3("put_object", Bucket=bucket, Key=key, Body=new, **condition)
                    return
                except OSError as error:
                    answer = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
                    if answer.get("HTTPStatusCode") not in (409, 412):
                        raise
                time.sleep(random.uniform(0.01, 0.2))

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), objects.explained(self.url(folder)):
            return sorted(filter(None, map(os.path.basename, self._files.ls(self.url(folder), detail=False))))
        return []

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), objects.explained(self.url(path)):
            self._files.rm(self.url(path), recursive=True)

    @contextlib.contextmanager
    def folder(self, path: str) -> Iterator[str]:
        # A bucket cannot rename. Readers ignore a folder until the run's record names it.
        try:
            yield path
        except BaseException:
            with contextlib.suppress(TrainflowError):
                self.remove(path)
            raise

    def confirm(self, path: str, sha256: str) -> None:
        digest = hashlib.sha256()
        for chunk in self.chunks(path):
            digest.update(chunk)
        if digest.hexdigest() != sha256:
            raise TrainflowError(f"{self.url(path)} reads back differently from what was written; collect again")


def open_store(address: StoreAddress, credentials: Credentials) -> Store:
    if address.url.startswith("s3://"):
        return BucketStore(address, credentials.connection(address.connection) if address.connection else None)
    return DiskStore(address)
