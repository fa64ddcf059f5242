"""Hashes and uploads pieces of a file. Each is read from the disk as it goes, so none is held in memory."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import http.client
import os
import socket
from typing import Any, BinaryIO, Callable

from trainflow.agent import caching, files
from trainflow.agent.protocol.transfers import Piece
from trainflow.agent.serve.direct.client import Client


def sha256_of(piece: Piece) -> str:
    return _while_unchanged(piece, lambda file: _digest(file, piece, hashlib.sha256()).hex())


def upload(client: Client, url: Callable[[], str], piece: Piece, count: Callable[[int], None]) -> str:
    """Returns the piece's MD5 and the server's ETag for it, with a space between."""

    def read(response: http.client.HTTPResponse) -> str:
        response.read()
        return (response.getheader("ETag") or "").strip('"')

    def send(file: BinaryIO) -> str:
        md5 = _digest(file, piece, hashlib.new("md5", usedforsecurity=False))
        if piece.held == md5.hex():
            return f"{piece.held} {piece.held}"

        def write(connection: socket.socket) -> None:
            file.seek(piece.start)
            if piece.length and connection.sendfile(file, piece.start, piece.length) < piece.length:
                raise FileNotFoundError

        headers = {"Content-Length": str(piece.length), "Content-MD5": base64.b64encode(md5).decode()}
        etag = client.request("PUT", url, headers, read, write)
        count(piece.length)
        return f"{md5.hex()} {etag}"

    return _while_unchanged(piece, send)


def _while_unchanged(piece: Piece, work: Callable[[BinaryIO], str]) -> str:
    """A file that is written meanwhile also makes the server refuse it, which is then no error."""

    def is_unchanged() -> bool:
        status = os.stat(piece.path)
        return (status.st_size, status.st_mtime_ns) == tuple(piece.stamp)

    caching.refresh(piece.path)
    with contextlib.suppress(FileNotFoundError), open(piece.path, "rb", 0) as file:
        try:
            result = work(file) if is_unchanged() else ""
        except OSError:
            if is_unchanged():
                raise
            return ""
        return result if is_unchanged() else ""
    return ""


def _digest(file: BinaryIO, piece: Piece, digest: Any) -> bytes:
    left = piece.length
    file.seek(piece.start)
    while left and (chunk := file.read(min(left, files.CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return bytes(digest.digest())
