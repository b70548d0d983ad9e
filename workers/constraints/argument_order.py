"""A grammar for a tool's arguments in which the optional ones come in any order.

llguidance's JSON keeps the schema's order, so a model that writes a later argument first can never go back to an
earlier one. Here the object is written as Lark, whose rules carry a bit for each argument that has been written.
"""

import json
import re
from typing import Any

from treadle.workers.constraints.translator import JSON_WHITE_SPACE, schema_rule

Json = dict[str, Any]

_MAX_ARGUMENTS = 64  # a rule's parameter has this many bits
_MAX_COPIED_CHARACTERS = 1 << 16  # of definitions, which each argument that refers to one needs a copy of
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_ANNOTATION_KEYWORDS = ("title", "description", "default", "examples", "$schema", "$comment")
_UNDERSTOOD_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITION_KEYWORDS,
    *_ANNOTATION_KEYWORDS,
}
# A reference to anything but a definition, which would point elsewhere once the schema is taken apart.
_OTHER_REFERENCE = re.compile(r'"\$ref": (?!"#/(\$defs|definitions)/)')


def any_order_rule(schema: Json, strict: bool) -> str | None:
    """A Lark expression for the schema, or None if its order loses nothing or it cannot be taken apart.

    An argument waits only for the required ones that stand before it, so those keep the schema's order.
    """
    value_schemas = _value_schemas(schema)
    if not value_schemas:
        return None
    required = schema.get("required", [])
    rules = [
        'start: "{" GAP? first::0x0 "}"',
        f"GAP: /{JSON_WHITE_SPACE}/",
    ]
    members = []
    are_required_written = "true"  # Lark's condition that the required arguments so far have been written
    for bit, (name, value_schema) in enumerate(value_schemas.items()):
        json_key = json.dumps(name, ensure_ascii=False)
        key_literal = json.dumps(json_key, ensure_ascii=False)
        rules.append(f"value_{bit}: {schema_rule(value_schema, lenient=not strict, strict=strict)}")
        rules.append(f'member_{bit}: {key_literal} GAP? ":" GAP? value_{bit} GAP?')
        members.append(f"member_{bit} rest::set_bit({bit}) %if and(bit_clear({bit}), {are_required_written})")
        if name in required:
            are_required_written = f"bit_set({bit})"
    end = f'"" %if {are_required_written}'
    rules.append("first::_: " + "\n    | ".join([end, *members]))
    rules.append('comma: "," GAP?')
    rules.append("rest::_: " + "\n    | ".join([end, *(f"comma {member}" for member in members)]))
    return "%lark {\n" + "\n".join(rules) + "\n}"


def _value_schemas(schema: Json) -> dict[str, Json]:
    """For each argument, a schema that stands alone. It is empty if the schema is to be left whole."""
    if not _is_plain_object_with_optional_argument(schema):
        return {}
    properties = schema["properties"]
    definitions = {key: schema[key] for key in _DEFINITION_KEYWORDS if key in schema}
    referring = {name for name, value in properties.items() if '"$ref"' in json.dumps(value)}
    if len(referring) * len(json.dumps(definitions)) > _MAX_COPIED_CHARACTERS:
        return {}
    return {name: value | definitions if name in referring else value for name, value in properties.items()}


def _is_plain_object_with_optional_argument(schema: Json) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and 2 <= len(properties) <= _MAX_ARGUMENTS
        and schema.get("additionalProperties") is False
        and _UNDERSTOOD_KEYWORDS.issuperset(schema)
        and all(isinstance(name, str) for name in required)
        and set(required) < properties.keys()  # Each of them exists, and some argument is not among them.
        and all(isinstance(value, dict) for value in properties.values())
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )
