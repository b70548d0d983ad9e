"""KoboldCpp's routes, fields and meanings. Expected answers come from `/completion`, asked in its own words."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.daemon.calls import COMP, KOBOLD, KOBOLD_STREAM, NATIVE, text_of, whole_text
from tests.support.models import TINY_VOCABULARY_SIZE, write_tiny_model
from tests.support.server import eventually, serving
from treadle.daemon.dialects.kobold.generate import KoboldGeneration

ABORT, CHECK, COUNT, PERF = "/api/extra/abort", "/api/extra/generate/check", "/api/extra/tokencount", "/api/extra/perf"
PROMPT = "The old lighthouse keeper"
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_length": 24, "ban_eos_token": True}
SEEDED = GREEDY | {"temperature": 1, "sampler_seed": 5}
ENDLESS = GREEDY | {"max_length": -2, "logit_bias": {"a": 100}}
STOPPED, NOT_STOPPED = {"success": "true", "done": "true"}, {"success": "false", "done": "false"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One slot, a long context, a model that wants BOS, and two flags for defaults."""
    path = tmp_path_factory.mktemp("kobold") / "bos.gguf"
    write_tiny_model(path, context=65536, metadata={"tokenizer.ggml.add_bos_token": True})
    flags = "-np", 1, "-c", 65536, "--max-queue", 1, "-t", 1, "--top-k", 1, "--predict", 7
    with serving("-m", path, "--in-process", *flags) as server:
        yield server
        eventually(lambda: not server.busy_slots())


def result(server, body):
    (only,) = server.ask(KOBOLD, body)["results"]
    return only


def tokens(server, text):
    return server.ask("/tokenize", {"content": text})["tokens"]


def so_far(server, genkey):
    return text_of(server.ask(CHECK, {"genkey": genkey}))


def test_the_answer_is_the_one_that_the_other_dialects_give(tiny_server):
    native = tiny_server.ask(NATIVE, {"prompt": PROMPT, "temperature": 0, "n_predict": 24, "ignore_eos": True})
    assert result(tiny_server, GREEDY) == {
        "text": native["content"],
        "finish_reason": "length",
        "prompt_tokens": native["tokens_evaluated"],
        "completion_tokens": 24,
    }


def test_a_stream_is_named_events_with_one_finish_reason_and_no_end_marker(tiny_server):
    answer = tiny_server.post(KOBOLD_STREAM, GREEDY | {"stream": False})
    *blocks, rest = answer.raw.split(b"\n\n")
    assert (answer.headers["Content-Type"], rest) == ("text/event-stream", b"")
    assert all(block.startswith(b"event: message\ndata: {") for block in blocks)
    assert [event["finish_reason"] for event in answer.events] == [None] * (len(blocks) - 1) + ["length"]
    assert "".join(map(text_of, answer.events)) == whole_text(tiny_server, KOBOLD, GREEDY | {"stream": True})


def test_the_defaults_are_koboldcpps(tiny_server):
    given = {"prompt": PROMPT, "seed": 5, "ignore_eos": True, "repeat_penalty": 1.3, "xtc_probability": 1}
    spelt_out = {
        "n_predict": 180, "temperature": 0.75, "top_k": 100, "top_p": 0.92, "min_p": 0, "repeat_last_n": 320,
        "xtc_threshold": 0.2, "samplers": "dry;penalties;top_k;top_p;min_p;temperature;xtc",
    }  # fmt: skip
    text = whole_text(tiny_server, KOBOLD, given)
    assert text == whole_text(tiny_server, NATIVE, given | spelt_out)
    assert text != whole_text(tiny_server, NATIVE, given | {"n_predict": 180})


def test_the_servers_flags_come_before_those_defaults(server):
    greedy = whole_text(server, KOBOLD, GREEDY)
    assert whole_text(server, KOBOLD, SEEDED) == greedy != whole_text(server, KOBOLD, SEEDED | {"top_k": 100})
    assert server.get("/api/v1/config/max_length").json == {"value": 7}


@pytest.mark.parametrize("path", [KOBOLD, COMP, NATIVE])
def test_the_servers_length_is_a_default_that_a_request_may_exceed(server, path):
    assert [whole_text(server, path, ENDLESS | {"max_length": limit}) for limit in (None, 9)] == ["a" * 7, "a" * 9]


@pytest.mark.parametrize(
    ("one", "same", "different"),
    [
        ({"rep_pen": 3}, {"repeat_penalty": 1, "rep_pen": 3, "repetition_penalty": 2}, {}),
        ({"rep_pen": 9, "rep_pen_range": 0}, {"rep_pen": 9, "rep_pen_range": 1}, {"rep_pen": 9}),
        ({"logit_bias": {"40": 100, "41": 100}}, {"logit_bias": {"40": 100, "41": 900}}, {}),
        ({"rep_pen": 9, "top_k": 1}, {"rep_pen": 9, "top_k": 1, "samplers": "ek"}, {"top_k": 1}),
        ({"top_k": 1}, {"rep_pen": 9, "top_k": 1, "sampler_order": [0, 6]}, {}),
        ({}, {"guidance_scale": 3, "negative_prompt": ""}, {"guidance_scale": 3, "negative_prompt": "Hello"}),
        ({}, {"guidance_scale": 1, "negative_prompt": "Hello", "grammar_retain_state": True}, {"sampler_seed": 6}),
        ({"prompt": "Hello, " + PROMPT}, {"memory": "Hello, "}, {}),
        ({"prompt": ""}, {"prompt": [1]}, {}),
    ],
    ids=str,
)
def test_fields_mean_what_they_do_to_koboldcpp(tiny_server, one, same, different):
    first, second, third = (whole_text(tiny_server, KOBOLD, SEEDED | fields) for fields in (one, same, different))
    assert first == second != third


def test_a_dry_range_of_zero_is_the_whole_context(tiny_server):
    body = GREEDY | {"logit_bias": {"a": 50}, "dry_multiplier": 100}
    assert whole_text(tiny_server, KOBOLD, body | {"dry_penalty_last_n": 0}) != "a" * 24
    assert whole_text(tiny_server, NATIVE, body | {"dry_penalty_last_n": 0}) == "a" * 24


def test_a_seed_of_zero_is_random(tiny_server):
    assert len({whole_text(tiny_server, KOBOLD, SEEDED | {"sampler_seed": 0}) for _ in range(3)}) > 1


def test_a_stop_sequence_is_kept_only_if_asked(tiny_server):
    body = GREEDY | {"grammar": 'root ::= "one two\\nthree"', "ban_eos_token": False}
    for more, text in [
        ({"stop_sequence": ["two"]}, "one "),
        ({"stop_sequence": ["two"], "trim_stop": False}, "one two"),
        ({"singleline": True}, "one two"),
        ({"trim_stop": False}, "one two\nthree"),
    ]:
        whole, events = result(tiny_server, body | more), tiny_server.post(KOBOLD_STREAM, body | more).events
        assert whole["text"] == "".join(map(text_of, events)) == text
        assert whole["finish_reason"] == events[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize("path", [KOBOLD, COMP])
def test_koboldcpps_names_work_in_both_dialects(tiny_server, path):
    body = {"prompt": PROMPT, "max_length": 3, "logit_bias": {"2": 100, "a": 50}}
    assert whole_text(tiny_server, path, body) == ""
    assert whole_text(tiny_server, path, body | {"use_default_badwordsids": True}) == "aaa"
    assert whole_text(tiny_server, path, body | {"custom_token_bans": "2", "stop_sequence": ["aa"]}) == ""
    body |= {"logit_bias": {"1": 100}, "max_length": 1}
    assert whole_text(tiny_server, path, body | {"render_special": True}) == "<|im_start|>"


def test_the_negative_prompt_goes_in_front_of_the_memory_and_prompt(server):
    guided = GREEDY | {"guidance_scale": 3}
    text = whole_text(server, KOBOLD, guided | {"memory": "A cat. ", "negative_prompt": "Hello"})
    whole_prompt = {"prompt": "A cat. " + PROMPT}
    assert text == whole_text(server, NATIVE, guided | whole_prompt | {"negative_prompt": "Hello\nA cat. " + PROMPT})
    assert text != whole_text(server, NATIVE, guided | whole_prompt | {"negative_prompt": "Hello"})


def test_a_long_guided_prompt_is_trimmed_to_leave_room_for_the_negative_one(tiny_server):
    body = GREEDY | {"prompt": "one, two. " * 400, "guidance_scale": 2, "negative_prompt": "Hello"}
    found = result(tiny_server, body)
    assert (found["prompt_tokens"], found["completion_tokens"]) == (512 - 24 - len(tokens(tiny_server, "Hello\n")), 24)


def test_an_overflow_drops_the_prompts_oldest_tokens_and_keeps_bos_and_the_memory(server):
    memory, prompt = "The cat is red.", " ".join(map(str, range(200)))
    pinned = [1, *tokens(server, memory)]
    kept = pinned + tokens(server, prompt)[-(100 - 24 - len(pinned)) :]
    body = GREEDY | {"memory": memory, "prompt": prompt, "max_context_length": 100}
    found = result(server, body)
    assert (found["text"], found["prompt_tokens"]) == (whole_text(server, NATIVE, GREEDY | {"prompt": kept}), 76)


def test_every_field_may_be_null(tiny_server):
    nulls = dict.fromkeys(KoboldGeneration.field_names)
    assert whole_text(tiny_server, KOBOLD, nulls | SEEDED) == whole_text(tiny_server, KOBOLD, SEEDED)


@pytest.mark.parametrize(
    "more",
    [
        {"max_length": "long"},
        {"sampler_order": 6},
        {"memory": 5},
        {"genkey": "k" * 257},
        {"rep_pen": -1},
        {"max_context_length": 1},
        {"negative_prompt": "x" * 600, "guidance_scale": 2},
        {"n": 2},
        {"logprobs": True},
        {"bypass_eos": True},
        {"images": ["AAAA"]},
        {"grammar_retain_state": True, "grammar": 'root ::= "a"'},
    ],
    ids=lambda more: next(iter(more)),
)
def test_a_refusal_names_the_field_in_both_shapes(tiny_server, more):
    answer = tiny_server.post(KOBOLD_STREAM, GREEDY | more)
    message = answer.json["error"]["message"]
    assert (answer.status, answer.json["detail"]) == (400, {"msg": message, "type": "bad_input"})
    assert message.startswith(next(iter(more)))


def test_errors_of_http_itself_have_that_shape_too_and_only_on_these_routes(tiny_server):
    answers = tiny_server.get("/api/v1/story"), tiny_server.get(KOBOLD), tiny_server.post(COUNT, b"{")
    assert [(answer.status, answer.json["detail"]["type"]) for answer in answers] == [
        (404, "not_found"),
        (405, "bad_input"),
        (400, "bad_input"),
    ]
    assert "detail" not in tiny_server.post(COMP, b"{").json


def test_a_stream_that_fails_ends_with_an_error_event(tiny_server):
    answer = tiny_server.post(KOBOLD_STREAM, GREEDY | {"grammar": 'root ::= "a"', "banned_tokens": ["a"]})
    (event,) = answer.events
    assert (event["token"], event["finish_reason"]) == ("", "error")
    assert event["detail"]["msg"] == event["error"]["message"]


def test_a_full_queue_is_a_503(server):
    with server.stream(KOBOLD_STREAM, ENDLESS), server.stream(KOBOLD_STREAM, ENDLESS):
        answer, perf = server.post(KOBOLD, GREEDY), server.get(PERF).json
    assert (answer.status, answer.json["detail"]["type"]) == (503, "service_unavailable")
    assert (answer.headers["Retry-After"], perf["queue"], perf["idle"], perf["idletime"]) == ("1", 1, 0, 0)
    eventually(lambda: server.get(PERF).json["idle"])


@pytest.mark.parametrize("path", [KOBOLD, COMP, NATIVE])
def test_a_genkey_shows_the_text_so_far_and_stops_it_with_that_text_as_the_answer(server, path):
    with ThreadPoolExecutor(1) as client:
        pending = client.submit(whole_text, server, path, ENDLESS | {"genkey": "KCPP1"})
        seen = eventually(lambda: so_far(server, "KCPP1"))
        assert text_of(server.get(CHECK + "?genkey=KCPP1").json).startswith(seen)
        assert server.ask(ABORT, {"genkey": "KCPP1"}) == STOPPED
        assert pending.result().startswith(seen)
        assert len(pending.result()) < 65000
    assert (so_far(server, "KCPP1"), server.ask(ABORT, {"genkey": "KCPP1"})) == ("", NOT_STOPPED)


def test_an_abort_ends_a_queued_request_and_leaves_the_running_one(server):
    with (
        server.stream(KOBOLD_STREAM, ENDLESS | {"genkey": "running"}),
        server.stream(KOBOLD_STREAM, ENDLESS | {"genkey": "queued"}) as queued,
    ):
        assert server.ask(ABORT, {"genkey": "queued"}) == STOPPED
        assert list(queued) == [{"token": "", "finish_reason": "stop"}]
        assert server.busy_slots() == 1
    eventually(lambda: not server.busy_slots())


@pytest.mark.parametrize("genkey", ["", "mine"])
def test_nobody_else_sees_or_stops_a_request(server, genkey):
    def from_elsewhere(path):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, source_address=("127.0.0.2", 0))) as other:
            other.request("POST", path, json.dumps({"genkey": genkey}))
            return json.load(other.getresponse())

    with server.stream(KOBOLD_STREAM, ENDLESS | {"genkey": genkey}) as stream:
        next(stream)
        for body in (None, {}, {"genkey": ""}, {"genkey": "other"}):
            assert (text_of(server.ask(CHECK, body)), server.ask(ABORT, body)) == ("", NOT_STOPPED)
        assert (text_of(from_elsewhere(CHECK)), from_elsewhere(ABORT)) == ("", NOT_STOPPED)
        made = server.workers()[0]["generated_tokens"]
        eventually(lambda: server.workers()[0]["generated_tokens"] > made + 50, 30)
        assert server.busy_slots() == 1
    eventually(lambda: not server.busy_slots())


def test_tokens_are_counted_and_turned_back_into_text(server):
    ids = tokens(server, "Hello 🦊<|im_end|>")
    assert server.ask(COUNT, {"prompt": "Hello 🦊<|im_end|>"}) == {"value": len(ids) + 1, "ids": [1, *ids]}
    assert server.ask("/api/extra/tokenize", {"prompt": "Hello 🦊<|im_end|>", "special": False})["ids"] == ids
    assert server.ask("/api/extra/detokenize", {"ids": ids}) == {"result": "Hello 🦊<|im_end|>", "success": True}
    assert server.post("/api/extra/detokenize", {"ids": [TINY_VOCABULARY_SIZE]}).status == 400


@pytest.mark.parametrize(
    ("path", "facts"),
    [
        ("/api/v1/model", {"result": "tiny"}),
        ("/api/latest/model/", {"result": "tiny"}),
        ("/api/v1/info/version", {"result": "1.2.5"}),
        ("/api/extra/version", {"result": "KoboldCpp", "protected": False, "txt2img": False, "vision": False}),
        ("/api/v1/config/max_length", {"value": 180}),
        ("/api/v1/config/max_context_length", {"value": 512}),
        ("/api/extra/true_max_context_length", {"value": 512}),
        ("/api/v1/config/soft_prompt", {"value": ""}),
        ("/api/v1/config/soft_prompts_list", {"values": []}),
    ],
)
def test_the_server_describes_itself(tiny_server, path, facts):
    assert facts.items() <= tiny_server.get(path).json.items()


def test_perf_tells_of_the_last_answer_in_any_dialect(server):
    before = server.get(PERF).json["total_gens"]
    for path, more, count, reason in [
        (KOBOLD, {}, 24, 0),
        (COMP, {"ban_eos_token": False, "logit_bias": {"2": 100}}, 1, 1),
        (KOBOLD, {"logit_bias": {"a": 100}, "stop_sequence": "aa"}, 2, 2),
    ]:
        server.ask(path, SEEDED | more)
        perf = server.get(PERF).json
        assert (perf["last_token_count"], perf["stop_reason"], perf["last_seed"]) == (count, reason, -1)
    assert (perf["total_gens"], perf["queue"], perf["idle"]) == (before + 3, 0, 1)
    assert perf["last_process"] > 0
    assert perf["uptime"] > perf["idletime"] > 0
