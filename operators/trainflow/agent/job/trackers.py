"""Keeps a program from a tracker that this node cannot reach, since its client would wait or raise."""

from __future__ import annotations

from typing import Callable, Sequence

from trainflow.agent.protocol.launch import Tracker

_SECONDS = 5


def without_the_silent(trackers: Sequence[Tracker], env: dict[str, str], say: Callable[[str], None]) -> dict[str, str]:
    for tracker in trackers:
        if not _answers(env.get(tracker.variable) or tracker.default_address, env):
            say(f"[trainflow] warning: {tracker.name} does not answer on this node, so {tracker.consequence}\n")
            env = {**tracker.fallback, **{name: value for name, value in env.items() if name not in tracker.dropped}}
    return env


def _answers(address: str, env: dict[str, str]) -> bool:
    """A refusal or an unknown certificate is an answer: the program has its own credentials."""
    import http.client  # Here, since these are slow to import.
    import urllib.error
    import urllib.request

    if not address.startswith(("http://", "https://")):
        return True
    proxies = {name.lower()[:-6]: value for name, value in env.items() if name.lower().endswith("_proxy") and value}
    host = urllib.request.Request(address).host
    is_direct = urllib.request.proxy_bypass_environment(host, proxies)  # type: ignore[attr-defined]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_direct else proxies))
    try:
        opener.open(f"{address.rstrip('/')}/health", timeout=_SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except (OSError, ValueError, http.client.HTTPException) as error:
        return "CERTIFICATE" in str(error)
    return True
