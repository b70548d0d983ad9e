"""Answers under a schema, a grammar or a regular expression, checked by other libraries."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, STORY, streamed_text, whole_text
from tests.support.server import serving

SCHEMA = {
    "type": "object",
    "properties": {
        "fruit": {"type": "string", "maxLength": 12},
        "colour": {"enum": ["red", "grün"]},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["fruit", "colour", "count"],
    "additionalProperties": False,
}
CHAINED = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)} | {"2000": {}}
GBNF = '# A list\nroot ::= item (", " item){2}\nitem ::= [a-c]{1,3} | "é"\n'
LIST = r"([a-c]{1,3}|é)(, ([a-c]{1,3}|é)){2}"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": SCHEMA, "grammar": ""},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"grammar": json.dumps(SCHEMA)},
    ],
)
def test_an_answer_follows_its_schema(smol_server, constraint):
    [choice] = smol_server.ask(CHAT, FRUIT | constraint | {"max_tokens": 200})["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("constraint", [{"grammar": GBNF}, {"regex": LIST}])
@pytest.mark.parametrize(
    "sampling", [{"top_k": 1}, {"top_k": 0}, {"ignore_eos": True}, {"banned_strings": ["A, ", "bb"]}]
)
def test_even_a_random_model_follows_a_grammar_since_the_mask_comes_first(tiny_server, constraint, sampling):
    for seed in range(6):
        body = STORY | constraint | sampling | {"temperature": 2, "seed": seed}
        text = whole_text(tiny_server, COMP, body)
        assert re.fullmatch(LIST, text)
        assert not any(phrase.lower() in text for phrase in sampling.get("banned_strings", ()))
        assert streamed_text(tiny_server, COMP, body) == text


def test_constrained_and_free_requests_in_one_batch_answer_as_they_do_alone(tiny_server):
    seeded = STORY | {"temperature": 1, "seed": 1, "max_tokens": 64}
    bodies = [
        seeded,
        seeded | {"regex": "[0-9]{40}"},
        seeded | {"json_schema": SCHEMA},
        seeded | {"regex": "[a-z ]{50}"},
    ]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda body: whole_text(tiny_server, COMP, body), bodies))
    assert together == [whole_text(tiny_server, COMP, body) for body in bodies]


def test_a_schema_may_hold_a_number_that_a_sampler_may_not(tiny_server):
    schema = {"type": "number", "minimum": 3.3e38, "maximum": 3.4e38}
    assert (
        3.3e38 <= json.loads(whole_text(tiny_server, COMP, STORY | {"json_schema": schema, "max_tokens": 80})) <= 3.4e38
    )
    function = {"name": "scale", "parameters": {"properties": {"by": schema}}}
    tiny_server.ask(CHAT, FRUIT | {"tools": [{"type": "function", "function": function}], "max_tokens": 1})
    assert tiny_server.post(COMP, STORY | {"temperature": 3.4e38}).status == 400


def test_an_empty_schema_alone_asks_for_any_json(smol_server):
    assert (
        whole_text(smol_server, COMP, STORY | {"json_schema": {}, "max_tokens": 2}).lstrip()[0] in '{["-0123456789tfn'
    )


@pytest.mark.parametrize(
    ("constraint", "where"),
    [
        ({"grammar": 'root ::= "a"\nnext ::= ("b"'}, "line 2"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"regex": "ab[z-a]"}, "z-a"),
        (
            {"response_format": {"type": "json_schema", "strict": True, "schema": {"uniqueItems": True}}},
            "#/uniqueItems",
        ),
        ({"json_schema": {"$ref": "#/$defs/nowhere"}}, "nowhere"),
        ({"json_schema": '{"type": '}, "column 10"),
        ({"grammar": "root ::= " + "(" * 5000}, "grammar"),
        ({"grammar": 'root ::= root "a"'}, "no text"),
        ({"grammar": "start: /a/"}, "::="),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAINED}}, "nested"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "integer"}}}, "json_schema.schema"),
        ({"response_format": {"json_schema": {"schema": SCHEMA}}}, "must have the type"),
        ({"response_format": {"type": "json_schema", "strict": True, "schema": {"oneOf": [{}, {}]}}}, "oneOf"),
        ({"regex": "a", "grammar": 'root ::= "b"'}, "together with grammar"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_a_400_that_says_where(tiny_server, constraint, where):
    answer = tiny_server.post(COMP, STORY | constraint | {"stream": True})
    assert (answer.status, answer.json["error"]["param"]) == (400, next(iter(constraint)))
    assert where in answer.json["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_grammar_file_as_windows_saves_it_is_the_default(tiny_file, tmp_path, encoding):
    (tmp_path / "list.gbnf").write_bytes(GBNF.replace("\n", "\r\n").encode(encoding))
    with serving("-m", tiny_file, "--in-process", "--grammar-file", tmp_path / "list.gbnf") as server:
        assert re.fullmatch(LIST, whole_text(server, COMP, STORY))
        assert whole_text(server, COMP, STORY | {"regex": "own"}) == "own"
        assert not re.fullmatch(LIST, whole_text(server, COMP, STORY | {"grammar": ""}))


@pytest.mark.tier2
def test_slow_grammars_are_stopped_and_hold_up_no_other_request(tiny_server):
    # llguidance's time grows with the square of the number of ranges in a class.
    slow = f"[{''.join(chr(0x10000 + 2 * n) for n in range(200_000))}]"
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(tiny_server.post, COMP, STORY | {"regex": slow + end}) for end in ("", "a")]
        for _ in range(5):
            tiny_server.ask(COMP, STORY)
        assert not any(future.done() for future in waiting)
    assert all("more than 3 s" in future.result().json["error"]["message"] for future in waiting)


def test_a_ban_backs_out_of_a_character_that_the_grammar_would_have_it_finish(tiny_server):
    body = STORY | {"regex": "[龘a]{6}", "banned_strings": ["龘"], "logit_bias": [["龘", 50], [2, False], [0, False]]}
    assert whole_text(tiny_server, COMP, body) == "aaaaaa"


def test_a_grammar_and_bans_that_leave_no_answer_are_the_requests_fault(tiny_server):
    answer = tiny_server.post(COMP, STORY | {"regex": "Yes, sorry", "banned_strings": ["sorry"]})
    assert answer.status == 400
    assert "banned_strings" in answer.json["error"]["message"]


def test_tokens_that_hold_a_banned_phrase_whole_cost_no_step(tiny_server):
    before = tiny_server.workers()[0]["generated_tokens"]
    text = whole_text(tiny_server, COMP, STORY | {"regex": "[a-z ]{200}", "banned_strings": [" ", "E"]})
    assert not {" ", "e"} & set(text)
    assert tiny_server.workers()[0]["generated_tokens"] - before == STORY["max_tokens"]
