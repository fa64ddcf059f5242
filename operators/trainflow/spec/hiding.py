"""Keeps the credentials in addresses out of what is stored. A step that needs one reads the model's file again."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

HIDDEN = "***hidden***"
FOR_STAGING = ("data", "code")
FOR_LAUNCHING = ("command", "arguments", "setup", "env", "launcher", "kubernetes", "slurm", "recovery", "build")
_MAY_HOLD_THEM = (*FOR_STAGING, *FOR_LAUNCHING, "params", "description", "airflow", "sweep")

# In a list of addresses, one ends where the next begins.
_URL = re.compile(r"\b([a-z][a-z0-9+.-]*)://((?:(?![,;|][a-z0-9+]+://)[^\s\"'<>])+)", re.IGNORECASE)
# A password may hold a slash. Digits before a slash are a port, which a bucket does not have.
_PASSWORD = re.compile(r"[^/:@?]*:([^/?]*|(?!\d*/)[^?@]*)(?=@)")
_BUCKET_KEY = re.compile(r"[^/:@?]*:([^@]*)(?=@)")
_USER = re.compile(r"([^/:@?]+)(?=@)")
_SIGNATURE = re.compile(
    r"(?:sig|signature|token|key|keyid|secret|credentials?|passw(?:or)?d|auth|jwt|hmac)=([^&;${][^&;]*)", re.IGNORECASE
)
_FILLED_IN_LATER = re.compile(r"[${]")
_PARAM = re.compile(r"\{\{-?\s*params\W+([\w./]+)[^}]*\}\}")


def has_password(address: str) -> bool:
    return bool((url := _URL.match(address)) and _password(*url.groups()))


def _password(scheme: str, rest: str) -> re.Match[str] | None:
    return (_BUCKET_KEY if scheme.lower().startswith("s3") else _PASSWORD).match(rest)


def hide(text: str) -> str:
    return _hide(text, set())


def _hide(text: str, found: set[str]) -> str:
    def in_url(url: re.Match[str]) -> str:
        scheme, rest = url.groups()
        # Only on the web is a user name alone a credential: git@host and container@account are not.
        login = _password(scheme, rest) or (_USER.match(rest) if "http" in scheme.lower() else None)
        if login and not _FILLED_IN_LATER.match(login[1]):
            found.update((login[0], login[1]))
            rest = HIDDEN + rest[login.end() :]
        place, _, query = rest.partition("?")
        if signatures := _SIGNATURE.findall(query):
            found.update((query, *signatures))
        return f"{scheme}://{place}?{HIDDEN}" if signatures else f"{scheme}://{rest}"

    return _URL.sub(in_url, text)


def _changing_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _changing_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_changing_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def hidden(config: dict[str, Any], secret_params: Collection[str] = ()) -> dict[str, Any]:
    """A configuration as JSON, without its addresses' credentials or the params that they are made of."""
    found: set[str] = set()

    def in_addresses(text: str) -> str:
        # A command's placeholders are filled in later, and show which params are credentials.
        _hide(_PARAM.sub(lambda match: str(config["params"].get(match[1], match[0])), text), found)
        return _hide(text, found)

    def in_part(part: dict[str, Any]) -> dict[str, Any]:
        return part | {key: _changing_text(part[key], in_addresses) for key in _MAY_HOLD_THEM if key in part}

    model, cluster = in_part(config["model"]), in_part(config["cluster"])
    params = _changing_text(config["params"], in_addresses)
    for name in [name for name, value in params.items() if isinstance(value, str) and value in found]:
        params[name] = HIDDEN
    stages = {task: hidden(stage) for task, stage in config.get("stages", {}).items()}
    for part in (*stages.values(), *map(hidden, config.get("others", {}).values())):
        params |= {name: value for name, value in part["params"].items() if value == HIDDEN}
    params |= dict.fromkeys(secret_params, HIDDEN)
    secret = [name for name, value in params.items() if value == HIDDEN]
    others = {name: hidden(other, secret) for name, other in config.get("others", {}).items()}
    for name in secret:
        if (declared := model["params"].get(name)) and declared.get("default") and not declared.get("enum"):
            declared["default"] = HIDDEN
    stages = {task: {**stage, "params": params} for task, stage in stages.items()}
    return {**config, "model": model, "cluster": cluster, "params": params, "stages": stages, "others": others}


def is_hidden_in(config: dict[str, Any], keys: Sequence[str]) -> bool:
    """Whether one of these keys of the model or its cluster needs a credential that `config` lacks."""
    text = json.dumps([config[part].get(key) for part in ("model", "cluster") for key in keys])
    named = {*re.findall(r"params\W+(\w+)", text), *re.findall(r"params\s*()[|}]", text)}  # "" is all of them.
    used = [value for name, value in config["params"].items() if named & {"", re.split(r"[./]", name)[0]}]
    return HIDDEN in text + json.dumps(used)


def revealed(frozen: Any, written: Any) -> Any:
    """`frozen`, with the credentials that the same addresses have under the same keys of `written`."""
    if HIDDEN not in json.dumps(frozen) or written is None:
        return frozen
    if frozen in (HIDDEN, _changing_text(written, hide)):
        return written
    if isinstance(frozen, dict) and isinstance(written, dict):
        return {key: revealed(each, written.get(key)) for key, each in frozen.items()}
    addresses: dict[str, str] = {}
    _changing_text(written, lambda text: _URL.sub(lambda url: addresses.setdefault(hide(url[0]), url[0]), text))
    return _changing_text(frozen, lambda text: _URL.sub(lambda url: addresses.get(url[0], url[0]), text))
