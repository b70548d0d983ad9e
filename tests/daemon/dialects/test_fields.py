"""The many ways in which clients spell a request, and the ways in which they get it wrong."""

import gzip
import json
import random

import pytest

from tests.daemon.calls import CHAT, COMP, COUNT, FRUIT, NATIVE, STORY, whole_text
from tests.support.chats import TIME, call, say, tool
from tests.support.models import TINY_VOCABULARY_SIZE, write_tiny_model
from tests.support.server import eventually, serving
from treadle.daemon.http.unknown_fields import MAX_LOGGED_NAMES, UnknownFieldLog
from treadle.daemon.server.routes import all_routes

SEEDED = STORY | {"temperature": 1, "seed": 5, "ignore_eos": True}
FIELD_NAMES = {route.path: route.field_names for route in all_routes()}
BODIES = {COMP: STORY, CHAT: FRUIT, NATIVE: STORY, "/tokenize": {}, "/detokenize": {}}


def refusal(answer):
    assert (answer.status, answer.headers.get_content_type()) == (400, "application/json"), answer.raw
    return answer.json["error"]["message"]


@pytest.mark.parametrize("path", [COMP, CHAT, NATIVE])
def test_null_is_the_same_as_absent(tiny_server, path):
    names, body = FIELD_NAMES[path], BODIES[path]
    assert whole_text(tiny_server, path, dict.fromkeys(names) | body) == whole_text(tiny_server, path, body)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"max_tokens": 5}, {"max_tokens": None, "n_predict": 5}),
        ({"max_tokens": 5}, {"max_tokens": None, "max_completion_tokens": 5.0}),
        ({"max_tokens": 2}, {"max_tokens": 20, "max_completion_tokens": 2}),
        ({"repeat_penalty": 1.5}, {"rep_pen": "1.5"}),
        ({"top_k": 3, "ignore_eos": True}, {"top_k": "3", "ignore_eos": 1}),
        ({"seed": 2**64 - 7}, {"seed": -7}),
        ({"samplers": "tkp"}, {"samplers": ["temperature", "top-k", "eta_cutoff", "nucleus"], "eta_cutoff": 0}),
        ({"samplers": "et", "rep_pen": 5}, {"samplers": ["repetition_penalty", "temperature"], "rep_pen": 5}),
        ({"repeat_penalty": 5}, {"repeat_penalty": 1, "repetition_penalty": 5}),
        ({"top_n_sigma": 0.5}, {"top_n_sigma": 0, "nsigma": 0.5}),
        ({"seed": 9}, {"seed": -1, "sampler_seed": 9}),
        ({"stop": ["e"]}, {"stop": ["zzz"], "stop_sequence": ["e"]}),
        ({"stop": ["e"]}, {"stop": "e", "stopping_strings": ["zzz"]}),
        ({"samplers": "k"}, {"samplers": "topk"}),
        ({"top_k": 0, "top_p": 1, "min_p": 0}, {"samplers": []}),
        ({"samplers": "tkp"}, {"samplers": "temp;top_k;top_p"}),
        ({"samplers": "ektspm", "rep_pen": 3, "top_k": 2}, {"sampler_order": [6, 0, 5, 2], "rep_pen": 3, "top_k": 2}),
        ({"samplers": "y", "typical": 0.5}, {"samplers": ["typ_p", "typical_p"], "typical_p": 0.5}),
        ({"banned_strings": ["e"]}, {"banned_strings": [], "banned_tokens": ["E"]}),
        ({"logit_bias": [[id, False] for id in range(200)]}, {"custom_token_bans": ",".join(map(str, range(200)))}),
        ({"stop": ["e"]}, {"stop": "e"}),
        ({}, {"stop": ""}),
        ({}, {"stop": [], "store": False, "x_trace": {"id": 1}}),
        ({"prompt": "!?"}, {"prompt": [3 + ord("!"), "?"]}),
        ({"prompt": "!?"}, {"prompt": [[3 + ord("!"), 3 + ord("?")]]}),
        ({"prompt": "!?"}, {"prompt": ["!?"]}),
        ({"prompt": "half \ufffd"}, {"prompt": "half \ud83e"}),
        (
            {"dry_multiplier": 5, "dry_sequence_breakers": ["\ufffd"]},
            {"dry_multiplier": 5, "dry_sequence_breakers": '["\\ud83e"]'},
        ),
        (
            {"dry_multiplier": 5, "dry_sequence_breakers": ["e"]},
            {"dry_multiplier": 5, "dry_sequence_breakers": '["e"]'},
        ),
    ],
)
def test_another_spelling_gives_the_same_answer(tiny_server, usual, other):
    assert whole_text(tiny_server, COMP, SEEDED | other) == whole_text(tiny_server, COMP, SEEDED | usual)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16"])
def test_half_of_an_emoji_in_an_earlier_message_reads_as_the_replacement_character(tiny_server, encoding):
    body = {"messages": [say("user", "Cut \ud83c, whole \U0001f34e"), say("assistant", "\udf4e"), say("user", "Hi")]}
    raw = json.dumps(body, ensure_ascii=not encoding).encode(encoding or "ascii", "surrogatepass")
    text = tiny_server.ask("/apply-template", raw)["prompt"]
    assert "Cut \ufffd, whole \U0001f34e<|im_end|>\n<|im_start|>assistant\n\ufffd<" in text


def test_an_empty_spelling_of_a_messages_text_hides_no_other(tiny_server):
    given = [say("user", "Hi"), say("assistant", "", refusal="Never"), say("user", "Why?")]
    assert "Never" in tiny_server.ask("/apply-template", {"messages": given})["prompt"]


@pytest.mark.parametrize("path", ["/workers/replace", "/workers/0/replace"])
def test_replacing_workers_refuses_to_change_the_model(tiny_server, path):
    assert refusal(tiny_server.post(path, {"model": "other.gguf"})).startswith("model")


def test_content_parts_and_the_developer_role_read_as_plain_messages(tiny_server):
    parts = [{"type": "text", "text": "Name"}, {"type": "text", "text": "a fruit."}]
    plain = [{"role": "system", "content": "Hello"}, {"role": "user", "content": "Name\na fruit."}]
    other = [{"role": "developer", "content": "Hello"}, {"role": "user", "content": parts, "name": "tester"}]
    first, second = (
        tiny_server.ask(CHAT, FRUIT | {"messages": messages, "logprobs": True}) for messages in (plain, other)
    )
    assert first["choices"] == second["choices"]


def test_the_newer_name_for_the_length_limit_acts_in_a_chat(tiny_server):
    reply = tiny_server.ask(CHAT, FRUIT | {"max_tokens": None, "max_completion_tokens": 5, "ignore_eos": True})
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (5, "length")


def test_empty_stops_and_extra_fields_leave_a_chat_as_it_is(smol_server):
    # The model answers this by wide margins, so no change in the kernels' rounding keeps it from ending.
    body = FRUIT | {"messages": [say("user", "What is the capital of France? Answer in one word.")]}
    expected = smol_server.ask(CHAT, body)["choices"]
    assert expected[0]["finish_reason"] == "stop"
    named = [body["messages"][0] | {"name": "tester", "x_trace": 1}]
    for more in ({"stop": []}, {"stop": ""}, {"store": False, "x_trace": 1, "messages": named}):
        assert smol_server.ask(CHAT, body | more)["choices"] == expected


def test_a_stop_is_a_string_or_a_list(smol_server):
    for stop in ("seven", ["seven"]):
        assert whole_text(smol_server, COMP, COUNT | {"stop": stop}) == " five, six, "


def test_logit_bias_works_in_every_spelling(tiny_server):
    (cat,) = tiny_server.ask("/tokenize", {"content": " cat"})["tokens"]
    for bias in ({str(cat): 100}, {" cat": 100}, [[cat, 100]], [[" cat", 100]], [[cat, 50], [" cat", 50]]):
        assert whole_text(tiny_server, COMP, STORY | {"logit_bias": bias}) == " cat" * 32
    body = STORY | {"return_tokens": True, "n_probs": 2}
    greedy = tiny_server.ask(NATIVE, body)["tokens"][0]
    assert greedy not in tiny_server.ask(NATIVE, body | {"logit_bias": [[greedy, False]]})["tokens"]


def test_features_that_arrive_switched_off_are_accepted(tiny_server):
    body = SEEDED | {"top_k": 0, "rep_pen": 1.1}
    off = {
        "n": 1, "tools": [], "tool_choice": "none", "grammar": "", "json_schema": {}, "echo": False,
        "response_format": {"type": "text"}, "guidance_scale": 1, "negative_prompt": "", "tfs": 1, "top_a": 0,
        "typical_p": 1, "top_n_sigma": 0, "adaptive_target": -0.01, "mirostat": 0, "mirostat_tau": 5,
        "xtc_probability": 0, "xtc_threshold": 0.1, "custom_token_bans": "", "banned_strings": [], "min_tokens": 0,
        "samplers": ["penalties", "dry", "top_k", "typ_p", "xtc", "top_p", "adaptive_p", "min_p", "temperature"],
        "sampler_order": [6, 0, 1, 3, 4, 2, 5],
    }  # fmt: skip
    assert whole_text(tiny_server, COMP, body | off) == whole_text(tiny_server, COMP, body)


@pytest.mark.parametrize(
    "more",
    [
        {"best_of": 2},
        {"tools": [{"type": "web_search"}]},
        {"functions": [{"name": "get_time"}]},
        {"function_call": {"name": "get_time"}},
        {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}]},
        {"messages": [{"role": "function", "content": "noon"}]},
        {"messages": [{"role": "assistant", "function_call": {"name": "get_time"}}]},
    ],
    ids=str,
)
def test_a_feature_that_we_lack_is_refused_by_name(tiny_server, more):
    message = refusal(tiny_server.post(CHAT, FRUIT | more))
    assert message.startswith(next(iter(more)))
    assert "does not support" in message


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (COMP, "prompt", None),
        (COMP, "prompt", ""),
        (COMP, "prompt", [TINY_VOCABULARY_SIZE]),
        (COMP, "prompt", [-1]),
        (COMP, "prompt", [True]),
        (COMP, "prompt", ["a", {}]),
        (COMP, "temperature", "warm"),
        (COMP, "temperature", float("nan")),
        (COMP, "temperature", True),
        (COMP, "top_p", 1.5),
        (COMP, "top_k", 2.5),
        (COMP, "top_k", 10**20),
        (COMP, "seed", 2**64),
        (COMP, "max_tokens", -3),
        (COMP, "stream", "yes"),
        (COMP, "stream_options", {"include_usage": 7}),
        (COMP, "logprobs", 129),
        (COMP, "stop", ["x"] * 257),
        (COMP, "stop", "x" * 1025),
        (COMP, "stop", [1]),
        (COMP, "logit_bias", {str(TINY_VOCABULARY_SIZE): 1}),
        (COMP, "logit_bias", {"5": float("-inf")}),
        (COMP, "logit_bias", [[5]]),
        (COMP, "logit_bias", [[id, False] for id in range(TINY_VOCABULARY_SIZE)]),
        (COMP, "n", 5),
        (COMP, "samplers", "yyy"),
        (COMP, "mirostat", 3),
        (COMP, "samplers", [5]),
        (COMP, "samplers", ["top_k", "temprature"]),
        (COMP, "samplers", "kz"),
        (COMP, "sampler_order", [0, 7]),
        (COMP, "custom_token_bans", "5,cat"),
        (COMP, "grammar", "root ::= missing"),
        (COMP, "regex", "(a"),
        (COMP, "json_schema", {"type": "nonsense"}),
        (COMP, "response_format", {"type": "yaml"}),
        (COMP, "unknown", json.loads("[" * 64 + "]" * 64)),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "narrator", "content": ""}]),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"role": "user", "content": ""}] * 4097),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"id": "a"}]}]),
        (CHAT, "messages", [say("user", "", tool_calls=[call("a", "get_time", "{}")])]),
        (CHAT, "top_logprobs", 3),
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "tools", [tool("two words")]),
        (CHAT, "tools", [TIME, tool("get_time")]),
        (CHAT, "tools", [tool(f"t{index}") for index in range(513)]),
        (CHAT, "tools", [{"function": {"name": "a", "parameters": {"type": "string"}}}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "absent"}}),
        (CHAT, "tool_choice", "always"),
        (CHAT, "continue_final_message", True),
        (CHAT, "chat_template_kwargs", {"eos_token": ""}),
        (CHAT, "reasoning_format", "hidden"),
        (COMP, "tools", [TIME]),
        ("/tokenize", "content", 5),
        ("/tokenize", "content", "x" * (2**20 + 1)),
        ("/detokenize", "tokens", [TINY_VOCABULARY_SIZE]),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_field_gets_a_400_that_names_it(tiny_server, path, name, value):
    assert refusal(tiny_server.post(path, BODIES[path] | {"stream": True, name: value})).startswith(name)


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xfa", b"[" * 100_000, b'{"a":1e999}', b'{"a":%s}' % (b"9" * 5000)],
    ids=lambda raw: ascii(raw[:12]),
)
def test_a_body_that_is_not_a_sound_object_gets_a_400(tiny_server, raw):
    refusal(tiny_server.post(COMP, raw))


def test_a_body_that_would_be_slow_to_parse_gets_a_400(tiny_server):
    assert "brackets" in refusal(tiny_server.post(COMP, STORY | {"unknown": [[]] * 10**6}))


def test_the_content_type_does_not_matter_but_the_encoding_does(tiny_server):
    raw, expected = json.dumps(STORY).encode(), whole_text(tiny_server, NATIVE, STORY)
    for kind in ("application/x-www-form-urlencoded", "application/json; charset=nonsense", None):
        assert tiny_server.post(NATIVE, raw, {"Content-Type": kind} if kind else {}).json["content"] == expected
    assert tiny_server.post(NATIVE, gzip.compress(raw), {"Content-Encoding": "gzip"}).json["content"] == expected
    assert tiny_server.post(NATIVE, raw, {"Content-Encoding": "gzip"}).status == 400


def test_errors_of_http_itself_are_json_too(tiny_server):
    missing, wrong, large = tiny_server.get("/v2"), tiny_server.get(COMP), tiny_server.post(COMP, b" " * (2**23 + 1))
    assert [(answer.status, answer.json["error"]["code"]) for answer in (missing, wrong, large)] == [
        (404, 404),
        (405, 405),
        (413, 413),
    ]
    assert wrong.headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("path", "body"),
    [(COMP, {"prompt": "word " * 10**6}), (CHAT, {"messages": [{"role": "user", "content": "word " * 10**6}]})],
    ids=[COMP, CHAT],
)
def test_a_huge_prompt_is_refused_without_being_tokenised(tiny_server, path, body):
    assert "at least" in refusal(tiny_server.post(path, body))


def test_a_model_without_a_template_completes_text_and_refuses_chats(tmp_path):
    model = write_tiny_model(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None})
    with serving("-m", model, "--in-process") as server:
        for path in (CHAT, "/apply-template"):
            assert "--chat-template NAME or --chat-template-file" in refusal(server.post(path, FRUIT))
        server.ask(COMP, STORY)


def test_an_unknown_field_is_logged_once(tiny_server):
    for _ in range(2):
        tiny_server.ask(COMP, STORY | {"temprature\n": 1})
    assert tiny_server.log.count("'temprature\\n'") == 1


def test_only_so_many_unknown_fields_are_logged(caplog):
    caplog.set_level("INFO")
    unknown = UnknownFieldLog()
    for index in range(2 * MAX_LOGGED_NAMES):
        unknown.note([f"field{index}"])
    assert len(caplog.records) == MAX_LOGGED_NAMES


ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 0.5, 1e-45, 1e-320, -1e30, 1e30, 1000, 2**31 - 1, 2**63, 10**29, float("inf"),
    "", "a", "-1", "1e999", "\0", "\udc00", '["', "<|im_end|>", "text", "user", "٣",
]  # fmt: skip


def odd_value(rng, depth=0):
    kind = rng.random()
    if kind < 0.7 or depth == 2:
        return rng.choice(ODD_VALUES)
    items = [odd_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    keys = ["role", "content", "type", "text", "5", "-", "²", "include_usage"]
    return items if kind < 0.88 else {rng.choice(keys): item for item in items}


@pytest.mark.tier2
@pytest.mark.parametrize("path", BODIES)
def test_no_input_gives_a_server_error_or_leaks_a_slot(tiny_server, path):
    rng, names, body = random.Random(path), FIELD_NAMES[path], BODIES[path]
    for name in sorted(names) * 8:
        odd = {name: odd_value(rng), rng.choice(sorted(names)): rng.choice([None, odd_value(rng)])}
        answer = tiny_server.post(path, body | {"max_tokens": 3, "temperature": 1, "seed": 1} | odd)
        assert answer.status in (200, 400), (odd, answer.raw)
        assert answer.status == 400 or not any("error" in event for event in answer.events or [answer.json]), odd
    eventually(lambda: not tiny_server.busy_slots())
    assert tiny_server.workers()[0]["restarts"] == 0
