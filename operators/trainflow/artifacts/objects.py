"""Object stores, through fsspec and an Airflow connection."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.credentials import Connection


def filesystem(url: str, connection: Connection | None) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    options = dict(connection.extra) if connection else {}
    if protocol == "s3" and connection:
        options = {
            "key": connection.login or options.get("aws_access_key_id"),
            "secret": connection.password or options.get("aws_secret_access_key"),
            "token": options.get("aws_session_token"),
            "endpoint_url": options.get("endpoint_url"),
            "anon": connection.flag("anon"),
            "client_kwargs": {key: options[key] for key in ("region_name", "verify") if key in options},
            "config_kwargs": options.get("config_kwargs") or {},
        }
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise TrainflowError(f"cannot read {protocol}:// addresses: {error}") from None


@contextlib.contextmanager
def explained(url: str, others: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns the errors of fsspec, botocore and aiohttp into trainflow's, and those of the types in `others`."""
    import aiohttp
    from botocore import exceptions as boto

    timeouts = (TimeoutError, boto.ConnectTimeoutError, boto.ReadTimeoutError)
    refusals = (boto.EndpointConnectionError, boto.ProxyConnectionError)
    breaks = (ConnectionError, boto.ConnectionClosedError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
    try:
        yield
    except FileNotFoundError:
        raise
    except PermissionError as error:
        raise TrainflowError(f"{url}: access denied ({error}); check the keys in its 'connection'") from None
    except (boto.NoCredentialsError, boto.PartialCredentialsError):
        raise TrainflowError(f"{url}: no credentials; name an Airflow connection in 'connection'") from None
    except timeouts + refusals + breaks as error:
        raise Unreachable(f"cannot reach {url}: {error}") from None
    except (OSError, boto.BotoCoreError, boto.ClientError, *others) as error:
        raise TrainflowError(f"{url}: {error}") from None
