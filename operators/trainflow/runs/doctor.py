"""`doctor`: what a run needs of a cluster, checked one thing at a time."""

import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

from trainflow.backends import open_backend
from trainflow.backends.base import Check
from trainflow.errors import TrainflowError
from trainflow.events import human_size
from trainflow.spec.cluster import Cluster
from trainflow.spec.templates import is_template
from trainflow.transport.credentials import Credentials
from trainflow.transport.host import Host

_LITTLE_SPACE = 1 << 30


class Finding(NamedTuple):
    label: str
    level: Literal["ok", "note", "problem"]
    text: str


class _Note(TrainflowError):
    """Only some models need what is lacking."""


def examine(cluster: Cluster, credentials: Credentials) -> Iterator[Finding]:
    try:
        backend = open_backend(cluster, credentials, start_timeout=60)
        if cluster.type == "kubernetes":  # Without its rights, nothing else can be tried.
            yield from map(_attempt, backend.checks())
            if not cluster.image:
                yield Finding("image", "note", "the cluster names no 'image', so its storage cannot be checked")
                return
        hosts = backend.hosts()
        facts = hosts[0].call("requests.describe")
    except TrainflowError as error:
        yield Finding("connection", "problem", str(error))
        return
    yield Finding("connection", "ok", f"{facts['hostname']}, as user {facts['uid']}")
    yield Finding("python", "ok", facts["python"])
    for host in hosts:
        for label, check in _host_checks(cluster, host):
            yield _attempt((label if len(hosts) == 1 else f"{label} on {host.name}", check))
    if cluster.type != "kubernetes":
        yield from map(_attempt, backend.checks())


def _attempt(check: Check) -> Finding:
    label, function = check
    try:
        return Finding(label, "ok", function())
    except TrainflowError as error:
        return Finding(label, "note" if isinstance(error, _Note) else "problem", str(error))


def _host_checks(cluster: Cluster, host: Host) -> Iterator[Check]:
    steps = "\n".join(["set -e", *(step for step in cluster.setup if not is_template(step))])

    def version(command: str, failure: TrainflowError) -> str:
        done = host.run("bash", "-lc", f"{steps}\necho; echo trainflow:; {command}")
        if done.code:
            raise failure
        return done.out.rpartition("trainflow:\n")[2].strip().partition("\n")[0]

    def root() -> str:
        if (free := host.call("requests.open_root", path=cluster.root)) < _LITTLE_SPACE:
            raise TrainflowError(
                f"only {human_size(free)} is free under {cluster.root}; run 'trainflow gc', or move 'root'"
            )
        return f"{cluster.root} is writable, with {human_size(free)} free"

    def shell() -> str:
        if (done := host.run("bash", "-lc", steps)).code:
            cure = "install bash" if "bash: not found" in done.err else "correct the cluster's 'setup'"
            raise TrainflowError(f"{done.err.strip().rpartition(chr(10))[2]}; {cure}")
        return "bash runs the cluster's setup" if cluster.setup else "bash"

    yield "root", root
    yield "shell", shell
    yield "mpi", lambda: version("mpirun --version", _Note("no mpirun; for the mpi launcher, load one in 'setup'"))
    if container := cluster.container:
        absent = TrainflowError(f"no {container.runtime}; load it in 'setup', or correct container.runtime")
        yield "container", lambda: version(f"{shlex.quote(container.runtime)} --version", absent)
