"""The API server's connections to clusters, which it needs only for a live log or to cancel a run."""

import contextlib
import threading
from collections.abc import Iterator

from trainflow.backends import close_backends

_IDLE_SECONDS = 45

_lock = threading.Lock()
_users: set[object] = set()


@contextlib.contextmanager
def reaching_clusters() -> Iterator[None]:
    """They are closed once no page has used them for a while."""
    with _lock:
        _users.add(user := object())
    try:
        yield
    finally:
        timer = threading.Timer(_IDLE_SECONDS, _leave, [user])
        timer.daemon = True
        timer.start()


def _leave(user: object) -> None:
    with _lock:
        _users.remove(user)
        if not _users:
            close_backends()
