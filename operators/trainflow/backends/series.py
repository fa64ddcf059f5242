"""Says which series of tasks this process works for, so that a back end can leave a helper running for the next one.

Each of a DAG run's tasks is a process of its own, perhaps on another machine, and all give the same key.
"""

key: str | None = None
continues = False
"""Another task of the series will follow this one."""


def join(new_key: str | None, last: bool = False) -> None:
    global key, continues
    key, continues = new_key, bool(new_key) and not last
