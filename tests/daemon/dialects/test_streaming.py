"""Faults in streaming that users of other servers have met, on the real model."""

import pytest

from tests.daemon.calls import CHAT, COMP, COUNT, FRUIT, STORY, filler, streamed, streamed_text, text_of, whole_text
from tests.support.server import eventually

# Its answer ends on EOS, with no near tie that another instruction set could break the other way.
BRIEF = FRUIT | {"messages": [{"role": "user", "content": "What is the capital of France? Answer in one word."}]}


@pytest.fixture(scope="module")
def counted(smol_server):
    text = whole_text(smol_server, COMP, COUNT)
    assert "six, seven" in text
    return text


@pytest.mark.parametrize(("path", "body", "reason"), [(COMP, COUNT, "length"), (CHAT, BRIEF, "stop")])
def test_text_held_back_as_a_possible_stop_string_is_sent_at_the_end(smol_server, path, body, reason):
    plain = smol_server.ask(path, body)
    assert plain["choices"][0]["finish_reason"] == reason
    text = text_of(plain)
    assert streamed_text(smol_server, path, body | {"stop": text[-3:] + "QQQ"}) == text


def test_a_stop_string_that_spans_tokens_ends_the_text_and_does_not_leak(smol_server, counted):
    body = COUNT | {"stop": ["ix, sev"]}
    whole, events = smol_server.ask(COMP, body), streamed(smol_server, COMP, body).events
    assert text_of(whole) == "".join(map(text_of, events)) == counted[: counted.index("ix, sev")]
    assert whole["choices"][0]["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "stop"


def test_streamed_usage_comes_last_and_only_when_asked_for(smol_server):
    body = FRUIT | {"cache_prompt": False}
    *_, last = streamed(smol_server, CHAT, body | {"stream_options": {"include_usage": True}}).events
    assert (last["choices"], last["usage"]) == ([], smol_server.ask(CHAT, body)["usage"])
    assert all(event["choices"] for event in streamed(smol_server, CHAT, body).events)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (CHAT, BRIEF, "stop"),
        (CHAT, BRIEF | {"max_tokens": 3}, "length"),
        (CHAT, BRIEF | {"stop": "Paris"}, "stop"),
        (COMP, COUNT | {"logit_bias": {"2": 100}}, "stop"),
        (COMP, COUNT | {"max_tokens": 3}, "length"),
        (COMP, COUNT | {"stop": "seven"}, "stop"),
    ],
)
def test_a_stream_has_one_finish_reason_and_then_one_end_marker(smol_server, path, body, reason):
    answer = streamed(smol_server, path, body)
    reasons = [event["choices"][0]["finish_reason"] for event in answer.events]
    assert reasons == [None] * (len(reasons) - 1) + [reason]
    assert answer.raw.endswith(b"}\n\ndata: [DONE]\n\n")
    assert answer.raw.count(b"[DONE]") == 1


def test_a_stream_tells_proxies_not_to_buffer_and_starts_early(smol_server):
    eventually(lambda: not smol_server.busy_slots())
    with smol_server.stream(COMP, STORY | {"max_tokens": 4000, "ignore_eos": True}) as stream:
        next(event for event in stream if text_of(event))
        assert smol_server.busy_slots() == 1  # so the first text came before the answer was complete
    headers = stream.response.headers
    assert headers["Content-Type"] == "text/event-stream"
    assert (headers["X-Accel-Buffering"], headers["Cache-Control"]) == ("no", "no-cache")


def test_a_stream_that_cannot_fit_is_refused_with_both_counts_before_it_begins(cramped_server):
    def chat(content):
        return FRUIT | {"messages": [{"role": "user", "content": content}]}

    markup = cramped_server.ask(CHAT, chat("The") | {"max_tokens": 1})["usage"]["prompt_tokens"] - 1
    answer = cramped_server.post(CHAT, chat(filler(cramped_server, 900)) | {"stream": True})
    assert (answer.status, answer.headers.get_content_type()) == (400, "application/json")
    assert f"{900 + markup} tokens" in answer.json["error"]["message"]
    assert "512" in answer.json["error"]["message"]
