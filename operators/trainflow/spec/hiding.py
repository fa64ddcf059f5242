"""Keeps the credentials in addresses out of what is stored. A step that needs one reads the model's file again."""

import re
from typing import Any

HIDDEN = "***hidden***"

_URL = re.compile(r"\b([a-z][a-z0-9+.-]*)://([^\s\"'<>]+)", re.IGNORECASE)
# A password may hold a slash, as S3's keys do. Digits before a slash are a port.
_PASSWORD = re.compile(r"[^/:@?]*:([^/?]*|(?!\d*/)[^?@]*)(?=@)")
_USER = re.compile(r"([^/:@?]+)(?=@)")
_SIGNED = re.compile(r"(^|[&;])[\w-]*(sig|token|key|secret|credential|passw|auth|jwt|hmac)[\w-]*=", re.IGNORECASE)
_FILLED_IN_LATER = re.compile(r"[${]")
_MAY_HOLD_THEM = {"model": ("data", "code", "command", "setup", "env", "launcher"), "cluster": ("setup", "env")}


def has_password(address: str) -> bool:
    return bool((url := _URL.match(address)) and _PASSWORD.match(url[2]))


def hide(text: str) -> str:
    return _hide(text, set())


def _hide(text: str, found: set[str]) -> str:
    def in_url(url: re.Match[str]) -> str:
        scheme, rest = url.groups()
        # Only on the web is a user name alone a credential: git@host and container@account are not.
        login = _PASSWORD.match(rest) or (_USER.match(rest) if "http" in scheme.lower() else None)
        if login and not _FILLED_IN_LATER.match(login[1]):
            found.add(login[1])
            rest = HIDDEN + rest[login.end() :]
        place, _, query = rest.partition("?")
        return f"{scheme}://{place}?{HIDDEN}" if _SIGNED.search(query) else f"{scheme}://{rest}"

    return _URL.sub(in_url, text)


def hidden(config: dict[str, Any]) -> dict[str, Any]:
    """A configuration as JSON, without its addresses' credentials or the params that they were made of."""
    found: set[str] = set()

    def within(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: within(each) for key, each in value.items()}
        if isinstance(value, list):
            return [within(each) for each in value]
        return _hide(value, found) if isinstance(value, str) else value

    parts = {
        part: {key: within(value) if key in keys else value for key, value in config[part].items()}
        for part, keys in _MAY_HOLD_THEM.items()
    }
    params = within(config["params"])
    params = {name: HIDDEN if isinstance(value, str) and value in found else value for name, value in params.items()}
    return {**config, **parts, "params": params}


def revealed(frozen: Any, written: Any, written_hidden: Any) -> Any:
    """`frozen`, with each hidden value taken from `written` if nothing but its credential can have changed."""
    if isinstance(frozen, dict) and isinstance(written, dict):
        return {key: revealed(each, written.get(key), written_hidden.get(key)) for key, each in frozen.items()}
    if isinstance(frozen, list) and isinstance(written, list) and len(frozen) == len(written):
        return list(map(revealed, frozen, written, written_hidden))
    return written if isinstance(frozen, str) and frozen == written_hidden else frozen
