"""The zipapp's entry point. Each command imports only what it needs, since a job's start waits for it."""

from __future__ import annotations

import sys
from importlib import import_module

_COMMANDS = {
    "node": ("keeper", "main"),
    "rank": ("shims", "rank"),
    "rsh": ("shims", "rsh"),
    "scratch": ("scratch", "main"),
}


def main(arguments: list[str]) -> int:
    module, function = _COMMANDS[arguments[0]]
    return int(getattr(import_module(f".{module}", __package__), function)(arguments[1:]) or 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
