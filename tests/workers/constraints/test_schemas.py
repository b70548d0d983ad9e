"""The grammars of JSON schemas, against the jsonschema library, `re` and plain arithmetic."""

import json
import random
import re
from itertools import product

import jsonschema
import pytest

from tests.support.schemas import Language, response_grammar, tool_grammar
from treadle.workers.constraints.translator import loosened_keywords

NAMES = ("a", "b", "ab")
SCALARS = (None, True, 0, 1, 2.5, -3, "", "a", "ab")


def language(schema, strict=True):
    return Language(response_grammar(schema, strict))


def random_schema(chance, depth):
    """A few keywords, which often contradict each other."""

    def inner():
        return random_schema(chance, depth - 1) if chance.random() < 0.9 else chance.random() < 0.5

    def some(items):
        return chance.sample(items, chance.randint(1, 2))

    makers = {
        "type": lambda: some(["object", "array", "string", "integer", "number", "null"]),
        "enum": lambda: some([*SCALARS, [1, "a"], {"a": 1}]),
        "required": lambda: some(NAMES),
        "pattern": lambda: chance.choice(["^a", "^[ab]*$"]),
        "multipleOf": lambda: chance.choice([2, 0.5]),
        "uniqueItems": lambda: True,
    }
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[keyword] = lambda: chance.choice([-3, 0, 1, 2.5])
    for keyword in ("minLength", "maxLength", "minItems", "maxItems", "maxProperties"):
        makers[keyword] = lambda: chance.randint(0, 3)
    if depth:
        makers |= dict.fromkeys(("items", "additionalProperties", "propertyNames"), inner)
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda: [inner(), inner()])
        makers["properties"] = lambda: {name: inner() for name in some(NAMES)}
        makers["patternProperties"] = lambda: {pattern: inner() for pattern in some(["^a", "^.?b$"])}
    return {keyword: makers[keyword]() for keyword in chance.sample(list(makers), chance.randint(1, 4))}


@pytest.mark.tier2
def test_whatever_a_random_strict_schema_generates_is_valid():
    served = 0
    for seed in range(400):
        schema = random_schema(random.Random(seed), depth=2)
        translation = response_grammar(schema)
        if translation.error:
            assert re.match("allows no value at #|cannot be enforced at #", translation.error), schema
            continue
        served += 1
        for text in Language(translation).walks(3):
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
    assert served > 200


@pytest.mark.tier2
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_is_allowed_exactly_if_it_is_within_its_bounds(kind):
    chance = random.Random(kind)
    bounds = [None, 0, 1, -1, 9, 10, 99, -120, 1000, 0.5, -0.05, 0.125, 19.99, 2**63 - 1, -(2**63)]
    for _ in range(60):
        keywords = chance.choice(["minimum", "exclusiveMinimum"]), chance.choice(["maximum", "exclusiveMaximum"])
        given = dict(zip(keywords, chance.choices(bounds, k=2), strict=True))
        schema = {"type": kind} | {keyword: bound for keyword, bound in given.items() if bound is not None}
        steps = (-10, -1, 0, 1, 10) if kind == "integer" else (-1, -0.01, 0, 0.001, 1)
        centres = [
            int(bound) if kind == "integer" else bound for bound in bounds[1:] if kind == "integer" or abs(bound) < 1e9
        ]
        texts = [
            f"{centre + step}" if kind == "integer" else f"{centre + step:.4f}"
            for centre, step in product(centres, steps)
        ]
        validator = jsonschema.Draft202012Validator(schema)
        translation = response_grammar(schema)
        allowed = () if translation.error else Language(translation)
        assert [text for text in texts if text in allowed] == [
            text for text in texts if validator.is_valid(json.loads(text))
        ], schema


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({}, ["6.022e23", "-1E-05", "15e3", "1.5e300"], ["1e999", "01", "1."]),
        ({"exclusiveMinimum": 0}, ["6.022e+23", "1e-9"], ["0", "0.0", "-1e3", "0e1"]),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999", "9e-2"], ["0.99999999999999999", "1e0"]),
        ({"minimum": -3.4e38, "maximum": 3.4e38}, ["9.9e37", "-2e-40"], ["3.5e38", "-1e39"]),
        ({"multipleOf": 0.01, "minimum": 0}, ["19.99", "3"], ["0.001", "-1"]),
        ({"multipleOf": 0.07}, ["0.21", "-7"], ["0.2", "1"]),
    ],
)
def test_exponents_and_the_last_digits_keep_to_the_bounds(bounds, good, bad):
    numbers = language({"type": "number"} | bounds)
    assert [text for text in good + bad if text in numbers] == good


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "a", "^a|b$", "^(a|b)*?$", "(^|b)a", "^a{2}", r"^[^a]\W?$", r"\\", '^["-\\\\]+$', "^.$", "(?s)^.$"),
        *(r"\s\S", "(?i)^A", "^(?i:A)a", r"^[\w.-]+$", r"\x61\u0062", "[]a]", "a{", r"^(?:a$|b)\n?"),
        *("^(?!a)", "a(?=b)", r"^(?!\.)(?!.*\.\.)[ab.]+$", "^(?=.*a)(?=.*b).{2}$", "^(a(?!b))?b?$", "^(?!^[.]*$)"),
    ],
)
def test_a_pattern_allows_the_strings_in_which_re_finds_it(pattern):
    strings = ["".join(letters) for count in range(4) for letters in product('ab."\\\né', repeat=count)]
    allowed = language({"type": "string", "pattern": pattern})
    reference = re.compile(pattern.replace("$", r"\Z"), re.ASCII)  # as JavaScript reads it
    assert [text for text in strings if json.dumps(text, ensure_ascii=False) in allowed] == [
        text for text in strings if reference.search(text)
    ]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
        ("date-time", ["2024-01-05T09:30:00Z", "2024-01-05T09:30:00.25+01:00"], ["2024-01-05T24:00:00Z"]),
        ("duration", ["P3D", "PT1H30M", "P2W"], ["P", "PT", "3D"]),
        ("email", ["ann.o'neil+x@mail.example.org"], ["ann", ".ann@example.org", "ann@example..org"]),
        ("uri", ["https://example.org:8080/a%20b?c=d#e", "mailto:a@b.c", "file:///a", "http://[::1]/"], ["a b", "/a"]),
        ("ipv6", ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3"]),
    ],
)
def test_a_format_allows_its_ordinary_values(name, good, bad):
    allowed = language({"type": "string", "format": name})
    assert [text for text in good + bad if json.dumps(text) in allowed] == good


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({}, "[1, RUN2]"),
        ({"enum": [{"a": 1}]}, '{"a": 1\nRUN}'),
    ],
)
@pytest.mark.parametrize("run", ["\t" * 7, " " * 25, "\n\n", " \t"])
def test_white_space_is_no_more_than_ordinary_indentation(schema, text, run):
    allowed = language(schema)
    assert text.replace("RUN", "") in allowed
    assert text.replace("RUN", run) not in allowed


@pytest.mark.parametrize("layout", [{"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}, {}], ids=str)
def test_json_may_be_laid_out_and_escaped_in_the_usual_ways(layout):
    value = {"a": [{"b": {"c": [[1, "é😀/\x7f\x01"]], "d": {}}}, []]}
    assert json.dumps(value, **layout) in language({"type": "object"})


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer"}, "1RUN"),
        ({"type": "integer", "minimum": 5}, "5RUN"),
        ({"type": "integer", "multipleOf": 5}, "5RUN"),
        ({"type": "number"}, "1RUN"),
        ({"type": "number"}, "0.RUN"),
        ({"type": "number"}, "1eRUN"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "0.RUN"),
        ({"type": "number", "multipleOf": 0.01}, "1.RUN"),
        ({"type": "object"}, '{"a": 0.RUN}'),
        ({"format": "time"}, '"12:00:00.RUNZ"'),
        ({"format": "duration"}, '"P1RUND"'),
    ],
)
def test_a_run_of_digits_is_bounded(schema, text):
    allowed = language(schema)
    assert text.replace("RUN", "00") in allowed
    assert text.replace("RUN", "0" * 21) not in allowed


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {}}}, ['{"a":1}', "{}"], ['{"b":1}', "1"]),
        ({"properties": {"a": {}}, "additionalProperties": True}, ['{"a":1,"b":1}'], ['{"a":1,"\\u0061":1}']),
        ({"properties": {"a": {}}, "required": ["b"]}, ['{"a":1,"b":1}'], ['{"b":1,"c":1}']),
        ({"items": {"properties": {"a": {}}}}, ['[{"a":1}]'], ['[{"b":1}]']),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, ['{"a":1,"b":1}'], ['{"c":1}']),
        ({"propertyNames": {"enum": ["a", "b"]}}, ['{"b":1,"a":1}'], ['{"a":1,"a":1}', '{"c":1}']),
        (
            {"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2, "maxProperties": 2},
            ['{"a":1,"c":1}'],
            ['{"a":1}', '{"a":1,"b":1,"c":1}'],
        ),
        ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["[2,1]", "[]"], ["[1,1]"]),
        ({"items": [{"const": 1}], "additionalItems": {"const": 2}}, ["[1,2,2]"], ["[2]"]),
        ({"type": "array", "prefixItems": {"const": 1}}, ["[1,1]"], ["[1,2]"]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}}, ["1"], ["2"]),
        ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", "const": 1}}}, ["1"], ["2"]),
        ({"$id": "https://a.test/x", "$ref": "y", "$defs": {"a": {"$id": "y", "const": 1}}}, ["1"], ["2"]),
    ],
)
def test_a_schema_allows_what_it_asks_for(schema, good, bad):
    allowed = language(schema, strict=False)
    assert [text for text in good + bad if text in allowed] == good


def test_an_object_may_have_hundreds_of_optional_properties():
    allowed = language({"properties": {f"key{index}": {"type": "boolean"} for index in range(700)}})
    assert '{"key3": true, "key699": false}' in allowed
    assert '{"key3": true, "key3": false}' not in allowed


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        ({"type": "any"}, "is not valid: #/properties/a/type must be one of"),
        ({"pattern": "^(a$"}, "is not valid: #/properties/a/pattern is not a regular expression"),
        ({"$ref": "#/nowhere"}, "is not valid: #/properties/a/$ref points to #/nowhere"),
        ({"$ref": "#/properties/a"}, "is not valid: #/properties/a/$ref leads back to itself"),
        ({"minLength": -1}, "is not valid: #/properties/a/minLength must be"),
        ("string", "is not valid: #/properties/a"),
        ({"minimum": 2, "maximum": 1}, "allows no value at #/properties/a"),
    ],
)
def test_a_broken_part_is_refused_by_its_path_but_costs_a_loose_tool_only_that_part(broken, complaint):
    schema = {"properties": {"a": broken, "b": {"maximum": 5}}, "required": ["a", "b"]}
    assert response_grammar(schema, strict=False).error.startswith(complaint)
    assert complaint in tool_grammar(schema, strict=True)[1]
    arguments = Language(tool_grammar(schema, strict=False))
    assert '{"a": "x", "b": 5}' in arguments
    assert '{"a": "x", "b": 6}' not in arguments


def test_a_grammar_names_the_keywords_that_it_loosens():
    schema = {"properties": {"a": {"format": "path"}, "b": {"uniqueItems": True}, "c": {"format": "date"}}, "if": {}}
    assert loosened_keywords(response_grammar(schema, strict=False).grammar) == ["format", "if", "uniqueItems"]
    assert loosened_keywords(response_grammar({"format": "date"}).grammar) == []


@pytest.mark.parametrize("schema", [{"const": "\ud800"}, {"minimum": 10**400}, {"maximum": float("nan")}])
def test_what_only_a_schema_sent_as_text_can_hold_is_refused(schema):
    assert response_grammar(schema).error.startswith("is not valid")


def test_a_pattern_that_doubles_with_each_group_is_given_up():
    assert "too many parts" in response_grammar({"pattern": "((?=a).|b)" * 40}).error


@pytest.mark.tier2
def test_a_schema_whose_grammar_is_huge_is_refused():
    fields = {f"field{index}": {"pattern": f"^{index}" + "." * 500} for index in range(40)}
    assert "a grammar of more than 4194304 characters" in response_grammar({"properties": fields}, strict=False).error


def test_unions_that_multiply_are_refused_before_they_are_written_out():
    schema = {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 40}
    assert "more than 16384 alternatives" in response_grammar(schema).error
