"""Reads `preprocess` and `evaluate` out of a model's document: each stage's own document, and their order."""

import contextlib
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from trainflow.errors import suggest
from trainflow.spec.config import EVALUATE, step_task
from trainflow.spec.document import Items, KeyPath, Plain, Table, merge, place_of, rewrite
from trainflow.spec.keys.fields import without_nulls
from trainflow.spec.keys.stages import Evaluation, Stage
from trainflow.spec.loading.validation import Problem, at, dotted
from trainflow.spec.templates import jinja

KEYS = ("preprocess", "evaluate")
_INHERITED = ("code", "image", "environment", "workdir", "setup", "env", "secrets", "slurm", "kubernetes", "store")
_SIZES_A_JOB = re.compile(r"(--)?(nodes$|ntasks|tasks|cpus|mincpus|gpu|gres|tres|mem|time$|time.min|exclusive)")
_SHELL_LINE = re.compile(r"(?:\\\n|[^\n])+\n?")
_STEP_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
# A step keeps nothing of a killed attempt, and its output stays on the cluster.
_OF_EVERY_STEP = {"recovery": {"in_place": False}, "collect": {"ignore": ["*"]}}


class StageFile(NamedTuple):
    task: str
    makes: str | None
    """The dataset that a step makes. None for the evaluation."""
    needs: tuple[str, ...]
    """The steps whose output it is given."""
    path: KeyPath
    document: Table


def read_stages(model: Mapping[str, Any], problems: list[Problem]) -> list[StageFile]:
    """The steps in an order in which they can run, and then the evaluation."""
    steps, data = _steps_in(model, problems), without_nulls(_mapping(model.get("data")))
    found = {}
    for name in steps:
        own = _own_keys(model["preprocess"], name, ("preprocess", name), Stage, problems)
        document = merge(merge(_inherited(model, without=steps), own), _OF_EVERY_STEP)
        named = _named([document.get(key) for key in ("command", "setup", "env", "launcher")], [*data, *steps])
        sources = [key for key in data if key in named or not named]
        document.put("data", _only(_mapping(model.get("data")), sources), place_of(model, "data"))
        needs = tuple(step for step in steps if step in named)
        found[name] = StageFile(step_task(name), name, needs, ("preprocess", name), document)
        if name.upper() in [other.upper() for other in (*data, *steps.keys() - {name})]:
            problems.append(at(("preprocess", name), "a dataset or another step has this name; rename one"))
    stages = [found[name] for name in _in_order({name: step.needs for name, step in found.items()}, problems)]
    if not _is_off(model.get("evaluate")):
        document = merge(_inherited(model), _own_keys(model, "evaluate", ("evaluate",), Evaluation, problems))
        document.put("data", model.get("data"), place_of(model, "data"))
        stages.append(StageFile(EVALUATE, None, tuple(steps), ("evaluate",), document))
    return stages


def on_each_cluster(model: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The model as it is written, and with each of its overrides."""
    return [model, *(merge(model, _mapping(keys)) for keys in _mapping(model.get("overrides")).values())]


def outline(model: Mapping[str, Any]) -> dict[str, list[str]]:
    """The task of each stage on any cluster, with the steps' tasks that it needs. It never refuses a file."""
    tasks: dict[str, list[str]] = {}
    for stage in (stage for keys in on_each_cluster(model) if keys.keys() & KEYS for stage in read_stages(keys, [])):
        tasks[stage.task] = sorted({*tasks.get(stage.task, ()), *map(step_task, stage.needs)})
    with contextlib.suppress(graphlib.CycleError):
        graphlib.TopologicalSorter(tasks).prepare()
        return tasks
    return {task: [] for task in tasks}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_off(stage: Any) -> bool:
    return stage is None or (isinstance(stage, Plain) and stage.lower() in ("false", "no", "off"))


def _only(source: Mapping[str, Any], keys: Collection[str]) -> Table:
    table = Table()
    for key in (key for key in source if key in keys):
        table.put(key, source[key], place_of(source, key))
    return table


def _steps_in(model: Mapping[str, Any], problems: list[Problem]) -> dict[str, Any]:
    written = {} if _is_off(model.get("preprocess")) else model["preprocess"]
    if not isinstance(written, dict) or "command" in written:
        problems.append(at(("preprocess",), "name each step, as in 'preprocess: {tokens: {command: ...}}'"))
        return {}
    for name in [name for name in written if not _STEP_NAME.fullmatch(name)]:
        problems.append(at(("preprocess", name), "a step's name has up to 100 letters, digits and '_', no digit first"))
    return {name: step for name, step in written.items() if not _is_off(step) and _STEP_NAME.fullmatch(name)}


def _own_keys(parent: Mapping[str, Any], name: str, path: KeyPath, kind: type[Stage], problems: list[Problem]) -> Table:
    written = parent[name]
    if isinstance(written, Plain) and written.lower() in ("true", "yes", "on"):
        problems.append(at(path, "give the command to run, or a mapping with 'command'"))
    if not isinstance(written, dict):
        written = Table()
        written.put("command", parent[name], place_of(parent, name))
    for key in [key for key in written if key not in kind.model_fields]:
        problems.append(
            Problem((*path, key), f"unknown key '{key}' in {dotted(path)}; {suggest(key, kind.model_fields)}")
        )
    return _only(written, kind.model_fields)


def _inherited(model: Mapping[str, Any], without: Collection[str] = ()) -> Table:
    """What a stage takes from its model, less the variables and setup lines that name one of the steps `without`."""
    document = _only(model, _INHERITED)
    if isinstance(slurm := document.get("slurm"), dict):
        document["slurm"] = _only(slurm, [option for option in slurm if not _SIZES_A_JOB.match(option)])
    if isinstance(env := document.get("env"), dict):
        document["env"] = _only(env, [name for name, value in env.items() if not _named(value, without)])
    if lines := document.get("setup"):
        document["setup"] = setup = Items()
        for index, line in enumerate(lines if isinstance(lines, list | tuple) else [lines]):
            if not _named(line, without):
                setup.add(line, place_of(lines, index))
            elif isinstance(line, str) and len(inner := _SHELL_LINE.findall(line)) > 1:
                # ':' does nothing, and keeps the `if` or `for` around a line valid.
                setup.add("".join(":\n" if _named(each, without) else each for each in inner), place_of(lines, index))
    return document


def _named(value: Any, datasets: Collection[str]) -> set[str]:
    """The datasets that a value names, in a template or by their variable."""
    found: set[str] = set()

    def look(_: KeyPath, text: str) -> str:
        variables = re.findall(r"TRAINFLOW_DATA_(\w+)", text)
        found.update(name for name in datasets if name.upper() in variables)
        found.update(_in_template(text))
        return text

    rewrite(value, (), look)
    return found.intersection(datasets)


def _in_template(text: str) -> Iterator[str]:
    with contextlib.suppress(jinja.TemplateError):  # It is reported when the stage is resolved.
        references = jinja.references(text) if jinja.is_template(text) else ()
        yield from (names[1] for names in references if names[0] == "data" and len(names) > 1)


def _in_order(needs: Mapping[str, Collection[str]], problems: list[Problem]) -> list[str]:
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        cure = "a step writes to {{ output_dir }}" if len(cycle) == 2 else "remove one of these uses"
        problems.append(at(("preprocess", cycle[0]), f"the steps form a cycle ({' needs '.join(cycle)}); {cure}"))
        return list(needs)
