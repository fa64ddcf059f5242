"""A folder in S3, for work on very many objects: listing them page by page, and signing URLs for them."""

import contextlib
import functools
import hashlib
import hmac
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from trainflow.artifacts import objects
from trainflow.errors import TrainflowError

URL_SECONDS = 900
"""How long a signed URL is good for."""


class _Signing(NamedTuple):
    """What the URLs of one moment share."""

    at: float
    query: dict[str, str]
    preamble: str
    key: bytes


class Folder:
    def __init__(self, filesystem: Any, url: str) -> None:
        self.filesystem = filesystem
        self.url = url.rstrip("/")
        self._bucket, _, inside = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{inside}/" if inside else ""
        self._signing: _Signing | None = None

    @property
    def verify(self) -> bool | str:
        verify: bool | str | None = self.filesystem.client_kwargs.get("verify")
        return True if verify is None else verify

    def objects(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each one's path from here, and what the listing says of it."""
        following: dict[str, str] = {}
        while True:
            with objects.explained(self.url):
                ask = {"Bucket": self._bucket, "Prefix": self._prefix, **following, **self.filesystem.req_kw}
                page = self.filesystem.call_s3("list_objects_v2", **ask)
            yield from ((each["Key"].removeprefix(self._prefix), each) for each in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def sign(self, method: str, path: str, **query: str) -> str:
        """Signature Version 4. botocore takes longer to sign a small object than a node does to fetch it."""
        scheme, host, top, _ = self._endpoint
        target = top + quote(self._prefix + path)
        if self.filesystem.anon:
            return f"{scheme}://{host}{target}?{_encoded(query)}".rstrip("?")
        if not self._signing or time.time() - self._signing.at > URL_SECONDS / 30:
            self._signing = self._new_signing()
        _, shared, preamble, key = self._signing
        text = _encoded(shared | query)
        request = f"{method}\n{target}\n{text}\nhost:{host}\n\nhost\nUNSIGNED-PAYLOAD"
        signature = hmac.digest(key, (preamble + hashlib.sha256(request.encode()).hexdigest()).encode(), "sha256")
        return f"{scheme}://{host}{target}?{text}&X-Amz-Signature={signature.hex()}"

    @functools.cached_property
    def _endpoint(self) -> tuple[str, str, str, str]:
        """The scheme, the host, the path to the bucket and the region, as botocore has worked them out."""
        region = None
        with objects.explained(self.url):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                region = self.filesystem.call_s3("head_bucket", Bucket=self._bucket).get("BucketRegion")
            example = urlsplit(self.filesystem.url(f"{self._bucket}/example"))
        own = self.filesystem.s3.meta.region_name or "us-east-1"
        region = (region or own) if example.netloc.endswith(".amazonaws.com") else own
        host = example.netloc.removesuffix({"https": ":443", "http": ":80"}[example.scheme])
        host = host.replace("s3.amazonaws.com", f"s3.{region}.amazonaws.com")
        return example.scheme, host, example.path.removesuffix("example"), region

    def _new_signing(self) -> _Signing:
        from fsspec.asyn import sync

        call: Callable[..., Any] = functools.partial(sync, self.filesystem.loop)
        with objects.explained(self.url):
            if not (credentials := call(self.filesystem.session.get_credentials)):
                raise TrainflowError(f"{self.url}: no credentials; name an Airflow connection in 'connection'")
            keys = call(credentials.get_frozen_credentials)
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now := time.time()))
        scope, key = (moment[:8], self._endpoint[3], "s3", "aws4_request"), f"AWS4{keys.secret_key}".encode()
        for part in scope:
            key = hmac.digest(key, part.encode(), "sha256")
        query = {
            "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
            "X-Amz-Credential": "/".join((keys.access_key, *scope)),
            "X-Amz-Date": moment,
            "X-Amz-Expires": str(URL_SECONDS),
            "X-Amz-SignedHeaders": "host",
            **({"X-Amz-Security-Token": keys.token} if keys.token else {}),
            **({"x-amz-request-payer": "requester"} if self.filesystem.req_kw else {}),
        }
        return _Signing(now, query, f"AWS4-HMAC-SHA256\n{moment}\n{'/'.join(scope)}\n", key)


def _encoded(query: dict[str, str]) -> str:
    return "&".join([f"{name}={_quoted(value)}" for name, value in sorted(query.items())])


_quoted = functools.lru_cache(64)(functools.partial(quote, safe=""))
