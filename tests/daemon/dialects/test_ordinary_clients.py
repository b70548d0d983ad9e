"""What clients that were written for llama-server and OpenAI send, and what they look for in a reply."""

import time
from types import SimpleNamespace

import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, NATIVE, STORY, streamed, whole_text
from tests.support.chats import TIME, say
from treadle.daemon.dialects.llama.completion import _one_token_each
from treadle.daemon.dialects.openai.messages import MessageFields
from treadle.daemon.fields.errors import FieldError
from treadle.workers.protocol.events import GenerationEvent

EMBEDDINGS = "/v1/embeddings"
TOO_LONG = "7" * 600  # tokens too, where the context is 512
# What LiteLLM, LangChain, pydantic-ai and llama-server's own tests look for.
OVERFLOW_WORDS = (
    "exceeds the available context size",
    "context_length_exceeded",
    "maximum context length",
    "too large",
)


def text_part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMP, {"prompt": TOO_LONG}),
        (COMP, {"prompt": [5] * 512, "stream": True}),
        (NATIVE, {"prompt": TOO_LONG * 100}),
        (CHAT, {"messages": [say("user", TOO_LONG)]}),
        ("/v1/responses", {"input": TOO_LONG}),
        (EMBEDDINGS, {"input": TOO_LONG}),
    ],
)
def test_an_overflow_has_the_words_by_which_clients_fall_back(tiny_server, path, body):
    error = tiny_server.post(path, body).json["error"]
    assert (error["code"], error["type"], error["n_ctx"]) == (400, "exceed_context_size_error", 512)
    assert [words for words in OVERFLOW_WORDS if words not in error["message"]] == []


def test_a_prompt_that_is_only_scored_may_fill_the_context(tiny_server):
    prompt = [3 + index % 300 for index in range(512)]
    scoring = {"echo": True, "logprobs": 1, "max_tokens": 0}
    whole, shorter = (
        tiny_server.ask(COMP, scoring | {"prompt": ids})["choices"][0]["logprobs"]["token_logprobs"]
        for ids in (prompt, prompt[:-1])
    )
    assert (len(whole), whole[:-1]) == (512, shorter)
    assert whole[-1] < 0
    for more in ({"prompt": [*prompt, 5]}, {"prompt": prompt, "max_tokens": 1}):
        assert tiny_server.post(COMP, scoring | more).json["error"]["type"] == "exceed_context_size_error"


@pytest.mark.parametrize(
    ("part", "more", "reasoning"),
    [
        ({"type": "thinking", "thinking": "Six.", "signature": "x"}, {}, "Six."),
        ({"type": "thinking", "thinking": [text_part("Si"), text_part("x.")]}, {}, "Six."),
        ({"type": "reasoning", "reasoning": "Six."}, {}, "Six."),
        ({"type": "reasoning", "text": "Six."}, {"reasoning_content": "Six."}, "Six."),
        ({"type": "thinking", "thinking": "Six."}, {"reasoning_content": "Five."}, "Five.\nSix."),
        ({"type": "redacted_thinking", "data": "x"}, {}, ""),
    ],
)
def test_a_thinking_part_is_the_assistants_reasoning(part, more, reasoning):
    message = MessageFields.parse(say("assistant", [part, text_part("Seven")], **more)).message()
    assert (message.content, message.reasoning) == ("Seven", reasoning)


@pytest.mark.parametrize(("role", "thinking"), [("user", "Six."), ("assistant", 6)])
def test_a_thinking_part_is_refused_from_a_user_or_without_text(role, thinking):
    with pytest.raises(FieldError, match=r"^content .*reasoning"):
        MessageFields.parse(say(role, [{"type": "thinking", "thinking": thinking}]))


def test_a_prompt_may_be_an_object_unless_it_has_images(tiny_server):
    text = STORY["prompt"]
    expected = whole_text(tiny_server, NATIVE, STORY)
    prompts = [{"prompt_string": text}, text, {"content": [text_part(text[:5]), text_part(text[5:])]}]
    assert whole_text(tiny_server, NATIVE, STORY | {"prompt": prompts[0]}) == expected
    assert [reply["content"] for reply in tiny_server.ask(NATIVE, STORY | {"prompt": prompts})] == [expected] * 3
    vectors = [item["embedding"] for item in tiny_server.ask(EMBEDDINGS, {"input": prompts})["data"]]
    assert vectors == [vectors[1]] * 3
    answer = tiny_server.post(NATIVE, {"prompt": {"prompt_string": text, "multimodal_data": ["AAAA"]}})
    assert answer.json["error"]["message"].endswith("for each image in its multimodal_data")


@pytest.mark.parametrize("path", [f"{CHAT}/input_tokens", "/chat/completions/input_tokens"])
def test_a_chats_tokens_are_counted_as_its_usage_counts_them_even_past_the_context(tiny_server, path):
    body = FRUIT | {"messages": [say("user", "7<|im_end|>")], "max_tokens": 1}
    used_tokens = tiny_server.ask(CHAT, body)["usage"]["prompt_tokens"]
    assert tiny_server.ask(path, body) == {"object": "response.input_tokens", "input_tokens": used_tokens}
    longer = body | {"messages": [say("user", TOO_LONG + "7<|im_end|>")]}
    assert tiny_server.ask(path, longer)["input_tokens"] == used_tokens + len(TOO_LONG)
    assert tiny_server.ask(path, body | {"tools": [TIME]})["input_tokens"] > used_tokens


def test_a_clients_route_takes_a_trailing_slash_and_an_operators_does_not(tiny_server):
    assert tiny_server.get("/v1/models/").json == tiny_server.get("/v1/models").json
    for path, body in (("/api/extra/embeddings", {"input": "a"}), ("/tokenize", {"content": "a"})):
        assert tiny_server.ask(f"{path}/", body) == tiny_server.ask(path, body)
    assert tiny_server.get("/metrics/").status == 404


def test_a_native_stream_with_probabilities_has_one_token_in_each_event(tiny_server):
    body = STORY | {"n_probs": 2}
    *events, _ = streamed(tiny_server, NATIVE, body).events
    whole = tiny_server.ask(NATIVE, body)
    entries = [event["completion_probabilities"] for event in events if event["tokens"]]
    assert entries == [[entry] for entry in whole["completion_probabilities"]]
    assert "".join(event["content"] for event in events) == whole["content"]


def test_tokens_that_arrive_together_each_take_their_own_text():
    pieces = [b"a", b" cat", b"\xc3", b"\xa9"]
    model = SimpleNamespace(token_bytes=pieces.__getitem__)
    event = GenerationEvent(1, text="a caté", tokens=(0, 1, 2, 3), logprobs=tuple("wxyz"))
    singles = [(single.text, *single.tokens, *single.logprobs) for single in _one_token_each(event, model)]
    assert singles == [("a", 0, "w"), (" cat", 1, "x"), ("", 2, "y"), ("é", 3, "z")]


def test_metrics_say_when_their_counters_began(tiny_server):
    (process,) = tiny_server.processes()
    started_at = int(tiny_server.get("/metrics").headers["Process-Start-Time-Unix"])
    assert process.create_time() - 2 <= started_at <= time.time()
