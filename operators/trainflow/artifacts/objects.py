"""Object stores, through fsspec and an Airflow connection."""

import contextlib
import re
import socket
from collections.abc import Iterator
from typing import Any

from trainflow.agent import files
from trainflow.artifacts import aws
from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.transport.credentials import Connection

_PASSING_CODE = re.compile(r"An error occurred \((InternalError|SlowDown|OperationAborted|Throttling\w*)\)")


def filesystem(url: str, connection: Connection | None) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    options = dict(connection.extra) if connection else {}
    if protocol == "s3" and connection:
        options = aws.s3fs_options(connection)
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False, **options)
    except (ImportError, TypeError, ValueError) as error:
        raise TrainflowError(f"cannot read {protocol}:// addresses: {error}") from None


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of botocore's, or behind the OSError that s3fs made of it."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None


def is_passing_status(status: int | None) -> bool:
    """501 and 505 say that the server will never do what was asked."""
    return status is not None and (status in (408, 429) or status >= 500) and status not in (501, 505)


@contextlib.contextmanager
def explained(url: str, others: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns the errors of fsspec, botocore and aiohttp into trainflow's, and those of the types in `others`."""
    import aiohttp
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    timeouts = (TimeoutError, boto.ConnectTimeoutError)
    refusals = (boto.EndpointConnectionError, boto.ProxyConnectionError, socket.gaierror)
    breaks = (ConnectionError, EOFError, boto.HTTPClientError, aiohttp.ClientConnectionError)
    garbled = (aiohttp.ClientPayloadError, boto.IncompleteReadError, ResponseParserError)
    try:
        yield
    except (FileNotFoundError, TrainflowError):
        raise
    except PermissionError as error:
        raise TrainflowError(f"{url}: access denied ({error}); check the keys in its 'connection'") from None
    except (boto.NoCredentialsError, boto.PartialCredentialsError):
        raise TrainflowError(f"{url}: no credentials; name an Airflow connection in 'connection'") from None
    except timeouts + refusals + breaks + garbled as error:
        raise Unreachable(f"cannot reach {url}: {error}") from None
    except (OSError, boto.BotoCoreError, boto.ClientError, *others) as error:
        # S3 can also report a passing fault under another status, even under 200 at the end of an upload.
        if is_passing_status(status := status_of(error)) or _PASSING_CODE.search(str(error.__cause__ or error)):
            raise Busy(f"{url} answered {status}: {getattr(error, 'strerror', None) or error}") from None
        if status is None and files.is_passing(error):
            raise Unreachable(f"cannot reach {url}: {error}") from None
        raise TrainflowError(f"{url}: {error}") from None
