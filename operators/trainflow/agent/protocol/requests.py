"""How a request is declared.

A request is a function of the agent that is marked with `@request`. The controller calls it with
`remote.call(function, ...)`, so mypy checks the caller and the function against the same signature. Arguments travel
as JSON, with two exceptions among the positional ones: `bytes` travel raw, and a callback receives chunks of bytes.

A marked class is a conversation. `with remote.open(Class, ...)` makes an instance in the agent, and closes it at the
end. Its other methods that return None get no reply, so that an upload does not wait for each round trip.
A method has the class's deadline unless it is marked with its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Protocol, TypeVar

if TYPE_CHECKING:
    from typing import ParamSpec

    P = ParamSpec("P")

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

QUICK = 180
"""Seconds for work on a few small files, or for one command."""
SCAN = 3600
"""Seconds for work that grows with the number of files."""
BULK_WORK = 24 * 3600
"""Seconds for work that grows with the size of the data, or that waits for such work in another process."""
IDLE_SECONDS = 60
"""An agent that is in no conversation exits after this long without a request."""

DEADLINES: dict[object, float] = {}


class Disk(Protocol):
    """One file system, and an agent there that answers requests: the controller's, or in a job, the leader's."""

    name: str

    def call(self, request: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


def request(deadline: float = QUICK) -> Callable[[F], F]:
    """After `deadline` seconds without a reply or a chunk, the controller hangs up and takes the cluster as away."""

    def declare(function: F) -> F:
        DEADLINES[function] = deadline
        return function

    return declare


def gets_reply(function: Callable[..., Any]) -> bool:
    method = function.__qualname__.partition(".")[2]
    return method in ("", "close") or function.__annotations__["return"] != "None"
