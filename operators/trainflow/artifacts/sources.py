"""Lists and reads what is to be staged: local files, object stores and HTTP."""

import contextlib
import hashlib
import os
import posixpath
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.artifacts.patterns import rules, split_glob
from trainflow.errors import TrainflowError, Unreachable
from trainflow.spec.hiding import hide
from trainflow.spec.keys.inputs import Dataset
from trainflow.transport.credentials import Connection, Credentials

_ANY = (Exception,)
"""Each fsspec back end has error types of its own."""


class SourceFile(NamedTuple):
    path: str
    size: int | None
    version: str
    """Changes whenever the content may have, and is cheap to get. Safe as a file name."""
    sha256: str | None = None


class Missing(TrainflowError):
    """The source is not there or holds nothing, which is no error for an optional dataset."""


@dataclass(frozen=True)
class Source:
    address: str
    files: Sequence[SourceFile]
    read: Callable[[SourceFile], Iterator[bytes]]
    include: Sequence[str] = ()
    """Together with the address, this identifies the source in the cluster's cache."""
    single: bool = False
    """The address names one file, so the dataset's path is that file and not a folder."""
    over_network: bool = False
    """Reading costs a download, so files are fetched several at a time and never only to be hashed."""


def in_memory(name: str, data: bytes) -> Source:
    sha256 = hashlib.sha256(data).hexdigest()
    return Source(name, [SourceFile(name, len(data), sha256, sha256)], lambda _: iter([data]), single=True)


def open_source(dataset: Dataset, credentials: Credentials) -> Source:
    if not dataset.source:
        raise Missing("no source was given")
    address = dataset.source.removeprefix("file://")
    connection = credentials.connection(dataset.connection) if dataset.connection else None
    if address.startswith(("http://", "https://")):
        source = _http(address, connection, dataset.sha256)
    elif "://" in address:
        source = _bucket(address, connection, dataset.include)
    else:
        source = _local(address, dataset.include)
    if all(file.size == 0 for file in source.files):
        matching = f" that match {', '.join(dataset.include)}" if dataset.include else ""
        raise Missing(f"{source.address} is empty: it has no files with content{matching}")
    return source


def unreadable(error: Exception, message: str) -> TrainflowError:
    return (Unreachable if files.is_passing(error) else TrainflowError)(message)


def _exists(path: str) -> bool:
    """os.path.exists says no while a file server is away, and an optional dataset would be left out."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        if files.is_passing(error):
            raise Unreachable(f"cannot read {files.explain(error)}") from None
        return False


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def _local(address: str, include: Sequence[str]) -> Source:
    base, glob = (address, []) if _exists(address) else split_glob(address)
    single = os.path.isfile(base)
    folder = os.path.dirname(base) if single else base

    def read(file: SourceFile) -> Iterator[bytes]:
        path = f"{folder}/{file.path}"
        try:
            with open(path, "rb", 0) as stream:
                left = file.size or 0
                while left and (chunk := stream.read(min(left, files.CHUNK))):
                    left -= len(chunk)
                    yield chunk
                changed = _version(os.fstat(stream.fileno())) != file.version
        except OSError as error:
            raise unreadable(error, f"cannot read {path}: {error.strerror}") from None
        if changed:
            raise TrainflowError(f"{path} changed while it was being copied; run again once it is written")

    if not _exists(base):
        raise Missing(f"{address} does not exist; check the path, which starts from the file that holds it")
    try:
        found = [(os.path.basename(base), os.stat(base))] if single else files.walk_dataset(base, rules(glob, include))
        listed = sorted(SourceFile(path, status.st_size, _version(status)) for path, status in found)
    except (OSError, files.AgentError) as error:
        raise unreadable(error, f"cannot read {files.explain(error)}") from None
    return Source(address, listed, read, include, single)


def _bucket(address: str, connection: Connection | None, include: Sequence[str]) -> Source:
    filesystem = objects.filesystem(address, connection)
    url, glob = split_glob(address)
    base = url.partition("://")[2]
    found = {}
    with contextlib.suppress(FileNotFoundError), objects.explained(address, _ANY):
        found = filesystem.find(url, detail=True)
    if not found:
        raise Missing(f"{address} does not exist; check the address and its 'connection'")
    single = list(found) == [base]
    folder = posixpath.dirname(base) if single else base
    selection = rules(glob, include)
    listed = []
    for key, info in sorted(found.items()):
        path = key.removeprefix(f"{folder}/")
        if key.endswith("/") or key == folder or not (single or files.selected(path, selection)):
            continue
        if {"", ".", ".."} & set(path.split("/")):
            raise TrainflowError(f"the key '{key}' cannot be a file's path; rename it, or leave it out with 'include'")
        marks = [key, *(info.get(name) for name in ("size", "ETag", "etag", "LastModified", "mtime", "last_modified"))]
        listed.append(SourceFile(path, info["size"], hashlib.sha256(repr(marks).encode()).hexdigest()[:32]))

    def read(file: SourceFile) -> Iterator[bytes]:
        path = f"{folder}/{file.path}"
        try:
            with objects.explained(address, _ANY), filesystem.open(path, block_size=16 << 20) as stream:
                while chunk := stream.read(files.CHUNK):
                    yield chunk
        except FileNotFoundError:
            raise TrainflowError(f"{path} was deleted while it was being copied; run again") from None

    return Source(address.rstrip("/"), listed, read, include, single, over_network=True)


def _http(url: str, connection: Connection | None, sha256: str | None) -> Source:
    import httpx

    parts = urlsplit(url)
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # The query may hold a signature.
    extra = connection.extra if connection else {}
    headers = {name: str(value) for name, value in extra.items()}
    auth = (connection.login, connection.password or "") if connection and connection.login else None

    def add_headers(request: httpx.Request) -> None:
        """They may hold a key, so a redirect to another origin goes without them. httpx sees to the login."""
        first, there = httpx.URL(url), request.url
        for name in headers:
            request.headers.pop(name, None)
        if (there.host, there.port) == (first.host, first.port) and there.scheme in (first.scheme, "https"):
            request.headers.update(headers)
        request.headers["Accept-Encoding"] = "identity"

    @contextlib.contextmanager
    def get() -> Iterator[httpx.Response]:
        try:
            client = httpx.Client(auth=auth, follow_redirects=True, timeout=60, event_hooks={"request": [add_headers]})
            with client, client.stream("GET", url) as response:
                answer = f"{shown} answered {response.status_code} {response.reason_phrase}"
                if response.status_code in (404, 410):
                    raise Missing(f"{answer}; check the address")
                if objects.is_passing_status(response.status_code):
                    raise Unreachable(answer)
                if not response.is_success:
                    raise TrainflowError(f"{answer}; check the address and its 'connection'")
                yield response
        except (httpx.InvalidURL, httpx.TooManyRedirects, httpx.UnsupportedProtocol) as error:
            raise TrainflowError(f"cannot fetch {shown}: {hide(str(error))}; check the address") from None
        except httpx.HTTPError as error:
            raise Unreachable(f"cannot fetch {shown}: {hide(str(error))}") from None

    def read(_: SourceFile) -> Iterator[bytes]:
        with get() as response:
            yield from response.iter_raw(files.CHUNK)

    with get() as response:
        length = response.headers.get("content-length")
        # With no ETag, date or `sha256` to show that the file is unchanged, it is fetched again each time.
        mark = response.headers.get("etag") or response.headers.get("last-modified") or sha256 or uuid.uuid4()
    version = hashlib.sha256(f"{url} {length} {mark} {sha256}".encode()).hexdigest()[:32]
    name = posixpath.basename(unquote(parts.path)).strip(".") or "download"
    file = SourceFile(name, int(length) if length else None, version)
    return Source(shown, [file], read, single=True, over_network=True)
