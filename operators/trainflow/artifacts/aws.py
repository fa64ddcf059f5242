"""Reads an Airflow AWS connection as the Amazon provider does, for s3fs."""

import functools
import json
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.transport.credentials import Connection


def s3fs_options(connection: Connection) -> dict[str, Any]:
    extra = connection.extra
    services = extra.get("service_config") or {}
    own = services.get("s3") or {}
    config = {**(extra.get("config_kwargs") or {}), **(own.get("config_kwargs") or {})}
    client = {key: extra[key] for key in ("region_name", "verify") if key in extra}
    if extra.get("role_arn") and (method := extra.get("assume_role_method") or "assume_role") != "assume_role":
        cure = "set the role up in an AWS profile, and name that in 'profile_name'"
        raise TrainflowError(f"connection '{connection.id}': assume_role_method '{method}' is not supported; {cure}")
    identity = {
        "key": connection.login or extra.get("aws_access_key_id"),
        "secret": connection.password or extra.get("aws_secret_access_key"),
        "token": extra.get("aws_session_token"),
        "profile": extra.get("profile_name"),
        "role": extra.get("role_arn"),
        "role_options": extra.get("assume_role_kwargs"),
        # The connection's own endpoint_url is the object store's, and is not asked for a role.
        "sts": {**client, "endpoint_url": (services.get("sts") or {}).get("endpoint_url")},
    }
    unsigned = config.get("signature_version") == "unsigned"
    return {
        "session": _session(json.dumps(identity)),
        "endpoint_url": own.get("endpoint_url") or extra.get("endpoint_url"),
        "anon": connection.flag("anon") or unsigned,
        "requester_pays": bool(own.get("requester_pays")),
        "client_kwargs": client,
        "config_kwargs": {key: value for key, value in config.items() if not (unsigned and key == "signature_version")},
    }


@functools.cache
def _session(identity: str) -> Any:
    """One for each identity, so that fsspec reuses its client and a role is assumed once."""
    from aiobotocore.session import AioSession
    from botocore.utils import parse_timestamp

    given = json.loads(identity)
    own = AioSession(profile=given["profile"])
    # Reading dates is most of the work of a listing, and many objects share one.
    own.get_component("response_parser_factory").set_parser_defaults(
        timestamp_parser=functools.lru_cache(parse_timestamp)
    )
    if given["key"] and given["secret"]:
        own.set_credentials(given["key"], given["secret"], given["token"])
    if not given["role"]:
        return own
    assumed = AioSession(profile=given["profile"])
    assumed.register_component("credential_provider", _Role(own, given["role"], given["role_options"], given["sts"]))
    return assumed


class _Role:
    """A role's keys last an hour by default and a copy may take longer, so botocore is left to renew them."""

    def __init__(self, source: Any, arn: str, options: dict[str, Any] | None, sts: dict[str, Any]) -> None:
        self._source = source
        self._arn = arn
        self._options = {"RoleSessionName": "trainflow", **(options or {})}
        self._client = functools.partial(source.create_client, **sts)

    async def load_credentials(self) -> Any:
        from aiobotocore.credentials import AioAssumeRoleCredentialFetcher, AioDeferredRefreshableCredentials

        if not (keys := await self._source.get_credentials()):
            return None
        fetcher = AioAssumeRoleCredentialFetcher(self._client, keys, self._arn, self._options)
        return AioDeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
