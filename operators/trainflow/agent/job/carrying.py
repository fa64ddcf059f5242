"""Copies files between the hosts of a job, straight from one to the other and verified by hash."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from typing import BinaryIO, Sequence

from trainflow.agent import files
from trainflow.agent.checkpoints.areas import Folder
from trainflow.agent.job.calls import Peer
from trainflow.agent.job.link import prove
from trainflow.agent.processes import background, in_parallel
from trainflow.agent.protocol.requests import BULK_WORK, Disk, request
from trainflow.agent.serve import storage

_SILENCE = 60


def carry(
    source: Folder, names: Sequence[str], disks: Sequence[Disk], target: str, older_than: str | None = None
) -> None:
    """Copy the latest version of each file into `target` on all `disks`. `older_than` is as in `storage.copy`."""
    by_holder: dict[Disk, list[str]] = {}
    for name in names:
        if not (copies := source.copies.get(name)):
            raise files.AgentError(f"{source.path}/{name} is gone")
        by_holder.setdefault(next(disk for disk in copies if copies[disk] == source.stamp(name)), []).append(name)

    def between(pair: tuple[Disk, Disk]) -> None:
        holder, disk = pair
        paths, targets = ([f"{top}/{name}" for name in by_holder[holder]] for top in (source.path, target))
        if not (isinstance(holder, Peer) and holder is not disk):
            disk.call(storage.copy, list(zip(paths, targets)), older_than)
            return
        token, stamps = os.urandom(16).hex(), [source.stamp(name) for name in by_holder[holder]]
        port = holder.call(offer, holder.address, token, [(path, *stamp[:2]) for path, stamp in zip(paths, stamps)])
        disk.call(take, holder.address, port, token, list(zip(targets, (stamp.size for stamp in stamps))), older_than)

    in_parallel(between, [(holder, disk) for disk in disks for holder in by_holder])


@request()
def offer(address: str, token: str, wanted: list[tuple[str, int, int]]) -> int:
    """Send these files, each with its size and time, once to whoever knows `token`. Returns the port."""
    server = socket.create_server((address, 0))
    server.settimeout(_SILENCE)

    def serve() -> None:
        with contextlib.suppress(OSError), server, server.accept()[0] as connection:
            connection.settimeout(_SILENCE)
            for path, size, modified in wanted if prove(connection, token, b"giver", b"taker") else ():
                with open(path, "rb") as file:
                    digest = hashlib.sha256()
                    while chunk := file.read(min(files.CHUNK, size - file.tell())):
                        digest.update(chunk)
                        connection.sendall(chunk)
                    status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != (size, modified):
                    return
                connection.sendall(digest.digest())

    port = int(server.getsockname()[1])
    background(serve)
    return port


@request(BULK_WORK)
def take(address: str, port: int, token: str, targets: list[tuple[str, int]], older_than: str | None) -> None:
    with socket.create_connection((address, port), _SILENCE) as connection:
        if not prove(connection, token, b"taker", b"giver"):
            raise files.AgentError(f"{address} is not the host that offered the files")
        with connection.makefile("rb") as stream:
            for path, size in targets:
                with storage.replacing(path, older_than) as temporary:
                    _receive(stream, temporary, size, path)


def _receive(stream: BinaryIO, temporary: str, size: int, path: str) -> None:
    digest = hashlib.sha256()
    with open(temporary, "wb") as file:
        while chunk := stream.read(min(files.CHUNK, size - file.tell())):
            digest.update(chunk)
            file.write(chunk)
    if stream.read(digest.digest_size) != digest.digest():
        raise files.AgentError(f"{path} changed or was cut short on its way from another host")
