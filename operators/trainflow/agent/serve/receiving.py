"""The cluster's end of a staging: links what the cache has into a new tree, and receives the rest."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from typing import TYPE_CHECKING, Any

from trainflow.agent import files
from trainflow.agent.protocol.layout import Root
from trainflow.agent.serve.cache import digest_of, pin, publish

if TYPE_CHECKING:
    from trainflow.agent.serve.server import Peer

_READ_ONLY = 0o444


def receive(peer: Peer, root: str, source: str, listing: str, pins: str | None) -> dict[str, Any]:
    """One staging. The other side drives it with the messages that `_Staging` has methods for."""
    place = Root(root)
    with files.locked(place.lock, shared=True), contextlib.closing(_Staging(peer, place, source)) as staging:
        while True:
            (step, *arguments), body = peer.receive()
            if step == "finish":
                break
            getattr(staging, step)(body, *arguments)
        result = {"listing": listing, **staging.finish(*arguments)}
        pin(pins, result["tree"])
        files.write_json(os.path.join(place.sources, f"{source}.json"), result)
        return result


class _Staging:
    def __init__(self, peer: Peer, root: Root, source: str) -> None:
        self.peer = peer
        self.root = root
        self.work = files.temporary_name(root.tree("staging"))
        for folder in (root.objects, root.sources, root.partial, self.work):
            os.makedirs(folder, exist_ok=True)
        self.objects: dict[str, list[str]] = {}
        self.sizes: set[int] = set()
        for name in os.listdir(root.objects):
            size, sha256, _ = name.split("-", 2)
            self.objects.setdefault(sha256, []).append(name)
            self.sizes.add(int(size))
        # Which content each version of a source's file had. Appended to as files arrive, so that it survives a cut.
        self.journal_path = os.path.join(root.sources, f"{source}.log")
        self.journal = open(self.journal_path, "a+")  # noqa: SIM115
        self.journal.seek(0)
        self.known = {fields[0]: fields[1] for fields in map(str.split, self.journal) if len(fields) == 2}
        self.placed: dict[str, tuple[str, str, int, int]] = {}
        self.folders = {""}
        self.work_fd = os.open(self.work, os.O_RDONLY)
        self.objects_fd = os.open(root.objects, os.O_RDONLY)

    def close(self) -> None:
        os.close(self.work_fd)
        os.close(self.objects_fd)
        with contextlib.suppress(OSError):
            self.journal.close()
        files.remove(self.work)

    def offer(self, _: bytes, entries: list[list[Any]]) -> None:
        """Places each [path, size, version, hash or None] that is cached.

        Replies with the indexes of the rest, and whether a cached file of the same size makes each worth hashing.
        """
        wanted = [
            (index, size in self.sizes)
            for index, (path, size, version, sha256) in enumerate(entries)
            if not self._reuse(path, version, sha256 or self.known.get(version, ""))
        ]
        self.peer.reply({"wanted": wanted, "free": (status := os.statvfs(self.work)).f_bavail * status.f_frsize})

    def batch(self, body: bytes, entries: list[list[Any]]) -> None:
        """Small files, one after another in `body`."""
        view = memoryview(body)
        for path, size, version, sha256 in entries:
            data, view = view[:size], view[size:]
            self._verify(path, hashlib.sha256(data).hexdigest(), sha256)
            self._make_parent(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _READ_ONLY, dir_fd=self.work_fd)
            try:
                while data:
                    data = data[os.write(descriptor, data) :]
            finally:
                os.close(descriptor)
            self._keep(path, version, sha256)
        self.journal.flush()

    def large(self, _: bytes, path: str, version: str) -> None:
        """One file in chunks, going on from where an interrupted copy stopped."""
        partial = os.path.join(self.root.partial, version)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(partial, "a+b"))
            if not files.try_lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB) or not _is_at(file.fileno(), partial):
                file = stack.enter_context(open(partial := files.temporary_name(partial), "a+b"))
            digest = hashlib.sha256()
            file.seek(0)
            while chunk := file.read(files.CHUNK):
                digest.update(chunk)
            self.peer.reply([file.tell(), digest.hexdigest()])
            while True:
                header, chunk = self.peer.receive()
                if header is None:
                    digest.update(chunk)
                    file.write(chunk)
                elif header == "restart":
                    file.truncate(0)
                    digest = hashlib.sha256()
                else:
                    break
            file.flush()
            if digest.hexdigest() != header["sha256"]:
                os.unlink(partial)
            self._verify(path, digest.hexdigest(), header["sha256"])
            self._make_parent(path)
            os.chmod(partial, os.fstat(file.fileno()).st_mode & _READ_ONLY)
            os.rename(partial, path, dst_dir_fd=self.work_fd)
        self._keep(path, version, header["sha256"])
        self.journal.flush()

    def finish(self, single: bool, expected: str | None) -> dict[str, Any]:
        paths = sorted(self.placed)
        entries = [self.placed[path] for path in paths]
        name = digest_of((path, entry[1]) for path, entry in zip(paths, entries))
        sha256 = entries[0][1] if single else name
        size = sum(entry[2] for entry in entries)
        if expected in (None, sha256):
            stamp = hashlib.sha256(repr([entry[2:] for entry in entries]).encode()).hexdigest()
            publish(self.root, name, self.work, paths, size, stamp)
        if len(self.known) > 2 * len(entries):
            files.write(self.journal_path, "".join(f"{entry[0]} {entry[1]}\n" for entry in entries).encode())
        return {"tree": name, "sha256": sha256, "bytes": size}

    def _make_parent(self, path: str) -> None:
        if (folder := path.rpartition("/")[0]) not in self.folders:
            os.makedirs(os.path.join(self.work, folder), exist_ok=True)
            self.folders.add(folder)

    def _verify(self, path: str, found: str, sent: str) -> None:
        if found != sent:
            raise files.AgentError(f"{path} was damaged on its way (SHA-256 {found}, sent as {sent}); try again")

    def _reuse(self, path: str, version: str, sha256: str) -> bool:
        for name in self.objects.get(sha256, ()):
            try:
                status = os.stat(name, dir_fd=self.objects_fd)
            except FileNotFoundError:
                continue
            if name != f"{status.st_size}-{sha256}-{status.st_mtime_ns}":
                files.remove(os.path.join(self.root.objects, name))
                continue
            self._make_parent(path)
            try:
                os.link(name, path, src_dir_fd=self.objects_fd, dst_dir_fd=self.work_fd)
            except OSError:  # Too many links to one file.
                import shutil

                shutil.copy2(os.path.join(self.root.objects, name), os.path.join(self.work, path))
            self._note(path, version, sha256, status)
            return True
        return False

    def _keep(self, path: str, version: str, sha256: str) -> None:
        status = os.stat(path, dir_fd=self.work_fd)
        if sha256 not in self.objects or not all(
            os.path.exists(f"{self.root.objects}/{n}") for n in self.objects[sha256]
        ):
            name = f"{status.st_size}-{sha256}-{status.st_mtime_ns}"
            # Without hard links nothing is cached per file, but the tree is still whole.
            with contextlib.suppress(OSError):
                os.link(path, name, src_dir_fd=self.work_fd, dst_dir_fd=self.objects_fd)
            self.objects[sha256] = [name]
        self._note(path, version, sha256, status)

    def _note(self, path: str, version: str, sha256: str, status: os.stat_result) -> None:
        self.placed[path] = (version, sha256, status.st_size, status.st_mtime_ns)
        if self.known.get(version) != sha256:
            self.journal.write(f"{version} {sha256}\n")


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
