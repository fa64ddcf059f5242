"""Readies each of Airflow's services as it starts, for the processes that it will fork."""

import gc
import sys
from importlib import import_module
from typing import Any

from airflow.listeners import hookimpl

_YOUNG_OBJECTS = 25_000
_FOR_TASKS = (
    "airflow.providers.ssh.hooks.ssh",
    "filelock",
    "trainflow.backends.local",
    "trainflow.backends.slurm.backend",
)


@hookimpl
def on_starting(component: Any) -> None:
    """A task's own process calls this too, as a component of another type."""
    service = sys.argv[1] if type(component).__name__ == "Job" and sys.argv[1:] else None
    if service == "triggerer":
        # Each poll leaves objects that live for seconds. At Python's default they count as old, and bring on full
        # collections, which stop every trigger for up to half a second.
        gc.set_threshold(max(gc.get_threshold()[0], _YOUNG_OBJECTS))
    elif service in ("scheduler", "dag-processor"):
        _load(for_tasks=service == "scheduler")


def _load(for_tasks: bool) -> None:
    import_module("trainflow.airflow.factory")
    import_module("trainflow.spec.config").Config.model_rebuild()
    import_module("trainflow.spec.keys.model").Model.model_rebuild()
    if for_tasks:
        for name in _FOR_TASKS:
            import_module(name)
        bundle = import_module("trainflow.transport.bundle")
        bundle.bootstrap()
        bundle.zipapp()
