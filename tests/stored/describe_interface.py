"""Prints, as a JSON list of lines, all that users and Airflow's database can refer to in the importable trainflow."""

import inspect
import json
import os
import subprocess
import sys

import typer.main

import trainflow.airflow
from trainflow.airflow.plugin import TrainflowPlugin
from trainflow.airflow.routes import app as pages
from trainflow.cli import app as commands


def path_of(value):
    return f"{type(value).__module__}.{type(value).__name__}"


def exported_names():
    for name in trainflow.airflow.__all__:
        value = getattr(trainflow.airflow, name)
        yield f"name {name}"
        for owner in getattr(value, "__mro__", [value]):
            if owner.__module__.startswith("trainflow"):
                for parameter in inspect.signature(owner).parameters.values():
                    if parameter.kind != parameter.VAR_KEYWORD:
                        yield f"argument {name}({parameter.replace(annotation=parameter.empty)})"


def tasks():
    for dag_id, dag in trainflow.airflow.build_dags(os.environ["TRAINFLOW_CONFIGS"]).items():
        yield f"dag {dag_id} {'is broken' if 'broken' in dag.tags else 'is valid'}"
        for task in dag.tasks:
            yield f"task {task.task_id} before {sorted(task.downstream_task_ids)}"
            yield from (f"link {link.name} {path_of(link)}" for link in task.operator_extra_links)


def command_lines():
    top = typer.main.get_command(commands)
    for name, command in {"trainflow": top, **top.commands}.items():
        yield f"command {name}"
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from (f"command {name} takes argument {index + 1}" for index in range(len(arguments)))
        for option in command.params:
            if option not in arguments:
                yield from (f"command {name} {flag}" for flag in (*option.opts, *option.secondary_opts))


def routes():
    yield from (f"route {method} {route.path}" for route in pages.routes for method in route.methods)
    yield from (f"mount {mounted['url_prefix']}" for mounted in TrainflowPlugin.fastapi_apps)
    yield from (f"view {view['url_route']} {view['href']}" for view in TrainflowPlugin.external_views)


def keys_in(part, schema, path):
    if not isinstance(part, dict):
        return
    if part.get("$ref", "#") != "#":  # "#" is the whole schema again.
        yield from keys_in(schema["$defs"][part["$ref"].rpartition("/")[2]], schema, path)
    for choice in (*part.get("anyOf", ()), *part.get("oneOf", ()), *part.get("allOf", ())):
        yield from keys_in(choice, schema, path)
    for inner in (part.get("items"), part.get("additionalProperties"), *part.get("patternProperties", {}).values()):
        yield from keys_in(inner, schema, f"{path}.*")
    for key, inner in part.get("properties", {}).items():
        yield f"key {path}.{key}"
        yield from keys_in(inner, schema, f"{path}.{key}")


def file_keys():
    for kind in ("model", "cluster"):
        schema = json.loads(subprocess.check_output([sys.executable, "-m", "trainflow.cli", "schema", kind]))
        yield from keys_in(schema, schema, kind)


print(json.dumps(sorted({*exported_names(), *tasks(), *command_lines(), *routes(), *file_keys()})))
