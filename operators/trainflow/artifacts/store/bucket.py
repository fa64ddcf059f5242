"""A store in an S3 bucket."""

import contextlib
import functools
import hashlib
import os
import random
import time
from collections.abc import Iterator
from typing import Any

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.artifacts.store.base import Change, Store, Write
from trainflow.errors import TrainflowError
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Connection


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
