"""An upload to S3 in parts. The server keeps the parts of one that is cut, and the next one goes on from them."""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

from trainflow.artifacts import objects
from trainflow.artifacts.store.base import damaged, is_cut
from trainflow.errors import Unreachable

SMALLEST_PART = 32 << 20
_MOST_PARTS = 9000
"""S3 takes 10,000. The rest are for a file that has grown since it was listed."""


def part_size(size: int) -> int:
    """All parts but the last are alike, as some servers demand."""
    return SMALLEST_PART * max(1, math.ceil(size / _MOST_PARTS / SMALLEST_PART))


class Upload:
    def __init__(self, files: Any, url: str, size: int) -> None:
        bucket, key, _ = files.split_path(url)
        self._url = url
        self._part_size = part_size(size)
        call = functools.partial(files.call_s3, Bucket=bucket, Key=key)
        earlier = [each["UploadId"] for each in _unfinished(files, bucket, key) if each["Key"] == key]
        self.id = (earlier or [call("create_multipart_upload")["UploadId"]])[-1]
        self._call = functools.partial(call, UploadId=self.id)
        self.earlier = {part["PartNumber"]: part for part in self._listed_parts()} if earlier else {}
        self._parts = list(self._whole_parts())
        self._buffer = bytearray()
        self._digest = hashlib.sha256()
        self.held = len(self._parts) * self._part_size

    def write(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._buffer += chunk
        while len(self._buffer) >= self._part_size:
            self._send_part()

    def complete(self, sha256: str | None) -> None:
        """Refuses to if what `write` was given has another hash."""
        if sha256 not in (None, self._digest.hexdigest()):
            self.abort()
            raise damaged(self._url)
        if self._buffer or not self._parts:
            self._send_part()
        self.join(self._parts)

    def join(self, parts: list[dict[str, Any]]) -> None:
        self._ask("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        with contextlib.suppress(Exception):  # `abort_all` has another go.
            self._call("abort_multipart_upload")

    def _send_part(self) -> None:
        number = len(self._parts) + 1
        answer = self._ask("upload_part", PartNumber=number, Body=bytes(memoryview(self._buffer)[: self._part_size]))
        self._parts.append({"PartNumber": number, "ETag": answer["ETag"]})
        del self._buffer[: self._part_size]

    def _whole_parts(self) -> Iterator[dict[str, Any]]:
        """Those from the first on that have no gap between them."""
        for number in itertools.count(1):
            if self.earlier.get(number, {}).get("Size") != self._part_size:
                return
            yield {"PartNumber": number, "ETag": self.earlier[number]["ETag"]}

    def _listed_parts(self) -> Iterator[dict[str, Any]]:
        number, more = 0, True
        while more:
            try:
                page = self._call("list_parts", PartNumberMarker=number)
            except (FileNotFoundError, PermissionError):
                return
            for part in page.get("Parts", ()):
                number = part["PartNumber"]
                yield part
            more = bool(page.get("IsTruncated"))

    def _ask(self, method: str, **arguments: Any) -> Any:
        try:
            with objects.explained(self._url):
                return self._call(method, **arguments)
        except FileNotFoundError:  # Another copy has finished it, or the bucket's lifecycle rule has removed it.
            raise Unreachable(f"the upload of {self._url} is gone from the server") from None


@contextlib.contextmanager
def upload(files: Any, url: str, size: int) -> Iterator[Upload]:
    started = Upload(files, url, size)
    try:
        yield started
    except BaseException as error:
        if not is_cut(error):
            started.abort()
        raise


def abort_all(files: Any, folder: str) -> None:
    bucket, prefix, _ = files.split_path(folder)
    for each in _unfinished(files, bucket, f"{prefix}/"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            files.call_s3("abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"])


def _unfinished(files: Any, bucket: str, prefix: str) -> list[dict[str, Any]]:
    """Listing them is a right of its own. Without it, every upload starts from the beginning."""
    with contextlib.suppress(PermissionError):
        return list(files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", ()))
    return []
