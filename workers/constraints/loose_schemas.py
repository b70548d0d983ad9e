"""The nearest schema that can be enforced, for a tool that is not strict. It runs in a `Sandbox`.

Agents offer dozens of tools that others wrote. One look-ahead or dangling reference among them must not end every chat.
"""

import json
from typing import Any

from treadle.workers.constraints.translator import schema_rule, translate

Json = dict[str, Any]

_NAMED = ("properties", "$defs", "definitions")  # these hold a schema for each name
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")  # one, or a list
_PLAIN = ("type", "required", "enum", "const", "$ref")


def enforceable(schemas: str) -> tuple[str, str]:
    """Both the argument and the result are JSON, with a schema for each tool's name."""
    return json.dumps({name: _nearest(schema) for name, schema in json.loads(schemas).items()}), ""


def _nearest(schema: Json) -> Json:
    if _works(schema):
        return schema
    outline = _outline(schema)
    return next(filter(_works, [outline, _names_only(outline)]), {"type": "object"})


def _works(schema: Json) -> bool:
    return not translate("tools", ['start: "any"', {"it": schema_rule(schema, lenient=True)}])[1]


def _outline(schema: Any) -> Any:
    """Names, types and choices, without patterns or bounds. A name that is required is also allowed."""
    if isinstance(schema, list):
        return [_outline(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: schema[key] for key in _PLAIN if schema.get(key) not in (None, [])}
    kept |= {key: _outline(schema[key]) for key in _NESTED if schema.get(key) is not None}
    for key in _NAMED:
        if isinstance(schema.get(key), dict):
            kept[key] = {name: _outline(each) for name, each in schema[key].items()}
    if isinstance(required := kept.pop("required", None), list):
        kept["required"] = [name for name in required if isinstance(name, str)]
        named = kept.get("properties", {})
        kept["properties"] = named | {name: {} for name in kept["required"] if name not in named}
    return kept


def _names_only(outline: Json) -> Json:
    kept = {key: outline[key] for key in ("type", "required", "additionalProperties") if key in outline}
    return kept | {"properties": {name: {} for name in outline.get("properties", ())}}
