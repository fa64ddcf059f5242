"""`doctor`: what a run needs of a cluster, checked one thing at a time."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from trainflow.admin import filesystem, transfers
from trainflow.agent.serve import machine, storage
from trainflow.backends import open_backend
from trainflow.backends.base import Caveat, Check
from trainflow.errors import TrainflowError, last_line
from trainflow.humanize import human_size
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.templates.jinja import is_template
from trainflow.transport.credentials import Credentials
from trainflow.transport.remote import Remote

_LITTLE_SPACE = 1 << 30


class Finding(NamedTuple):
    label: str
    level: Literal["ok", "note", "problem"]
    text: str


def examine(cluster: Cluster, credentials: Credentials, models: Sequence[Config] = ()) -> Iterator[Finding]:
    """`models` are those whose stores and datasets the nodes must reach, if the cluster's transfers are direct."""
    try:
        backend = open_backend(cluster, credentials, start_timeout=60)
        access = [_finding(*check) for check in backend.access_checks()]
        yield from access
        if any(finding.level != "ok" for finding in access):
            return
        remotes = backend.remotes()
        facts = remotes[0].call(machine.describe)
    except TrainflowError as error:
        yield Finding("connection", "problem", str(error))
        return
    yield Finding("connection", "ok", f"{facts.hostname}, as user {facts.uid}")
    yield Finding("python", "ok", facts.python)
    for remote in remotes:
        for label, check in _host_checks(cluster, remote):
            yield _finding(label if len(remotes) == 1 else f"{label} on {remote.name}", check)
    yield from (_finding(*check) for check in backend.checks())
    if cluster.transfer == "direct":
        yield from (_finding(*check) for check in transfers.checks(cluster, remotes, models, credentials))
    try:
        yield from (_finding(*check) for check in filesystem.checks(backend))
    except TrainflowError as error:
        yield Finding("file operations", "problem", f"{error}; check the cluster's 'root'")


def _finding(label: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(label, "ok", check())
    except TrainflowError as error:
        return Finding(label, "note" if isinstance(error, Caveat) else "problem", str(error))


def _host_checks(cluster: Cluster, remote: Remote) -> Iterator[Check]:
    steps = "\n".join(["set -e", *(step for step in cluster.setup if not is_template(step))])

    def version(command: str, failure: TrainflowError) -> str:
        done = remote.run("bash", "-lc", f"{steps}\necho; echo trainflow:; {command}")
        if done.code:
            raise failure
        return done.out.rpartition("trainflow:\n")[2].strip().partition("\n")[0]

    def root() -> str:
        free = remote.call(storage.open_root, cluster.root)
        if free < _LITTLE_SPACE:
            cure = "run 'trainflow gc', or move 'root'"
            raise TrainflowError(f"only {human_size(free)} is free under {cluster.root}; {cure}")
        return f"{cluster.root} is writable, with {human_size(free)} free"

    def shell() -> str:
        done = remote.run("bash", "-lc", steps)
        if done.code:
            cure = "install bash" if "bash: not found" in done.err else "correct the cluster's 'setup'"
            raise TrainflowError(f"{last_line(done.err)}; {cure}")
        return "bash runs the cluster's setup" if cluster.setup else "bash"

    yield "root", root
    yield "shell", shell
    yield "mpi", lambda: version("mpirun --version", Caveat("no mpirun; for the mpi launcher, load one in 'setup'"))
    if (container := cluster.container) and container.kind != "pyxis":
        absent = TrainflowError(f"no {container.runtime}; load it in 'setup', or correct container.runtime")
        ask = shlex.join([container.runtime, "version" if container.kind == "enroot" else "--version"])
        yield "container", lambda: version(ask, absent)
