"""The orders in which a tool's arguments may come."""

import json
from itertools import product

import pytest

from tests.support.schemas import Language, tool_grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "offset": {"type": "integer"},
        "mode": {"$ref": "#/$defs/mode"},
        'li"mït': {"type": "array", "items": {"type": "number"}},
    },
    "required": ["path", "mode"],
    "additionalProperties": False,
    "$defs": {"mode": {"enum": ["r", "w"]}},
}
VALUES = {"path": "a, b", "offset": 10, "mode": "r", 'li"mït': [1, 2.5]}


def acceptor(schema):
    return Language(tool_grammar(schema)).__contains__


def written(names):
    return "{" + ", ".join(json.dumps({name: VALUES[name]}, ensure_ascii=False)[1:-1] for name in names) + "}"


def test_each_argument_comes_once_and_after_the_required_ones_before_it():
    accepts, (path, offset, mode, limit) = acceptor(SCHEMA), VALUES
    orders = {names for count in range(5) for names in product(VALUES, repeat=count) if accepts(written(names))}
    assert orders == {
        (path, mode),
        (path, mode, offset),
        (path, mode, limit),
        (path, offset, mode),
        (path, offset, mode, limit),
        (path, mode, offset, limit),
        (path, mode, limit, offset),
    }


def test_values_keep_to_their_schemas_in_any_layout():
    accepts = acceptor(SCHEMA | {"required": []})
    backwards = dict(reversed(VALUES.items()))
    for layout in ({"indent": 4}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}):
        assert accepts(json.dumps(backwards, ensure_ascii=False, **layout))
    assert accepts("{}")
    for text in ('{"mode": "x"}', '{"offset": 1.5}', '{"other": 1}', '{"offset": 1,}', '{, "offset": 1}'):
        assert not accepts(text)


@pytest.mark.parametrize(
    ("change", "is_free"),
    [
        ({"required": list(VALUES)}, False),
        ({"additionalProperties": True}, False),
        ({"properties": SCHEMA["properties"] | {f"more{index}": {} for index in range(61)}}, False),
        ({"minProperties": 3}, True),
        ({"properties": SCHEMA["properties"] | {"child": {"$ref": "#"}}}, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_order_is_free_unless_all_are_required_or_there_are_too_many_to_count(change, is_free):
    accepts, (path, offset, mode, limit) = acceptor(SCHEMA | change), VALUES
    assert accepts(written([path, offset, mode, limit]))
    assert accepts(written([path, mode, limit, offset])) == is_free
