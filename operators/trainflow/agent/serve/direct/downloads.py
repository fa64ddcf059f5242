"""Downloads an object: a large one in ranges, several at once, and appended in order so that a cut loses little."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import http.client
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable

from trainflow.agent import files
from trainflow.agent.protocol.transfers import Download
from trainflow.agent.serve.direct.client import Client
from trainflow.agent.serve.partial import PartialFile

RANGE = 8 << 20
_RANGES_AT_ONCE = 12
_LARGE_AT_ONCE = 4
_WRITE = 1 << 17
"""For larger writes, Linux looks for large free pages, which is slow in a virtual machine."""
_OVERLAP = 1 << 16
"""This much of an earlier copy is fetched again. A machine that loses power may leave zeros at a file's end."""


class Downloads:
    def __init__(self, client: Client, url: Callable[[str], str], count: Callable[[int], None]) -> None:
        self._client = client
        self._url = url
        self._count = count
        self._last_folder = ""
        self._large: set[str] = set()
        self._buffers: list[bytearray] = []  # Reused, since fresh memory costs more than filling it.
        self._turn = threading.Semaphore(_LARGE_AT_ONCE)
        self._ranges = ThreadPoolExecutor(_RANGES_AT_ONCE)
        self._hashing = ThreadPoolExecutor(_LARGE_AT_ONCE)

    def close(self) -> None:
        self._ranges.shutdown()
        self._hashing.shutdown()

    def fetch(self, wanted: Download, partial: str) -> str:
        """A copy that is cut waits in the folder `partial`."""
        size, data = wanted.size, b""
        if size is None or 0 < size <= RANGE:
            data, size = self._range(wanted, 0, RANGE if size is None else None)
        if (folder := os.path.dirname(wanted.path)) != self._last_folder:
            files.make_folder(folder)
            self._last_folder = folder
        if size > len(data):
            with self._turn:
                return self._fetch_large(wanted._replace(size=size), size, partial)
        files.write_read_only(wanted.path, data)
        self._count(size)
        return hashlib.sha256(data).hexdigest()

    def _fetch_large(self, wanted: Download, size: int, partial: str) -> str:
        large = PartialFile(os.path.join(partial, wanted.version))
        window: collections.deque[Future[bytearray]] = collections.deque()
        self._large.add(wanted.key)
        try:
            if not self._goes_on(wanted, large, size):
                large.restart()
            for start in range(large.size, size, RANGE):
                window.append(self._ranges.submit(self._buffered, wanted, start, min(RANGE, size - start)))
                while len(window) >= _RANGES_AT_ONCE // len(self._large):
                    self._append(large, window.popleft())
            while window:
                self._append(large, window.popleft())
            large.keep_as(wanted.path)
            return large.digest.hexdigest()
        finally:
            self._large.remove(wanted.key)
            large.abandon()

    def _goes_on(self, wanted: Download, large: PartialFile, size: int) -> bool:
        start = max(0, large.size - _OVERLAP)
        if not 0 < large.size <= size:
            return False
        return self._range(wanted, start, large.size - start)[0] == os.pread(large.file.fileno(), _OVERLAP, start)

    def _append(self, large: PartialFile, coming: Future[bytearray]) -> None:
        hashed = self._hashing.submit(large.digest.update, buffer := coming.result())
        for start in range(0, len(buffer), _WRITE):
            large.file.write(memoryview(buffer)[start : start + _WRITE])
        hashed.result()
        self._count(len(buffer))
        if len(buffer) == RANGE:
            self._buffers.append(buffer)

    def _buffered(self, wanted: Download, start: int, length: int) -> bytearray:
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = self._buffers.pop() if length == RANGE else None
        self._range(wanted, start, length, buffer := buffer or bytearray(length))
        return buffer

    def _range(
        self, wanted: Download, start: int, length: int | None, into: bytearray | None = None
    ) -> tuple[bytes, int]:
        """Also the size of the whole object."""

        def read(response: http.client.HTTPResponse) -> tuple[bytes, int]:
            if response.status == 416:  # An empty object has no range.
                response.read()
                return self._checked(wanted, b"", 0, wanted.etag)
            whole = (response.getheader("Content-Range") or "").rpartition("/")[2]
            if length and not whole and (start or (response.length or 0) > length):
                raise files.AgentError(f"the server of {wanted.key} sends no ranges; set 'transfer: worker'")
            is_short = into is not None and response.readinto(into) < len(into)
            data = response.read()
            checked = self._checked(wanted, data, int(whole or len(data)), response.getheader("ETag") or "")
            if is_short:
                raise http.client.IncompleteRead(b"")
            return checked

        headers = {"Range": f"bytes={start}-{start + length - 1}"} if length else {}
        return self._client.request("GET", lambda: self._url(wanted.key), headers, read)

    def _checked(self, wanted: Download, data: bytes, size: int, etag: str) -> tuple[bytes, int]:
        if wanted.size not in (None, size) or (wanted.etag and etag and wanted.etag != etag.strip('"')):
            raise files.AgentError(f"{wanted.key} changed while it was being copied; run again once it is written")
        return data, size

    def sha256_of(self, key: str) -> str:
        """Of an object, which is not kept."""

        def read(response: http.client.HTTPResponse) -> str:
            digest = hashlib.sha256()
            while chunk := response.read(files.CHUNK):
                digest.update(chunk)
            if response.length:
                raise http.client.IncompleteRead(b"")
            return digest.hexdigest()

        return self._client.request("GET", lambda: self._url(key), {}, read)
