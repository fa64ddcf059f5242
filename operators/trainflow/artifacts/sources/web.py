"""One file at an HTTP address."""

import contextlib
import hashlib
import posixpath
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from trainflow.agent import files
from trainflow.artifacts import objects
from trainflow.artifacts.sources.base import Missing, Source, SourceFile
from trainflow.errors import TrainflowError, Unreachable
from trainflow.spec.hiding import hide
from trainflow.transport.credentials import Connection

if TYPE_CHECKING:
    import httpx


def on_the_web(url: str, connection: Connection | None, sha256: str | None) -> Source:
    headers = {name: str(value) for name, value in (connection.extra if connection else {}).items()}
    auth = (connection.login, connection.password or "") if connection and connection.login else None
    with _get(url, headers, auth) as response:
        length = response.headers.get("content-length")
        # With no ETag, date or `sha256` to show that the file is unchanged, it is fetched again each time.
        mark = response.headers.get("etag") or response.headers.get("last-modified") or sha256 or uuid.uuid4()
    version = hashlib.sha256(f"{url} {length} {mark} {sha256}".encode()).hexdigest()[:32]
    name = posixpath.basename(unquote(urlsplit(url).path)).strip(".") or "download"
    file = SourceFile(name, int(length) if length else None, version)
    return Source(_shown(url), [file], lambda _: chunks_of(url, headers, auth), single=True, over_network=True)


def chunks_of(url: str, headers: Mapping[str, str], auth: tuple[str, str] | None = None) -> Iterator[bytes]:
    with _get(url, headers, auth) as response:
        yield from response.iter_raw(files.CHUNK)


def _shown(url: str) -> str:
    """The query may hold a signature."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@contextlib.contextmanager
def _get(url: str, headers: Mapping[str, str], auth: tuple[str, str] | None) -> Iterator["httpx.Response"]:
    import httpx

    def add_headers(request: httpx.Request) -> None:
        """They may hold a key, so a redirect to another origin goes without them. httpx sees to the login."""
        first, there = httpx.URL(url), request.url
        for name in headers:
            request.headers.pop(name, None)
        if (there.host, there.port) == (first.host, first.port) and there.scheme in (first.scheme, "https"):
            request.headers.update(headers)
        request.headers["Accept-Encoding"] = "identity"

    shown = _shown(url)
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
