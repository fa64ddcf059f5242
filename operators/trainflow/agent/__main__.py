"""The zipapp's entry point. Each command imports only what it needs, since a job's start waits for it."""

from __future__ import annotations

from importlib import import_module

_COMMANDS = {"node": "keeper:main", "scratch": "scratch:main", "rank": "tools.shims:rank", "rsh": "tools.shims:rsh"}


def main(arguments: list[str]) -> int:
    module, function = _COMMANDS[arguments[0]].split(":")
    return int(getattr(import_module(f"trainflow.agent.job.{module}"), function)(arguments[1:]) or 0)
