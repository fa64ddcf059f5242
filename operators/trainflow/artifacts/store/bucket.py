"""A store in an S3 bucket."""

import contextlib
import functools
import os
import random
import time
import uuid
from collections.abc import Iterator
from typing import Any

from trainflow.agent import files
from trainflow.artifacts import objects, s3
from trainflow.artifacts.store import multipart
from trainflow.artifacts.store.base import RESUMABLE_FROM, Change, Send, Store, damaged, is_cut
from trainflow.errors import Busy, TrainflowError
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Connection

_UPDATE_TRIES = 50


class BucketStore(Store):
    def __init__(self, address: StoreAddress, connection: Connection | None) -> None:
        super().__init__(address)
        self._connection = connection
        self._quotes_etags = True

    @functools.cached_property
    def _files(self) -> Any:
        return objects.filesystem(self.base, self._connection)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self._files.split_path(self.url(path))
        return self._files.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def s3_folder(self, path: str) -> s3.Folder:
        return s3.Folder(self._files, self.url(path))

    def read(self, path: str) -> bytes | None:
        return self._read_versioned(path)[0]

    def _read_versioned(self, path: str) -> tuple[bytes | None, str | None, str | None]:
        """Its content, its ETag, and the mark of the update that wrote it."""
        from fsspec.asyn import sync

        with contextlib.suppress(FileNotFoundError), objects.explained(self.url(path)):
            response = self._call("get_object", path)
            marks = {name.lower(): value for name, value in response.get("Metadata", {}).items()}
            return sync(self._files.loop, response["Body"].read), response["ETag"], marks.get("update")
        return None, None, None

    def chunks(self, path: str, start: int = 0) -> Iterator[bytes]:
        with objects.explained(self.url(path)), self._files.open(self.url(path), block_size=16 << 20) as file:
            file.seek(start)
            while chunk := file.read(files.CHUNK):
                yield chunk

    def sizes(self, folder: str) -> dict[str, int]:
        top = f"{self.url(folder).removeprefix('s3://')}/"
        with objects.explained(self.url(folder)):
            found = self._files.find(top, detail=True)
        return {
            key.removeprefix(top): each["size"]
            for key, each in found.items()
            if each["type"] == "file" and key.startswith(top) and not key.endswith("/")
        }

    def copy(self, source: str, target: str) -> None:
        with objects.explained(self.url(target)):
            self._files.cp_file(self.url(source), self.url(target))

    @contextlib.contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        try:
            with objects.explained(self.url(path)):
                yield
        except FileNotFoundError:
            raise TrainflowError(f"the bucket of the store {self.base} does not exist; create it") from None

    def write(self, path: str, data: bytes) -> None:
        with self._writing(path):
            self._call("put_object", path, Body=data)

    def receive(self, path: str, size: int, send: Send) -> str:
        resumed = False
        if size < RESUMABLE_FROM:
            sha256 = self._receive_small(path, send)
        elif self._size(path) == size and (held := self._holds(path, size, send)):
            return held
        else:
            with self._writing(path), multipart.upload(self._files, self.url(path), size) as upload:
                resumed = upload.held > 0
                sha256 = send(upload.held, upload.write)
                upload.complete(None if resumed else sha256)
        if self._sha256(path) == sha256:
            return sha256
        self.remove(path)
        if resumed:  # The parts that were there are of an earlier version.
            raise damaged(self.url(path))
        raise TrainflowError(f"{self.url(path)} reads back differently from what was written; collect again")

    def _size(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), objects.explained(self.url(path)):
            return int(self._call("head_object", path)["ContentLength"])
        return None

    def update(self, path: str, change: Change) -> None:
        """A write whose reply is lost is sent again and refused. Its mark then shows that it has been made."""
        refused, mark = None, uuid.uuid4().hex
        with self._writing(path):
            for _ in range(_UPDATE_TRIES):
                old, version, last_mark = self._read_versioned(path)
                if last_mark == mark or (new := change(old)) is None:
                    return
                if version and version == refused:  # Nobody else wrote. Ceph matches an ETag only without its quotes.
                    self._quotes_etags = not self._quotes_etags
                etag = version if self._quotes_etags else version and version.strip('"')
                condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
                try:
                    self._call("put_object", path, Body=new, Metadata={"update": mark}, **condition)
                    return
                except OSError as error:
                    if (status := objects.status_of(error)) not in (409, 412):
                        raise
                    refused = version if status == 412 else None
                time.sleep(random.uniform(0.01, 0.2))
        raise Busy(f"{self.url(path)}: {_UPDATE_TRIES} conditional writes in a row were refused")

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
        except BaseException as error:
            if not is_cut(error):
                with contextlib.suppress(TrainflowError):
                    self.remove(path)
            raise

    def discard_unfinished(self, folder: str) -> None:
        with objects.explained(self.url(folder)):
            multipart.abort_all(self._files, self.url(folder))
