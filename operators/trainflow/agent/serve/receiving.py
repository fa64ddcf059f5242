"""The cluster's end of a staging: links what the cache has into a new tree, and receives the rest."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from typing import Optional, Sequence, Tuple

from trainflow.agent import files, trees
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.replies import Tree
from trainflow.agent.protocol.requests import BULK_WORK, SCAN, request
from trainflow.agent.serve.cache import digest_of
from trainflow.agent.serve.partial import PartialFile
from trainflow.agent.serve.versions import Versions

_READ_ONLY = 0o444

Offered = Tuple[str, Optional[int], str, Optional[str]]
"""A file's path, size, version at its source, and SHA-256 if that is known."""


@request(BULK_WORK)
class Staging:
    """Builds one tree. The controller calls `offer`, sends what is lacking, and calls `finish`."""

    def __init__(self, root_path: str, source: str) -> None:
        self.root = root = Root(root_path)
        self.source = source
        self.held = contextlib.ExitStack()
        self.held.enter_context(files.locked(root.lock, shared=True))
        self.work = self.held.enter_context(trees.work_folder(root))
        for folder in (root.objects, root.sources, root.partial):
            files.make_folder(folder)
        self.objects: dict[str, list[str]] = {}
        self.sizes: set[int] = set()
        for name in os.listdir(root.objects):
            size, sha256, _ = name.split("-", 2)
            self.objects.setdefault(sha256, []).append(name)
            self.sizes.add(int(size))
        self.versions = Versions(root.sources, source)
        self.held.enter_context(self.versions.log)
        self.placed: dict[str, tuple[str, str, int, int]] = {}
        self.folders = {""}
        self.work_fd = os.open(self.work, os.O_RDONLY)
        self.objects_fd = os.open(root.objects, os.O_RDONLY)

    def close(self) -> None:
        os.close(self.work_fd)
        os.close(self.objects_fd)
        with contextlib.suppress(OSError):
            self.held.close()

    def offer(self, entries: Sequence[Offered]) -> list[tuple[int, bool]]:
        """Links the cached files. Returns the index of each other one, and whether its size is in the cache."""
        return [
            (index, size in self.sizes)
            for index, (path, size, version, sha256) in enumerate(entries)
            if not self._reuse(path, version, sha256 or self.versions.known.get(version, ""))
        ]

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.work).free

    @request(SCAN)
    def batch(self, entries: list[tuple[str, int, str, str]], body: bytes, /) -> None:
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
        self.versions.log.flush()

    def begin_large(self, version: str) -> tuple[int, str]:
        """Opens a file that comes in chunks. Returns the size and hash of what an interrupted copy left of it."""
        self.large = PartialFile(os.path.join(self.root.partial, version))
        self.held.callback(self.large.abandon)
        return self.large.file.tell(), self.large.digest.hexdigest()

    def restart_large(self) -> None:
        self.large.restart()

    @request()
    def append(self, chunk: bytes, /) -> None:
        self.large.append(chunk)

    def end_large(self, path: str, version: str, sha256: str) -> None:
        large = self.large
        large.file.close()
        if large.digest.hexdigest() != sha256:
            os.unlink(large.path)
        self._verify(path, large.digest.hexdigest(), sha256)
        self._make_parent(path)
        os.chmod(large.path, os.stat(large.path).st_mode & _READ_ONLY)
        os.rename(large.path, path, dst_dir_fd=self.work_fd)
        self._keep(path, version, sha256)
        self.versions.log.flush()

    def finish(self, listing: str, single: bool, expected: str | None, pins: str | None) -> Tree:
        paths = sorted(self.placed)
        entries = [self.placed[path] for path in paths]
        name = digest_of((path, entry[1]) for path, entry in zip(paths, entries))
        sha256 = entries[0][1] if single else name
        size = sum(entry[2] for entry in entries)
        if expected in (None, sha256):
            found = trees.find(self.root, name, pins)
            name = found or trees.publish(self.root, name, self.work, paths, pins, [entry[2:] for entry in entries])
        self.versions.finish((entry[:2] for entry in entries), len(entries))
        tree = Tree(listing=listing, tree=name, sha256=sha256, bytes=size)
        files.write_json(self.root.last_tree(self.source), tree)
        return tree

    def _make_parent(self, path: str) -> None:
        folder = path.rpartition("/")[0]
        if folder not in self.folders:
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
            except FileNotFoundError:  # `gc` has just removed it.
                continue
            except OSError:  # Too many links to one file.
                shutil.copy2(os.path.join(self.root.objects, name), os.path.join(self.work, path))
            self._note(path, version, sha256, status)
            return True
        return False

    def _keep(self, path: str, version: str, sha256: str) -> None:
        status = os.stat(path, dir_fd=self.work_fd)
        cached = self.objects.get(sha256)
        if not cached or not all(os.path.exists(f"{self.root.objects}/{name}") for name in cached):
            name = f"{status.st_size}-{sha256}-{status.st_mtime_ns}"
            # Without hard links nothing is cached per file, but the tree is still whole.
            with contextlib.suppress(OSError):
                os.link(path, name, src_dir_fd=self.work_fd, dst_dir_fd=self.objects_fd)
            self.objects[sha256] = [name]
        self._note(path, version, sha256, status)

    def _note(self, path: str, version: str, sha256: str, status: os.stat_result) -> None:
        self.placed[path] = (version, sha256, status.st_size, status.st_mtime_ns)
        self.versions.note(version, sha256)
