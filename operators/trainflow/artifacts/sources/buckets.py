"""Objects in S3, or at any other address that fsspec knows."""

import contextlib
import hashlib
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.artifacts.s3 import Folder
from trainflow.artifacts.sources.base import Links, Listing, Missing, Source, SourceFile, checked_path
from trainflow.errors import TrainflowError
from trainflow.transport.credentials import Connection

_ANY = (Exception,)
"""Each fsspec back end has error types of its own."""
_MARKS = ("size", "ETag", "etag", "LastModified", "mtime", "last_modified")


def in_bucket(address: str, connection: Connection | None, include: Sequence[str]) -> Source:
    filesystem, (url, glob) = objects.filesystem(address, connection), split_glob(address)
    is_s3, base, selection = url.startswith("s3://"), url.partition("://")[2].rstrip("/"), rules(glob, include)
    found = _find(address, filesystem, url, is_s3)
    if not (first := list(itertools.islice(found, 2))):
        raise Missing(f"{address} does not exist; check the address and its 'connection'")
    single = [key for key, _ in first] == [base]
    folder = posixpath.dirname(base) if single else base

    def selected() -> Iterator[SourceFile]:
        for key, info in itertools.chain(first, found):
            path = key.removeprefix(f"{folder}/")
            if not key.endswith("/") and key != folder and (single or files.selected(path, selection)):
                version = hashlib.sha256(repr([key, *map(info.get, _MARKS)]).encode()).hexdigest()[:32]
                yield SourceFile(checked_path(path, key), info["size"], version, etag=info.get("ETag", "").strip('"'))

    def read(file: SourceFile) -> Iterator[bytes]:
        path = f"{folder}/{file.path}"
        try:
            with objects.explained(address, _ANY), filesystem.open(path, block_size=16 << 20) as stream:
                while chunk := stream.read(files.CHUNK):
                    yield chunk
        except FileNotFoundError:
            raise TrainflowError(f"{path} was deleted while it was being copied; run again") from None

    links = links_to(Folder(filesystem, f"s3://{folder}")) if is_s3 else None
    return Source(address.rstrip("/"), Listing(selected()), read, include, single, over_network=True, links=links)


def links_to(folder: Folder) -> Links:
    return Links(lambda file: folder.sign("GET", file.path), folder.verify)


def _find(address: str, filesystem: Any, url: str, is_s3: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """S3 is listed page by page, since fsspec would hold over a kilobyte for each object."""
    with contextlib.suppress(FileNotFoundError), objects.explained(address, _ANY):
        if not is_s3:
            yield from sorted(filesystem.find(url, detail=True).items())
            return
        folder, name, is_empty = Folder(filesystem, url), url.partition("://")[2].rstrip("/"), True
        for path, info in folder.objects():
            is_empty = False
            yield f"{name}/{path}", {**info, "size": info["Size"]}
        if is_empty and (info := filesystem.info(url))["type"] == "file":
            yield name, info
