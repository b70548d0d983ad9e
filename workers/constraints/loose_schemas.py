"""Loosens the schema of a tool that is not strict, until llguidance can enforce it. It runs in a `Sandbox`.

Agents bring dozens of tools that others wrote. One look-ahead or dangling reference among them must not end every chat.
"""

import json
from typing import Any

from treadle.workers.constraints.translator import schema_rule, translate

Json = dict[str, Any]

# The keywords that an outline keeps, by what they hold.
_SCHEMAS_BY_NAME_KEYWORDS = ("properties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")  # one, or a list
_PLAIN_KEYWORDS = ("type", "required", "enum", "const", "$ref")


def enforceable(schemas: str) -> tuple[str, str]:
    """The nearest schemas that can be enforced, and an empty error message, as a `Sandbox` expects.

    Both the argument and the result are JSON, with a schema for each tool's name.
    """
    loosened = {name: _nearest_enforceable(schema) for name, schema in json.loads(schemas).items()}
    return json.dumps(loosened), ""


def _nearest_enforceable(schema: Json) -> Json:
    """The first that can be enforced of the schema, its outline, its arguments' names, and any object."""
    if _is_enforceable(schema):
        return schema
    outline = _outline(schema)
    for looser in (outline, _names_only(outline)):
        if _is_enforceable(looser):
            return looser
    return {"type": "object"}


def _is_enforceable(schema: Json) -> bool:
    rules = {"it": schema_rule(schema, lenient=True)}
    return not translate("tools", ['start: "any"', rules]).error


def _outline(schema: Any) -> Any:
    """The schema's names, types and choices, without patterns or bounds. A name that is required is also allowed."""
    if isinstance(schema, list):
        return [_outline(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    outline = {key: schema[key] for key in _PLAIN_KEYWORDS if schema.get(key) not in (None, [])}
    outline |= {key: _outline(schema[key]) for key in _SUBSCHEMA_KEYWORDS if schema.get(key) is not None}
    for key in _SCHEMAS_BY_NAME_KEYWORDS:
        if isinstance(schema.get(key), dict):
            outline[key] = {name: _outline(subschema) for name, subschema in schema[key].items()}
    required = outline.pop("required", None)
    if isinstance(required, list):
        outline["required"] = [name for name in required if isinstance(name, str)]
        properties = outline.get("properties", {})
        outline["properties"] = properties | {name: {} for name in outline["required"] if name not in properties}
    return outline


def _names_only(outline: Json) -> Json:
    """An outline in which each argument may have any value."""
    kept = {key: outline[key] for key in ("type", "required", "additionalProperties") if key in outline}
    return kept | {"properties": {name: {} for name in outline.get("properties", ())}}
