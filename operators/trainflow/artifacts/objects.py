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
def explained(url: str) -> Iterator[None]:
    """Turns the many errors of fsspec, botocore and aiohttp into ours."""
    try:
        yield
    except (TrainflowError, FileNotFoundError):
        raise
    except PermissionError as error:
        raise TrainflowError(f"{url}: access denied ({error}); check the keys in its 'connection'") from None
    except Exception as error:
        name = type(error).__name__
        if "Credentials" in name:
            raise TrainflowError(f"{url}: no credentials; name an Airflow connection in 'connection'") from None
        if any(word in name for word in ("Connect", "Timeout", "Payload", "Disconnected")):
            raise Unreachable(f"cannot reach {url}: {error}") from None
        if isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "s3fs")):
            raise TrainflowError(f"{url}: {error}") from None
        raise
