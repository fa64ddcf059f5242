"""A SkyPilot task. `run` is the command of every node, and sees the variables that SkyPilot gave it."""

import re

from trainflow.importers.draft import Draft, identifier, is_secret
from trainflow.importers.manifest import Fields
from trainflow.importers.skypilot import files, resources

_FOR_RUN = """\
#!/bin/bash
export SKYPILOT_NODE_RANK=$NODE_RANK
export SKYPILOT_NODE_IPS=$(grep -o '"ip":"[^"]*' "$TRAINFLOW_HOSTFILE" | cut -d'"' -f4)
"""
_FOR_CONDA = 'eval "$(conda shell.bash hook)"\n'
_FOR_SETUP = "export SKYPILOT_SETUP_NODE_RANK=$TRAINFLOW_NODE_RANK\n"


def fits(document: Fields) -> bool:
    keys = document.table.keys()
    return not keys & {"kind", "framework", "data_stores", "command"} and bool(keys & {"run", "setup", "resources"})


def convert(task: Fields, draft: Draft) -> None:
    task.skip("name")
    draft.describe(task.table.get("name"))
    draft.set("resources.nodes", task.count("num_nodes", minimum=1), task.line("num_nodes"))
    gpus = resources.convert(task.section("resources"), draft)
    draft.set("launcher", "nodes")
    run = task.script("run").rstrip() or task.required("run")
    draft.set("command", f"{_FOR_RUN}{_FOR_CONDA if 'conda activate' in run else ''}{run}\n", task.line("run"))
    _setup(task, draft)
    _secrets(task, draft)
    variables = _variables(task.section("envs"), draft)
    given = {"NUM_NODES": "{{ nodes }}", "NUM_GPUS_PER_NODE": gpus, "TASK_ID": "{{ run.id }}"}
    draft.add("env", {f"SKYPILOT_{name}": value for name, value in given.items()})
    _note_unset_variables(task, draft)
    files.convert(task, variables, draft)
    draft.note(0, "to collect checkpoints and resume, save under {{ output_dir }} and add 'checkpoints: auto'")


def _setup(task: Fields, draft: Draft) -> None:
    if not (script := task.script("setup").strip()):
        return
    before = _FOR_SETUP if "SKYPILOT_SETUP_NODE_RANK" in script else ""
    # SkyPilot gives it a shell of its own, which goes on after a failing line. Only its last status counts.
    draft.set("setup", f"{before}(\nset +e +o pipefail\n{script}\n)\n", task.line("setup"))
    task.note("setup", "setup now runs in every job, on each node at once, and on nodes that may share a home folder")


def _note_unset_variables(task: Fields, draft: Draft) -> None:
    for key, exported in (("run", _FOR_RUN), ("setup", _FOR_SETUP)):
        for name in re.findall(r"\$\{?(SKYPILOT_\w+)", task.script(key)):
            if name not in draft.get("env") and f"{name}=" not in exported:
                task.note(key, f"{name} is not set in {key}; give it under 'env', or do without it")


def _secrets(task: Fields, draft: Draft) -> None:
    if isinstance(task.table.get("secrets"), list):
        task.drop("secrets", ": SkyPilot's server holds these; name an Airflow connection for each under 'secrets'")
        return
    secrets = task.section("secrets")
    secrets.skip(*secrets.table)
    for name in secrets.table:
        draft.secret(name.rpartition(".")[2].removeprefix("secrets:"), secrets.line(name))


def _variables(envs: Fields, draft: Draft) -> dict[str, str]:
    """Fills `env`, and returns it."""
    found: dict[str, str] = {}
    for name in envs.table:
        envs.skip(name)
        if (is_secret(name, envs.table[name]) and envs.table[name] != "") or name in (draft.get("secrets") or ()):
            draft.secret(name, envs.line(name))
            continue
        if (value := envs.text(name)) is None:
            value = draft.unfilled(identifier(name), name, envs.line(name))
        draft.set(f"env.{name}", found.setdefault(name, value), envs.line(name))
    return found
