"""The orders in which a tool's arguments may come."""

import json
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from treadle.workers.constraints.argument_order import any_order_rule
from treadle.workers.constraints.translator import grammar_from_lark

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
BYTES = LLTokenizer("byte")


def acceptor(schema):
    start = LLMatcher(BYTES, grammar_from_lark(f"start: {any_order_rule(schema, strict=True)}"), log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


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
    "change",
    [
        {"required": list(VALUES)},
        {"required": ["absent"]},
        {"additionalProperties": True},
        {"minProperties": 3},
        {"properties": SCHEMA["properties"] | {"child": {"$ref": "#"}}},
    ],
    ids=str,
)
def test_a_schema_that_needs_no_taking_apart_or_would_not_survive_it_is_left_whole(change):
    assert any_order_rule(SCHEMA | change, strict=True) is None
