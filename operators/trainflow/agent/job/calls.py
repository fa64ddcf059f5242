"""Lets the leader make the controller's kind of request of its nodes, so that the same code serves both."""

from __future__ import annotations

import importlib
import itertools
import queue
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from trainflow.agent import files
from trainflow.agent.job.link import Link
from trainflow.agent.protocol.requests import DEADLINES

if TYPE_CHECKING:
    from typing import ParamSpec

    P = ParamSpec("P")

T = TypeVar("T")


class OwnDisk:
    def __init__(self, name: str) -> None:
        self.name = name

    def call(self, request: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return files.patiently(lambda: request(*args, **kwargs))


class Peer:
    """An agent, as its leader sees it."""

    def __init__(self, link: Link, name: str, machine: str) -> None:
        self.link = link
        self.name = name
        self.machine = machine
        self.address = "127.0.0.1"
        self.facts: dict[str, Any] = {}
        self.is_signalled = False
        self.is_unfit = False
        """It cannot train in this job, though its machine may be sound."""
        self.is_gone = False
        self._tickets = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[tuple[Any, str | None]]] = {}

    def call(self, request: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Not for the thread that receives the replies. Named tuples come back as lists."""
        ticket = next(self._tickets)
        replies = self._waiting[ticket] = queue.SimpleQueue()
        if self.is_gone:
            self.give_up()
        else:
            name = [request.__module__, request.__name__]
            self.link.send("call", ticket=ticket, name=name, args=args, kwargs=kwargs)
        value: T
        value, error = replies.get()
        del self._waiting[ticket]
        if error:
            raise files.AgentError(f"{self.name}: {error}")
        return value

    def on_reply(self, ticket: int, value: Any = None, error: str | None = None) -> None:
        if replies := self._waiting.get(ticket):
            replies.put((value, error))

    def give_up(self) -> None:
        self.is_gone = True
        for ticket in list(self._waiting):
            self.on_reply(ticket, error="it has left the job")


def answer(link: Link, ticket: int, name: list[str], args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        request = getattr(importlib.import_module(name[0]), name[1])
        if request not in DEADLINES:
            raise files.AgentError(f"{name[1]} is not a request")
        link.send("reply", ticket=ticket, value=request(*args, **kwargs))
    except Exception as error:
        link.send("reply", ticket=ticket, error=files.explain(error))
