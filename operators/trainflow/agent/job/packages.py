"""Gives a node the model's virtual environment: the one that was built before the job, or one that it builds."""

from __future__ import annotations

import time
from typing import Callable

from trainflow.agent import files
from trainflow.agent.environments import cache, scripts
from trainflow.agent.job.builder import Builder
from trainflow.agent.job.setup import NotReady


def activation(builder: Builder, say: Callable[[str], None]) -> str:
    """The shell line that activates it."""
    launch, run = builder.launch, builder.context.folder.run
    recipe, key = launch.environment, launch.environment_key
    assert recipe

    def report(text: bytes) -> None:
        if text:
            say("".join(f"[environment] {line}\n" for line in text.decode(errors="replace").splitlines()))

    if recipe.in_job:
        return scripts.activate(cache.ensure(report, run.path, recipe, key, builder.secrets["env"], None), launch.code)
    deadline = time.monotonic() + builder.context.cache
    while True:
        built = files.read_json(run.root.environment(key))
        flaw = cache.flaw(built, recipe) if built else f"{run.root.environment(key)} is gone"
        if built and not flaw:
            return scripts.activate(built, launch.code)
        if time.monotonic() >= deadline:
            break
        time.sleep(0.5)
    if flaw and flaw.endswith("is gone"):
        raise NotReady("data_lost", f"the environment is not whole: {flaw}")
    raise NotReady("not_started", f"the environment cannot be used: {flaw}; set 'build: job' in the cluster's file")
