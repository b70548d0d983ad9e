"""What each route answers."""

import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, NATIVE, STORY, streamed, text_of, whole_text
from tests.support.models import CHATML, TINY_VOCABULARY_SIZE

# The tiny model writes random bytes, so its answers are full of split and broken characters.
WILD = {"temperature": 1.5, "max_tokens": 300, "ignore_eos": True}


def logprobs_of(reply):
    """One item for each token, in any dialect."""
    if "choices" not in reply:
        return reply.get("completion_probabilities", [])
    logprobs = reply["choices"][0]["logprobs"] or {"content": []}
    return list(zip(*logprobs.values(), strict=True))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMP, STORY | {"logprobs": 4}),
        (CHAT, FRUIT | {"logprobs": True, "top_logprobs": 4}),
        (NATIVE, STORY | {"n_probs": 4}),
    ],
)
def test_streamed_and_whole_answers_are_equal_with_their_logprobs(tiny_server, path, body, seed):
    body = body | WILD | {"seed": seed, "stop": ["e\0\0\0", " the end"]}
    whole, events = tiny_server.ask(path, body), streamed(tiny_server, path, body).events
    assert "".join(map(text_of, events)) == text_of(whole)
    assert [entry for event in events for entry in logprobs_of(event)] == logprobs_of(whole)
    assert len(logprobs_of(whole)) == 300


def test_a_request_without_a_seed_gets_a_new_one_that_repeats_it(tiny_server):
    first, second = (tiny_server.ask(NATIVE, STORY | WILD | more) for more in ({}, {"seed": -1}))
    assert first["content"] != second["content"]
    seed = first["generation_settings"]["seed"]
    assert whole_text(tiny_server, NATIVE, STORY | WILD | {"seed": seed}) == first["content"]


def test_an_answer_with_no_limit_runs_to_the_end_of_the_context(tiny_server):
    reply = tiny_server.ask(NATIVE, {"prompt": [5] * 500, "ignore_eos": True})
    assert (reply["tokens_predicted"], reply["stop_type"], reply["truncated"]) == (12, "limit", True)


def test_a_prompt_must_leave_room_for_one_token(tiny_server):
    assert tiny_server.ask(COMP, {"prompt": [5] * 511})["usage"]["completion_tokens"] == 1
    assert tiny_server.post(COMP, {"prompt": [5] * 512}).status == 400


def test_no_tokens_asked_for_only_fills_the_cache(tiny_server):
    body = {"prompt": list(range(100, 200)), "max_tokens": 0}
    first, again, uncached = (tiny_server.ask(COMP, body | {"cache_prompt": cache}) for cache in (True, True, False))
    assert (text_of(first), first["usage"]["completion_tokens"]) == ("", 0)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, again, uncached)]
    assert cached == [0, 96, 0]


def test_a_native_answer_says_how_it_stopped(tiny_server):
    word = tiny_server.ask(NATIVE, STORY | {"logit_bias": [[" cat", 100]], "stop": "t c", "return_tokens": True})
    assert (word["content"], word["stop_type"], word["stopping_word"], len(word["tokens"])) == (" ca", "word", "t c", 2)
    assert word["prompt"] == STORY["prompt"]
    assert tiny_server.ask(NATIVE, STORY | {"logit_bias": [[2, 100]]})["stop_type"] == "eos"


def test_a_native_stream_ends_with_the_final_reply_and_no_marker(tiny_server):
    answer = streamed(tiny_server, NATIVE, STORY | {"ignore_eos": True})
    *pieces, final = answer.events
    assert sum(len(piece["tokens"]) for piece in pieces) == final["tokens_predicted"] == 32
    assert final["stop"]
    assert not any(piece["stop"] for piece in pieces)
    assert b"[DONE]" not in answer.raw


def test_text_survives_tokenize_and_detokenize(tiny_server):
    text = "<|im_start|>Hello wörld 🧵\n"
    tokens = tiny_server.ask("/tokenize", {"content": text})["tokens"]
    assert tokens[0] == 1
    assert tiny_server.ask("/detokenize", {"tokens": tokens}) == {"content": text, "prompt": text}
    assert 1 not in tiny_server.ask("/tokenize", {"content": text, "parse_special": False})["tokens"]


def test_a_piece_that_is_not_text_comes_as_bytes(tiny_server):
    assert tiny_server.ask("/tokenize", {"content": "!é", "with_pieces": True})["tokens"] == [
        {"id": 3 + 0x21, "piece": "!"},
        {"id": 3 + 0xC3, "piece": [0xC3]},
        {"id": 3 + 0xA9, "piece": [0xA9]},
    ]


def test_the_daemon_describes_itself(tiny_server):
    props, (model,) = tiny_server.get("/props").json, tiny_server.get("/v1/models").json["data"]
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 512)
    assert props["chat_template"] == CHATML
    assert (model["id"], model["meta"]["n_vocab"]) == ("tiny", TINY_VOCABULARY_SIZE)
    assert [slot["id"] for slot in tiny_server.get("/slots").json] == [0, 1, 2, 3]
    (worker,) = tiny_server.workers()
    expected = {"id": 0, "pid": tiny_server.process.pid, "device": "cpu", "state": "ready", "slots": 4, "busy_slots": 0}
    assert worker.items() >= expected.items()
    assert worker["node"]
