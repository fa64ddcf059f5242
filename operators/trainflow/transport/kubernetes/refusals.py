"""Tells which of the API server's refusals pass by themselves, and gives the others their cure."""

import json
import re
from http.client import responses
from typing import Any, NamedTuple

from trainflow.errors import Busy, TrainflowError, Unreachable

# For an answer that gives no reason, as from a proxy.
_REASONS = {403: "Forbidden", 404: "NotFound", 409: "AlreadyExists"}
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_NOT_NOW = ("failed calling webhook", "status unknown for quota", "Operation cannot be fulfilled")


class Status(NamedTuple):
    reason: str
    message: str


def status_of(code: int, body: Any) -> Status:
    try:
        said = json.loads(body)
        return Status(said.get("reason") or _REASONS.get(code, ""), said["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return Status(_REASONS.get(code, ""), f"HTTP {code} {responses.get(code, '')}".strip())


def refusal(code: int, body: Any) -> TrainflowError:
    message = status_of(code, body).message
    if code == 429 or passes(message):
        return Busy(f"Kubernetes is not ready: {message}")
    if code >= 500 or code in (408, 410):
        return Unreachable(f"Kubernetes is not ready: {message}")
    if code == 401:
        cure = "renew the token or certificate in the cluster's connection"
    elif "quota" in message:
        cure = "ask for less, or have the namespace's quota raised"
    elif code == 403:
        cure = "bind trainflow's Role (deploy/kubernetes/role.yaml) to this account"
    else:
        cure = "check the namespace, 'storage' and the keys under 'kubernetes'"
    return TrainflowError(f"Kubernetes refused: {message}; {cure}")


def passes(message: str, copies: int = 1) -> bool:
    """Whether `copies` of an object that was refused in these words can be admitted later, with nobody's help."""
    if not (quota := _QUOTA.search(message)):
        return any(words in message for words in _NOT_NOW)
    from kubernetes.utils import parse_quantity

    wanted, limits = (dict(re.findall(r"([^,=]+)=([^,]+)", part)) for part in quota.groups())
    return all(copies * parse_quantity(wanted[name]) <= parse_quantity(limit) for name, limit in limits.items())
