"""The form with which a person triggers a model's DAG."""

from collections.abc import Collection
from typing import Any

from airflow.sdk import Param as FormField

from trainflow.spec.config import Config
from trainflow.spec.keys.fields import as_text
from trainflow.spec.keys.params import ARGUMENTS, RESERVED, Param
from trainflow.spec.loading.project import Project

_NUMBER = r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"


def form(project: Project, config: Config, without: Collection[str] = ()) -> dict[str, FormField]:
    fields = {name: _field(param) for name, param in config.model.params.items() if name not in without}
    placing: dict[str, Any] = {"section": "Where and how"}
    listed = ", ".join(config.clusters) or config.model.cluster
    choices = [listed] * bool(config.clusters) + project.cluster_names
    fields["cluster"] = FormField(listed, RESERVED["cluster"].description, type="string", enum=choices, **placing)
    for name in ("nodes", "processes_per_node", "start_from"):
        fields[name] = _field(RESERVED[name], optional=True, **placing)
    fields[ARGUMENTS] = _field(RESERVED[ARGUMENTS], optional=True, title="Extra arguments", **placing)
    return fields


def _field(param: Param, optional: bool = False, **schema: Any) -> FormField:
    schema |= {key: value for key, value in param if key in ("minimum", "maximum", "enum") and value is not None}
    types, value = [str(param.type)], param.default
    if param.type in ("integer", "number") and not param.enum:
        # Airflow's number field drops the 'e' of 1e-4 and clamps to the limits. This schema gets a plain text field,
        # and `prepare` reads the text. Only `examples` keeps Airflow from reformatting a value of two types.
        types.insert(0, "string")
        schema |= {"pattern": _NUMBER, "examples": [] if value is None else [as_text(value)]}
        value = str(value) if isinstance(value, int) and abs(value) > 2**53 else value  # JavaScript would round it.
    if param.type == "any":
        types = ["string", "number", "boolean", "array", "object", "null"]
        schema["examples"] = []
    elif optional or value in ("", [], {}):  # Airflow's form will not send an empty field unless it may be null.
        types.append("null")
    schema["type"] = types if len(types) > 1 else types[0]
    default = {} if param.required and not optional else {"default": value}
    return FormField(description=param.description or None, **default, **schema)
