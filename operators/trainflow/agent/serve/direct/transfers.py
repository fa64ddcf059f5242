"""The conversation in which the controller hands a node its tasks, renews their URLs, and hears of their ends."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Sequence

from trainflow.agent import files
from trainflow.agent.protocol.requests import SCAN, request
from trainflow.agent.protocol.transfers import Download, Network, Piece
from trainflow.agent.serve.direct import uploads
from trainflow.agent.serve.direct.client import Client
from trainflow.agent.serve.direct.downloads import Downloads

_AT_ONCE = 16
_REPORT_SECONDS = 0.5


@request(SCAN)
class Transfers:
    def __init__(self, network: Network) -> None:
        self._client = Client(Network(*network))
        self._urls: dict[str, str] = {}
        self._downloads = Downloads(self._client, self._urls.__getitem__, self._count)
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._changed = threading.Condition()
        self._open = self._enough = self._bytes = 0
        self._results: dict[str, str] = {}
        self._error: BaseException | None = None

    def close(self) -> None:
        self._client.close()
        self._threads.shutdown()
        self._downloads.close()

    def link(self, urls: dict[str, str]) -> None:
        """The URLs of tasks that follow, or fresh ones for those that are under way."""
        self._urls.update(urls)

    def download(self, wanted: Sequence[Download], partial: str) -> None:
        files.make_folder(partial)
        for each in map(Download._make, wanted):
            self._start(each.key, self._downloads.fetch, each, partial)

    def upload(self, pieces: Sequence[Piece]) -> None:
        for piece in map(Piece._make, pieces):
            url = functools.partial(self._urls.__getitem__, piece.key)
            self._start(piece.key, uploads.upload, self._client, url, piece, self._count)

    def hash_files(self, pieces: Sequence[Piece]) -> None:
        for piece in map(Piece._make, pieces):
            self._start(piece.key, uploads.sha256_of, piece)

    def hash_objects(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._start(key, self._downloads.sha256_of, key)

    def answers(self, key: str) -> bool:
        """Raises if the object cannot be read."""
        self._client.request("GET", lambda: self._urls[key], {"Range": "bytes=0-0"}, lambda response: response.read(1))
        return True

    def wait(self, left: int) -> tuple[int, dict[str, str]]:
        """For a moment, or until only `left` tasks are open. Returns the bytes and the results since the last call."""
        with self._changed:
            self._enough = left
            self._changed.wait_for(lambda: self._open <= left or self._error, _REPORT_SECONDS)
            if self._error:
                raise self._error
            news, self._bytes, self._results = (self._bytes, self._results), 0, {}
        for key in news[1]:
            self._urls.pop(key, None)
        return news

    def _count(self, size: int) -> None:
        with self._changed:
            self._bytes += size

    def _start(self, key: str, work: Callable[..., str], *arguments: Any) -> None:
        def run() -> None:
            result, error = "", None
            try:
                result = "" if self._error or self._client.closed.is_set() else work(*arguments)
            except Exception as failure:
                error = failure
            with self._changed:
                self._open, self._error, self._results[key] = self._open - 1, self._error or error, result
                if self._error or self._open <= self._enough:
                    self._changed.notify()

        with self._changed:
            self._open += 1
        self._threads.submit(run)
