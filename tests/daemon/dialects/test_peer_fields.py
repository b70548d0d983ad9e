"""Each field of the other servers is honoured or refused. In the tiny model, token 1 is <|im_start|>."""

import re
from pathlib import Path

import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, KOBOLD, NATIVE, STORY, streamed_text, whole_text
from tests.daemon.dialects.test_fields import refusal
from treadle.daemon.dialects.kobold.generate import KoboldFields
from treadle.daemon.dialects.llama.completion import LlamaFields
from treadle.daemon.dialects.openai.chat_completions import ChatFields
from treadle.daemon.dialects.openai.completions import CompletionFields
from treadle.daemon.dialects.peer_fields import PEER_FIELDS
from treadle.daemon.dialects.shared_fields import GenerationFields, SharedFields
from treadle.daemon.fields.constraints import ConstraintFields
from treadle.daemon.fields.sampling import SamplingFields

ROUTE_FIELDS = (CompletionFields, ChatFields, LlamaFields, KoboldFields)
SHARED_GROUPS = (GenerationFields, SamplingFields, ConstraintFields)
BODIES = {COMP: STORY, CHAT: FRUIT, NATIVE: STORY, KOBOLD: STORY}
START = "<|im_start|>"


def names_with(verdict):
    return [name for rows in PEER_FIELDS.values() for row in rows if row.verdict == verdict for name in row.names]


def spellings_read_by(*groups):
    return [spelling for group in groups for name in group.model_fields for spelling in group.spellings_of(name)]


def routes_that_read(name):
    return [own for own in ROUTE_FIELDS if name in spellings_read_by(*SHARED_GROUPS, own)]


def token(server, text):
    (id,) = server.ask("/tokenize", {"content": text})["tokens"]
    return id


def in_turn(*tokens):
    """Settings under which a model writes these tokens, in this order, if its prompt ends in none of them."""
    biases = [[token, 900 - 100 * place] for place, token in enumerate(tokens)]
    penalty = {"presence_penalty": 1000, "repeat_last_n": len(tokens), "samplers": "et"}
    return {"prompt": "~~~~~~~~", "temperature": 0, "max_tokens": len(tokens), "logit_bias": biases} | penalty


def test_the_table_says_what_the_routes_do():
    names = [name for rows in PEER_FIELDS.values() for row in rows for name in row.names]
    assert len(names) == len(set(names))
    for spellings in (spellings_read_by(*SHARED_GROUPS), *map(spellings_read_by, ROUTE_FIELDS)):
        assert len(spellings) == len(set(spellings))
    assert [name for name in names_with("honoured") if len(routes_that_read(name)) < len(ROUTE_FIELDS)] == []
    assert [name for name in names_with("honoured on some routes") if not routes_that_read(name)] == []
    for own in ROUTE_FIELDS:
        assert set(names_with("refused")) <= SharedFields.names_with(own)


def test_the_manual_names_every_field_that_is_refused():
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    assert [name for name in names_with("refused") if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "field",
    [
        {"chat_template": "{{ messages }}"},
        {"documents": [{"title": "Figs", "text": "They are sweet."}]},
        {"prompt_logprobs": 0},
        {"use_beam_search": True},
        {"truncate_prompt_tokens": 4},
        {"web_search_options": {}},
        {"moderation": {"model": "omni-moderation-latest"}},
        {"return_prompt_text": True},
        {"eta_cutoff": 3},
        {"structured_outputs": {"json": {}, "whitespace_pattern": " "}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_we_lack_is_refused_by_name_on_every_route(tiny_server, path, field):
    message = refusal(tiny_server.post(path, BODIES[path] | field))
    assert message.startswith(next(iter(field)))
    assert "does not support" in message


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_choice": ["a.b|(c)/é\n"]}, re.escape("a.b|(c)/é\n")),
        ({"guided_json": {"enum": [17]}}, "17"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_grammar": 'root ::= "fig"'}, "fig"),
        ({"structured_outputs": {"choice": ["yes", "no"], "json": None}}, "yes|no"),
        ({"structured_outputs": {"json": {"enum": [17]}}}, "17"),
        ({"allowed_token_ids": [3 + ord("x"), 3 + ord("y")]}, "[xy]{32}"),
        ({"allowed_token_ids": [3 + ord("x"), 3 + ord("y")], "bad_words": ["x"]}, "y{32}"),
        ({"skip_special_tokens": False, "logit_bias": [[1, 100]], "max_tokens": 1}, re.escape(START)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_vllms_constraints_are_honoured_on_every_route(tiny_server, field, pattern):
    for path, body in BODIES.items():
        assert re.fullmatch(pattern, whole_text(tiny_server, path, body | field))


def test_every_prompt_of_a_batch_keeps_to_the_allowed_tokens(tiny_server):
    body = STORY | {"prompt": ["a", "b"], "allowed_token_ids": [3 + ord("x")], "max_tokens": 2}
    assert [choice["text"] for choice in tiny_server.ask(COMP, body)["choices"]] == ["xx", "xx"]


@pytest.mark.parametrize("name", ["stop_token_ids", "allowed_token_ids"])
@pytest.mark.parametrize("id", [-1, 10**6])
def test_an_id_outside_the_vocabulary_is_refused(tiny_server, name, id):
    assert refusal(tiny_server.post(COMP, STORY | {name: [5, id]})).startswith(name)


def test_a_stop_token_ends_the_answer_even_when_end_tokens_are_ignored(tiny_server):
    body = in_turn(" cat", " dog", " two") | {"stop_token_ids": [token(tiny_server, " dog")], "ignore_eos": True}
    (choice,) = tiny_server.ask(COMP, body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" cat", "stop")


@pytest.mark.parametrize(
    ("stop", "text", "stop_type"),
    [
        (START, " cat", "word"),
        (f"{START} dog", " cat", "word"),
        (f"at{START}", " c", "word"),
        (f"{START} two", " cat dog two", "limit"),
    ],
)
def test_a_control_tokens_text_in_a_stop_string_means_that_token(tiny_server, stop, text, stop_type):
    body = in_turn(" cat", 1, " dog", " two") | {"stop": [stop]}
    reply = tiny_server.ask(NATIVE, body)
    assert (reply["content"], reply["stop_type"]) == (text, stop_type)
    assert reply["stopping_word"] == (stop if stop_type == "word" else "")
    assert streamed_text(tiny_server, COMP, body) == text


def test_a_control_token_that_is_spelled_out_still_stops(tiny_server):
    assert whole_text(tiny_server, COMP, STORY | {"guided_choice": [f"a{START}b"], "stop": [START]}) == "a"


def test_a_control_tokens_text_means_that_token_in_bans_and_biases(tiny_server):
    def tokens(**more):
        return tiny_server.ask(NATIVE, in_turn(" cat", 1, " dog") | {"return_tokens": True} | more)["tokens"]

    cat, dog = token(tiny_server, " cat"), token(tiny_server, " dog")
    assert tokens() == [cat, 1, dog]
    assert tokens(banned_strings=[START])[:2] == [cat, dog]
    assert tokens(banned_strings=[f"{START} dog"])[:2] == [cat, dog]
    assert tokens(logit_bias=[[START, 100]])[0] == 1


def test_a_control_token_that_is_a_dry_breaker_is_not_penalised(tiny_server):
    body = STORY | {"prompt": "abc<|im_end|>abc", "logit_bias": [[2, 50]], "max_tokens": 1, "return_tokens": True}
    body |= {"dry_multiplier": 1000, "samplers": "dt"}
    assert tiny_server.ask(NATIVE, body)["tokens"] != [2]
    assert tiny_server.ask(NATIVE, body | {"dry_sequence_breakers": ["<|im_end|>"]})["tokens"] == [2]


LAZY = {
    "grammar": 'root ::= "<|im_start|>" "7"',
    "grammar_lazy": True,
    "grammar_triggers": [{"type": 1, "value": START}],
}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"min_tokens": 2, "logit_bias": [[2, 200], ["x", 100]]}, "xx"),
        ({"n_indent": 2, "guided_choice": ["a\n  b\nc"]}, "a\n  b\n"),
        ({"t_max_predict_ms": 1e-6, "guided_choice": ["ab\nc"]}, "ab\n"),
        (LAZY | {"logit_bias": [[1, 100]], "preserved_tokens": [START]}, f"{START}7"),
        (LAZY | {"logit_bias": [["x", 100]], "max_tokens": 2}, "xx"),
        ({"samplers": ["temperature", "infill"], "temperature": 1000}, ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_fields_of_agents_and_editors_are_honoured(tiny_server, fields, text):
    for path in (NATIVE, CHAT):
        assert whole_text(tiny_server, path, BODIES[path] | fields) == text


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens may not be more than max_tokens"),
        ({"thinking_budget_tokens": 100}, "reasoning_budget_tokens asks for a limit on thinking outside a chat"),
        (LAZY | {"grammar_triggers": []}, "grammar_lazy needs grammar_triggers"),
        (LAZY | {"grammar_triggers": [{"type": 2, "value": "a(?=b)"}]}, "grammar_triggers hold a pattern that RE2"),
        (LAZY | {"grammar_triggers": ["a"]}, "grammar_triggers must each have a type"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_those_fields_are_refused_where_they_cannot_be_kept(tiny_server, fields, complaint):
    assert refusal(tiny_server.post(NATIVE, STORY | fields)).startswith(complaint)
