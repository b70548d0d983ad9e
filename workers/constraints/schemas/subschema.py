"""A part of a schema with its path, whose keywords are checked as they are read."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from treadle.workers.constraints.schemas.faults import FaultPolicy, SchemaPath

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _are_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(name in TYPES for name in names)


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


# Keywords, what their value must be, and the test of that.
_KEYWORD_GROUPS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("type", f"one of {', '.join(TYPES)}, or a list of them", _is_type),
    ("$ref pattern format", "a string", lambda value: isinstance(value, str)),
    ("enum", "a list", lambda value: isinstance(value, list)),
    ("required", "a list of strings", _are_strings),
    ("allOf anyOf oneOf", "a list of schemas", _are_schemas),
    ("additionalProperties propertyNames additionalItems", "a schema", _is_schema),
    ("items prefixItems", "a schema or a list of them", lambda value: _is_schema(value) or _are_schemas(value)),
    ("properties patternProperties", "an object", lambda value: isinstance(value, dict)),
    ("minLength maxLength minItems maxItems minProperties maxProperties", "a whole number from 0", _is_count),
    ("minimum maximum", "a finite number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a finite number", lambda value: _is_number(value) or type(value) is bool),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
]
_KEYWORD_CHECKS = {
    keyword: (description, is_valid)
    for keywords, description, is_valid in _KEYWORD_GROUPS
    for keyword in keywords.split()
}


@dataclass(frozen=True, slots=True)
class Subschema:
    """A schema or a part of one. Two are equal if their paths are."""

    path: SchemaPath
    keywords: dict[str, Any] = field(compare=False)
    faults: FaultPolicy = field(compare=False)

    def get(self, keyword: str, default: Any = None) -> Any:
        """The keyword's value, or `default` if it is absent, or is not valid and may be passed over."""
        if keyword not in self.keywords:
            return default
        description, is_valid = _KEYWORD_CHECKS[keyword]
        if is_valid(self.keywords[keyword]):
            return self.keywords[keyword]
        self.faults.invalid(self.path, keyword, f"must be {description}")
        return default

    def child(self, *steps: str) -> Self:
        """The subschema that the steps lead to. It raises `LookupError` if they lead nowhere."""
        value: Any = self.keywords
        for step in steps:
            if isinstance(value, list) and step.isdecimal():
                value = value[int(step)]
            elif isinstance(value, dict):
                value = value[step]
            else:
                raise LookupError(step)
        if not _is_schema(value):
            self.faults.invalid((*self.path, *steps), "type", "cannot be read, since its schema is not an object")
        if value is False:
            return self.derived(steps, {"enum": []})
        return self.derived(steps, value if isinstance(value, dict) else {})

    def children(self, keyword: str) -> list[Self]:
        """The subschemas in a keyword that holds a list of them."""
        return [self.child(keyword, str(index)) for index in range(len(self.get(keyword, ())))]

    def derived(self, steps: SchemaPath, keywords: dict[str, Any]) -> Self:
        """A subschema below this one, with the given keywords."""
        return type(self)((*self.path, *steps), keywords, self.faults)

    def unenforceable(self, keyword: str, reason: str, remedy: str = "remove it") -> None:
        self.faults.unenforceable(self.path, keyword, reason, remedy)
