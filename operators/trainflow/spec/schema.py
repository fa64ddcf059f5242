"""JSON Schemas of model and cluster files, for editors. A key's description is the docstring under its field."""

import ast
import contextlib
import inspect
import textwrap
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from trainflow.plugins import LAUNCHERS
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.params import Param
from trainflow.spec.keys.stages import ModelWithStages

_SCALAR = {"type": ["string", "number", "boolean"]}
_TEMPLATE = {"type": "string", "pattern": r"\{[{%]"}
_EXTENDS = "Another file to start from. Mappings merge, lists and single values replace, and null removes a key."
_OVERRIDES = "For each cluster, by name, the keys that differ there. Not params, schedule, store or airflow."


class _AsPeopleType(GenerateJsonSchema):
    """Widens each type to all that the loader accepts: short forms, templates, nulls, and one item for a list."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        full = super().model_schema(schema)
        docstrings = _docstrings(schema["cls"])
        for key, value in full["properties"].items():
            # Editors show the description that stands beside `anyOf`, not one inside it.
            description = value.pop("description", docstrings.get(key, ""))
            full["properties"][key] = {"description": description, "anyOf": [value, {"type": "null"}]}
        if schema["cls"] is Param:
            return {"anyOf": [full, {"not": {"type": "object", "required": ["default"]}}]}  # A value, or a group.
        short = getattr(schema["cls"], "short", None)
        return {"anyOf": [full, full["properties"][short]]} if short else full

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        values = super().dict_schema(schema).get("additionalProperties", True)
        return {"type": "object", "additionalProperties": values is True or {"anyOf": [values, {"type": "null"}]}}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        full = super().tuple_schema(schema)
        return {"anyOf": [full, full["items"]]}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return dict(_SCALAR)

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), {"type": "string"}]}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"type": "string"}]}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [super().bool_schema(schema), _TEMPLATE]}


def _docstrings(section: type) -> dict[str, str]:
    """The docstring under each field. Pydantic can read them too, but would slow every start of trainflow."""
    found = {}
    for base in reversed(section.__mro__[:-2]):  # The last two are BaseModel and object.
        with contextlib.suppress(OSError, TypeError):  # A plugin may come without its source.
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                        found[key] = inspect.cleandoc(text)
    return found


def _add_keys_of_launchers(definitions: dict[str, Any]) -> None:
    """A key that several launchers declare accepts what any of them accepts."""
    offered = definitions["Launcher"]["anyOf"][0]["properties"]
    for kind in LAUNCHERS.working.values():
        launcher = kind.model_json_schema(schema_generator=_AsPeopleType)
        definitions.update(launcher.get("$defs", {}))
        for key, value in launcher["anyOf"][0]["properties"].items():
            forms = offered.setdefault(key, value)["anyOf"]
            forms += [form for form in value["anyOf"] if form not in forms]


def json_schema(kind: str) -> dict[str, Any]:
    schema = (Cluster if kind == "cluster" else ModelWithStages).model_json_schema(schema_generator=_AsPeopleType)
    del schema["required"]  # A file may leave any key to the one that it extends.
    for name in schema["$defs"].keys() & {"Stage", "Evaluation", "Sweep"}:
        del schema["$defs"][name].get("anyOf", [schema["$defs"][name]])[0]["required"]
    keys = schema["properties"]
    if kind == "model":
        _add_keys_of_launchers(schema["$defs"])
        keys["overrides"] = {"description": _OVERRIDES, "type": "object", "additionalProperties": {"$ref": "#"}}
    keys["extends"] = {"description": _EXTENDS, "type": "string"}
    return {"$schema": _AsPeopleType.schema_dialect, **schema, "title": f"trainflow {kind} file"}
