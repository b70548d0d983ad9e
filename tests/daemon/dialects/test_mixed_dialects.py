"""What clients of one dialect send to another's routes."""

import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, NATIVE, streamed, whole_text
from tests.daemon.dialects.test_fields import refusal

HELLO = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
LINES = {"prompt": "Hello", "max_tokens": 40, "grammar": 'root ::= "one two\\nthree"'}


def test_a_spelling_at_its_default_does_not_hide_another(tiny_server):
    assert tiny_server.ask(NATIVE, HELLO | {"max_tokens": -1, "n_predict": 3})["tokens_predicted"] == 3
    assert whole_text(tiny_server, COMP, LINES | {"stop": [], "stop_sequence": ["two"]}) == "one "


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"singleline": True}, "one two"), ({"stop": "two", "trim_stop": False}, "one two"), ({"stop": "two"}, "one ")],
)
def test_kobolds_stop_fields_work_on_text_completions(tiny_server, fields, text):
    assert whole_text(tiny_server, COMP, LINES | fields) == text
    assert "".join(event["choices"][0]["text"] for event in streamed(tiny_server, COMP, LINES | fields).events) == text


@pytest.mark.parametrize("fields", [{"memory": "A cat. "}, {"singleline": True}])
def test_a_known_field_is_refused_where_it_would_do_nothing(tiny_server, fields):
    for path, body in ((CHAT, FRUIT), (NATIVE, HELLO)):
        assert refusal(tiny_server.post(path, body | fields)).startswith(f"{next(iter(fields))} asks for")


def test_retaining_a_grammars_state_is_refused_only_beside_a_grammar(tiny_server):
    retained = {"grammar_retain_state": True}
    assert whole_text(tiny_server, COMP, HELLO | retained) == whole_text(tiny_server, COMP, HELLO)
    assert refusal(tiny_server.post(COMP, LINES | retained)).startswith("grammar_retain_state asks for")


def test_the_seed_that_llama_server_reports_as_its_default_is_random(tiny_server):
    body = HELLO | {"seed": 4294967295, "max_tokens": 1}
    assert len({tiny_server.ask(NATIVE, body)["generation_settings"]["seed"] for _ in range(2)}) == 2


def test_a_route_that_treadle_lacks_is_refused_by_name(tiny_server):
    for path, word in (("/infill", "infill"), ("/slots/0?action=save", "slot"), ("/v1/responses/compact", "compact")):
        answer = tiny_server.post(path, {})
        assert (answer.status, answer.json["error"]["type"]) == (501, "not_supported_error")
        assert word in answer.json["error"]["message"]
    assert tiny_server.get("/lora-adapters").json == []
