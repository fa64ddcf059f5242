"""The controller's part in a direct transfer: it keeps a node supplied with tasks, and their URLs fresh."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from trainflow.agent.protocol.transfers import Network
from trainflow.agent.serve.direct.transfers import Transfers
from trainflow.artifacts import s3
from trainflow.spec.keys.cluster import Cluster

T = TypeVar("T")

_PASSED_ON = ("http_proxy", "https_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir")


def network_of(cluster: Cluster | None, verify: bool | str) -> Network | None:
    """None if the cluster's transfers go through the worker."""
    if not cluster or cluster.transfer != "direct":
        return None
    env = {name: value for name, value in cluster.env.items() if name.lower() in _PASSED_ON}
    return Network(env, Path(verify).read_text() if isinstance(verify, str) else None, verify is not False)


class Task(NamedTuple, Generic[T]):
    key: str
    subject: T
    sign: Callable[[], str] | None = None


def work_through(
    node: Transfers,
    tasks: Iterable[Task[T]],
    start: Callable[[list[Task[T]]], None],
    count: Callable[[int], None] = lambda size: None,
    at_once: int = 1000,
) -> Iterator[list[tuple[T, str]]]:
    """Yields the subjects of the tasks that have ended, with their results. `start` hands tasks to the node."""
    coming, under_way, renewed = iter(tasks), dict[str, Task[T]](), time.monotonic()
    while True:
        new = list(itertools.islice(coming, min(at_once // 4, at_once - len(under_way))))
        under_way |= {task.key: task for task in new}
        if not under_way:
            return
        signed = new
        if time.monotonic() - renewed > s3.URL_SECONDS / 3:
            signed, renewed = list(under_way.values()), time.monotonic()
        node.link({task.key: task.sign() for task in signed if task.sign})
        start(new)
        size, results = node.wait(at_once * 3 // 4 if new or len(under_way) == at_once else 0)
        count(size)
        yield [(under_way.pop(key).subject, result) for key, result in results.items()]
