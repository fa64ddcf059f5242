"""Unpacks zip and tar archives, refusing any entry that would land or point outside the target."""

from __future__ import annotations

import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from typing import IO, Iterator, NamedTuple

from trainflow.agent import files, trees
from trainflow.agent.protocol.layout import Root
from trainflow.agent.protocol.requests import BULK_WORK, request


class _Member(NamedTuple):
    name: str
    mode: int
    content: IO[bytes] | None = None
    link: str | None = None


@request(BULK_WORK)
def extract_tree(root: str, tree: str, pins: str | None) -> str:
    """Publish a second tree in which each archive of `tree` is replaced by its content. Returns its name."""
    place = Root(root)
    name = f"{trees.edition(tree)[0]}-unpacked"
    with files.locked(place.lock, shared=True):
        if found := trees.find(place, name, pins):
            return found
        with trees.work_folder(place) as work:
            _extract_all(place.tree(tree), work)
            paths = sorted(path for path, _ in files.walk(work))
            if not paths:
                raise files.AgentError("the archive holds no files")
            return trees.publish(place, name, work, paths, pins)


def _extract_all(source: str, target: str) -> None:
    names = sorted(name for name, _ in files.walk(source))
    suffixes = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
    archives = names if len(names) == 1 else [name for name in names if name.lower().endswith(suffixes)]
    if not archives:
        raise files.AgentError("there is no zip or tar archive to extract; remove 'extract'")
    for name in names:
        folder = os.path.dirname(os.path.join(target, name))
        os.makedirs(folder, exist_ok=True)
        if name in archives:
            _unpack(os.path.join(source, name), folder, 0o555)
        else:
            files.remove(os.path.join(target, name))
            shutil.copy2(os.path.join(source, name), os.path.join(target, name))


@request(BULK_WORK)
def unpack_once(archive: str, target: str, sha256: str) -> None:
    """If `target` is there already, only the files that it lacks are put back, as after a purge."""
    if files.sha256_of(archive) != sha256:  # Other users may be able to write to the cache.
        raise files.AgentError(f"{archive} is not the code that was packaged; run 'trainflow gc', and train again")
    work = files.temporary_name(target)
    os.makedirs(work)
    try:
        _unpack(archive, work, 0o777)
        if not files.exists(target):
            os.rename(work, target)
        for name, _ in files.walk(work):
            if not os.path.lexists(path := os.path.join(target, name)):
                files.make_folder(os.path.dirname(path))
                os.rename(os.path.join(work, name), path)
    finally:
        files.remove(work)


def _unpack(archive: str, target: str, allowed: int) -> None:
    label = os.path.basename(archive)
    top = os.path.realpath(target)

    def inside(path: str, name: str) -> None:
        if os.path.commonpath([top, os.path.realpath(path)]) != top:
            raise files.AgentError(f"{label}: entry '{name}' escapes its folder; repack the archive without it")

    links = []
    try:
        for member in _members(archive):
            path = os.path.join(top, member.name)
            inside(path, member.name)
            if stat.S_ISDIR(member.mode):
                os.makedirs(path, exist_ok=True)
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files.remove(path)
            if member.link is not None:
                os.symlink(member.link, path)
                links.append((path, member.name))
            elif member.content:
                mode = (0o777 if member.mode & 0o100 else 0o666) & allowed
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    shutil.copyfileobj(member.content, file, files.CHUNK)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError) as error:
        reason = str(error).splitlines()[0]
        raise files.AgentError(f"{label} is not a whole zip or tar archive ({reason}); fetch it again") from None
    for path, name in links:
        inside(path, name)


def _members(archive: str) -> Iterator[_Member]:
    # A tar that ends in a zip file (a PyTorch checkpoint, say) looks like a zip to zipfile, so the first bytes decide.
    with open(archive, "rb") as file:
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                mode = stat.S_IFDIR if info.is_dir() else info.external_attr >> 16
                if info.filename.startswith("__MACOSX/"):
                    continue
                with zipped.open(info) as content:
                    link = os.fsdecode(content.read(4096)) if stat.S_ISLNK(mode) else None
                    yield _Member(info.filename, mode, content, link)
    else:
        with tarfile.open(archive) as tar:
            for entry in tar:
                if entry.isdir():
                    yield _Member(entry.name, stat.S_IFDIR)
                elif entry.issym():
                    yield _Member(entry.name, 0, link=entry.linkname)
                elif entry.isfile() or entry.islnk():
                    yield _Member(entry.name, entry.mode, tar.extractfile(entry))
