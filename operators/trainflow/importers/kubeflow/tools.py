"""Takes a call of torchrun or mpirun apart, so that a launcher can make it. One that is not understood stays whole."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TORCHRUN = re.compile(r"(\S*/)?(torchrun|python[\d.]* -m torch\.distributed\.run) ")
_SET_BY_THE_TORCHRUN_LAUNCHER = (
    "nnodes", "node-rank", "master-addr", "master-port", "max-restarts", "rdzv-backend", "rdzv-endpoint", "rdzv-id",
    "rdzv-conf",
)  # fmt: skip
_OF_TORCHRUN = {
    **dict.fromkeys(("m", "module", "no-python"), 0),
    **dict.fromkeys((*_SET_BY_THE_TORCHRUN_LAUNCHER, "nproc-per-node", "monitor-interval", "role", "log-dir"), 1),
}
_COUNTS = ("np", "n", "c")
_OF_MPIRUN = {
    **dict.fromkeys(("allow-run-as-root", "tag-output", "timestamp-output", "report-bindings", "oversubscribe"), 0),
    **dict.fromkeys(("display-map", "v", "verbose", "q", "quiet", "l", "prepend-rank", "genvall"), 0),
    **dict.fromkeys((*_COUNTS, "x", "bind-to", "map-by", "rank-by", "prefix", "iface"), 1),
    **dict.fromkeys(("mca", "gmca", "prtemca", "pmixmca", "genv", "env"), 2),
}


class Call(NamedTuple):
    tool: str | None
    """Its path, if it was called by one."""
    args: list[str]
    """The options that the launcher does not set itself."""
    program: list[str]
    ranks: str | None
    """For torchrun, the ranks on a node. For mpirun, all of them."""


def torchrun(words: Sequence[str]) -> Call | None:
    if not (found := _TORCHRUN.match(" ".join(words))):
        return None
    if not (parts := _split(words[len(found[0].split()) :], _OF_TORCHRUN)):
        return None
    options, program = parts
    names = {name for name, _ in options}
    folder, count = found[1] or "", _last(options, "nproc-per-node")
    python = [] if "no-python" in names else [f"{folder}python", *["-m"] * bool(names & {"m", "module"})]
    args = [word for name, given in options if name in ("monitor-interval", "role", "log-dir") for word in given]
    count = None if count == "$(PET_NPROC_PER_NODE)" else count
    if any("$" in word for word in (*args, count or "")):
        return None
    return Call(f"{folder}torchrun" if folder else None, args, [*python, *program], count)


def mpirun(words: Sequence[str]) -> Call | None:
    if not (words and posixpath.basename(words[0]) in ("mpirun", "mpiexec")) or ":" in words:
        return None
    if not (parts := _split(words[1:], _OF_MPIRUN)):
        return None
    options, program = parts
    args = [word for name, given in options if name not in (*_COUNTS, "allow-run-as-root") for word in given]
    if any("$" in word or "ppr:" in word for word in args):  # The second sets the number of ranks.
        return None
    return Call(words[0] if "/" in words[0] else None, args, program, _last(options, *_COUNTS))


def _split(words: Sequence[str], arities: Mapping[str, int]) -> tuple[list[tuple[str, list[str]]], list[str]] | None:
    """Each option's name with its words, and the program."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        option, has_value, value = rest.pop(0).partition("=")
        if (name := option.lstrip("-").replace("_", "-")) not in arities:
            return None
        count = 0 if has_value else arities[name]
        options.append((name, [option, *([value] if has_value else rest[:count])]))
        del rest[:count]
    return (options, rest) if rest else None


def _last(options: Sequence[tuple[str, list[str]]], *names: str) -> str | None:
    return next((given[-1] for name, given in reversed(options) if name in names), None)
