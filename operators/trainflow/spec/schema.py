"""JSON Schemas of model and cluster files, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.params import Param

_SCALAR = {"type": ["string", "number", "boolean"]}
_TEMPLATE = {"type": "string", "pattern": r"\{[{%]"}


class _AsPeopleType(GenerateJsonSchema):
    """Widens each type to what the loader takes: short forms, templates, nulls, and one item for a list."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        full = super().model_schema(schema)
        full["properties"] = {key: {"anyOf": [value, {"type": "null"}]} for key, value in full["properties"].items()}
        if schema["cls"] is Param:
            return {"anyOf": [full, {"not": {"type": "object"}}]}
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


def json_schema(kind: str) -> dict[str, Any]:
    schema = (Cluster if kind == "cluster" else Model).model_json_schema(schema_generator=_AsPeopleType)
    # A file may leave any key to the one that it extends.
    del schema["required"]
    if kind == "model":
        schema["properties"]["overrides"] = {"type": "object", "additionalProperties": {"$ref": "#"}}
    schema["properties"]["extends"] = {"type": "string"}
    return {"$schema": _AsPeopleType.schema_dialect, **schema, "title": f"trainflow {kind} file"}
