"""/tokenize and /detokenize, and the check of a body's long lists of numbers."""

import json

import pytest

from tests.support.models import TINY_VOCABULARY_SIZE
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import decode_body

BANG = 3 + ord("!")  # the tiny vocabulary has three control tokens, and then the bytes
SHORT_AND_LONG = pytest.mark.parametrize("count", [1, 5000])


@SHORT_AND_LONG
def test_text_becomes_tokens_and_comes_back(tiny_server, count):
    text, tokens = "<|im_start|>" + "!" * count, [1] + [BANG] * count
    assert tiny_server.ask("/tokenize", {"content": text}) == {"tokens": tokens}
    assert tiny_server.ask("/detokenize", {"tokens": tokens}) == {"content": text, "prompt": text}


@SHORT_AND_LONG
@pytest.mark.parametrize(
    ("stray", "complaint"),
    [(-1, "names token -1,"), (TINY_VOCABULARY_SIZE, "ids run from 0 to"), (True, "token ids"), (1.0, "token ids")],
)
def test_what_is_not_a_token_id_is_refused_by_its_field(tiny_server, count, stray, complaint):
    answer = tiny_server.post("/detokenize", {"tokens": [BANG] * count + [stray]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "tokens")
    assert complaint in answer.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": ["!"]}),
        ("/tokenize", {"messages": [{"role": "user", "content": "!"}]}),
        ("/api/extra/tokencount", {"messages": [{"role": "user", "content": "!"}]}),
    ],
)
def test_text_in_a_field_that_is_not_read_is_refused_and_not_counted_as_empty(tiny_server, path, body):
    answer = tiny_server.post(path, body)
    assert (answer.status, answer.json["error"]["param"]) == (400, next(iter(body)))


def test_a_prompt_may_stand_beside_the_content(tiny_server):
    assert tiny_server.ask("/tokenize", {"content": "!", "prompt": "!"}) == {"tokens": [BANG]}


@pytest.mark.parametrize("faults", [[float("nan")], [1e31, -1e31], [0.5, 10**400], [[float("inf")]]])
def test_a_fault_is_found_at_the_end_of_a_long_list_of_numbers(faults):
    with pytest.raises(FieldError, match="holds"):
        decode_body(json.dumps({"tokens": [1] * 1000 + faults}).encode())


def test_a_lone_surrogate_is_found_at_the_end_of_a_long_list_of_numbers():
    assert decode_body(json.dumps({"tokens": [1] * 1000 + ["\ud800"]}).encode())["tokens"][-1] == "\ufffd"


def test_numbers_may_add_up_to_more_than_the_limit_on_each():
    body = {"values": [1e29] * 1000}
    assert decode_body(json.dumps(body).encode()) == body
