"""The environments under a root: environments/KEY.json names the folder KEY-RANDOM that holds one.

KEY.turn is the right to build it. That is a file, since locks may not reach other nodes. Its holder touches it, and
one that stays untouched is taken over. Two builds at once would only waste time, since each has its own folder.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Collection, Iterator, Mapping

from trainflow.agent import caching, files, processes
from trainflow.agent.environments.building import Report, build
from trainflow.agent.environments.inputs import Inputs
from trainflow.agent.protocol.environments import Built, Recipe
from trainflow.agent.protocol.layout import FORMAT, Root, RunFolder
from trainflow.agent.protocol.requests import SCAN, request

SILENCE = 30
"""Seconds after which a builder is taken for dead, besides those for which the file system caches."""
_PIN = "environment-"


@request()
def pin(folder: str, recipe: Recipe) -> str:
    """Returns the key. `gc` keeps that environment as long as the run's `folder`."""
    key = Inputs(Recipe.from_json(recipe)).key(os.getuid())
    files.write(os.path.join(RunFolder(folder).pins, _PIN + key), b"")
    return key


@request(SCAN)
def ensure(
    send: Report, folder: str, recipe: Recipe, key: str, secrets: Mapping[str, str], like: dict[str, str] | None
) -> Built:
    """With `like`, it must have those versions."""
    recipe, root = Recipe.from_json(recipe), RunFolder(folder).root
    marker = root.environment(key)

    def report(text: bytes) -> None:
        send(text)
        send(b"")  # So that it is shown at once.

    def usable() -> Built | None:
        built = files.read_json(marker)
        is_alike = built and like in (None, built["packages"], built["like"])
        return built if built and is_alike and not flaw(built, recipe) else None

    if not (built := usable()):
        with _turn(f"{marker[: -len('.json')]}.turn", report) as show_life:
            if not (built := usable()):
                report(f"building the environment from {recipe.file}\n".encode())
                built = build(recipe, f"{root.environments}/{key}-{os.urandom(3).hex()}", secrets, like, show_life)
                files.write_json(marker, built)
    with contextlib.suppress(OSError):
        os.utime(marker)
    return built


def flaw(built: Built, recipe: Recipe) -> str | None:
    paths = [os.path.join(built["path"], name) for name in built["sample"]]
    if built["format"] > FORMAT:
        return "a later release of trainflow built it"
    if gone := next((path for path in paths if not (os.path.lexists(path) or files.exists(path))), None):
        return f"{gone} is gone"
    if not (recipe.container or os.path.exists(python := os.path.join(built["path"], "bin/python"))):
        return f"its Python, {os.path.realpath(python)}, is not on this machine"
    return None


@contextlib.contextmanager
def _turn(path: str, report: Report) -> Iterator[Report]:
    token = f"{_machine()} {os.getpid()} {processes.birth(os.getpid())} {os.urandom(8).hex()}".encode()
    seen, since = None, time.monotonic()
    while True:
        files.write(path, token, replace=False)
        caching.refresh(path)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if (holder := (file.read(), os.fstat(file.fileno()).st_mtime_ns))[0] == token:
                break
            report(b"" if seen else b"another run is building the same environment, so this one waits\n")
            seen, since = holder, since if holder == seen else time.monotonic()
            if _has_died_here(holder[0].decode()) or time.monotonic() - since > SILENCE + caching.seconds(path):
                files.remove(path)
        time.sleep(0.3)

    def show_life(text: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
        report(text)

    try:
        yield show_life
    finally:
        files.remove(path)


def _machine() -> str:
    return f"{os.uname().nodename}/{os.readlink('/proc/self/ns/pid')}"


def _has_died_here(token: str) -> bool:
    words = token.split()
    return words[:1] == [_machine()] and processes.birth(int(words[1])) != words[2]


def take_away_unused(
    root: Root, pinned: Callable[[], Collection[str]], is_old: Callable[[float], bool], dry_run: bool
) -> list[str]:
    """The paths to remove. A marker goes first, and is put back if a run has pinned its key meanwhile."""
    by_key: dict[str, list[str]] = {}
    for name in files.names(root.environments):
        if len(key := name.partition(".")[0].partition("-")[0]) == 24:
            by_key.setdefault(key, []).append(os.path.join(root.environments, name))
    pins, markers = pinned(), {}
    for key, paths in by_key.items():
        if _PIN + key not in pins and all(
            os.access(path, os.W_OK) and is_old(os.path.getmtime(path)) for path in paths
        ):
            markers[key] = files.read_json(root.environment(key))
            if not dry_run:
                files.remove(root.environment(key))
    pins = pinned()
    for key in [key for key in markers if _PIN + key in pins]:
        if built := markers.pop(key):
            files.write_json(root.environment(key), built, replace=False)
    return [path for key in markers for path in by_key[key]]
