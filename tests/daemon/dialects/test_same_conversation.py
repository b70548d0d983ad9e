"""One conversation in every dialect that has chats."""

import json

import pytest

from tests.support.chats import TIME, call, say
from tests.support.scripted import prompts

FUNCTION = TIME["function"]
SAMPLING = {"seed": 11, "temperature": 0.9, "top_k": 20}
OPENING = [say("system", "Be brief."), say("user", "When?")]
ARGUMENTS = {"zone": "UTC"}
# For each route: the body, and how to find the text in a whole reply and in a stream's event.
DIALECTS = {
    "/v1/chat/completions": (
        SAMPLING
        | {
            "messages": [
                *OPENING,
                say("assistant", "Wait.", reasoning_content="Look.", tool_calls=[call("a", "get_time", ARGUMENTS)]),
                say("tool", "noon", tool_call_id="a"),
            ],
            "tools": [TIME],
            "max_tokens": 24,
        },
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    "/v1/messages": (
        SAMPLING
        | {
            "system": "Be brief.",
            "messages": [
                OPENING[1],
                say(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "Look.", "signature": ""},
                        {"type": "text", "text": "Wait."},
                        {"type": "tool_use", "id": "a", "name": "get_time", "input": ARGUMENTS},
                    ],
                ),
                say("user", [{"type": "tool_result", "tool_use_id": "a", "content": "noon"}]),
            ],
            "tools": [
                {"name": "get_time", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
            ],
            "max_tokens": 24,
        },
        lambda reply: reply["content"][0]["text"],
        lambda event: event.get("delta", {}).get("text", ""),
    ),
    "/v1/responses": (
        SAMPLING
        | {
            "instructions": "Be brief.",
            "input": [
                OPENING[1],
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
                say("assistant", [{"type": "output_text", "text": "Wait."}]),
                {"type": "function_call", "call_id": "a", "name": "get_time", "arguments": json.dumps(ARGUMENTS)},
                {"type": "function_call_output", "call_id": "a", "output": "noon"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
            "max_output_tokens": 24,
        },
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda event: event.get("delta", ""),
    ),
    "/api/chat": (
        {
            "messages": [
                *OPENING,
                say(
                    "assistant",
                    "Wait.",
                    thinking="Look.",
                    tool_calls=[{"function": {"name": "get_time", "arguments": ARGUMENTS}}],
                ),
                say("tool", "noon", tool_name="get_time"),
            ],
            "tools": [TIME],
            "options": SAMPLING | {"num_predict": 24},
        },
        lambda reply: reply["message"]["content"],
        lambda event: event["message"]["content"],
    ),
}


def events_of(answer):
    lines = [line.removeprefix(b"data: ") for line in answer.raw.split(b"\n")]
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def test_the_same_conversation_and_seed_give_the_same_prompt_and_text(agent_server):
    results = set()
    for path, (body, whole_text, event_text) in DIALECTS.items():
        results.add((whole_text(agent_server.ask(path, body | {"stream": False})), prompts(agent_server)[-1]))
        events = events_of(agent_server.post(path, body | {"stream": True}))
        results.add(("".join(map(event_text, events)), prompts(agent_server)[-1]))
    ((text, prompt),) = results
    assert len(text) > 10
    assert "<think>Look.</think>Wait.<tool_call>" in prompt


@pytest.mark.parametrize(
    ("path", "message_of"),
    [
        ("/v1/messages", lambda event: event["type"] == "error" and event["error"]["message"]),
        ("/v1/responses", lambda event: event["type"] == "response.failed" and event["response"]["error"]["message"]),
        ("/api/chat", lambda event: event["error"]),
    ],
)
def test_a_stream_that_fails_ends_with_its_own_apis_error(agent_server, path, message_of):
    impossible = {"stream": True, "tools": [], "regex": "a", "allowed_token_ids": [9], "reasoning_format": "none"}
    answer = agent_server.post(path, DIALECTS[path][0] | impossible)
    assert answer.status == 200
    assert "no token" in message_of(events_of(answer)[-1])


@pytest.mark.parametrize(
    ("path", "is_keep_alive"),
    [
        ("/v1/messages", lambda event: event["type"] == "ping"),
        ("/v1/responses", lambda event: event["type"] == "response.in_progress" and event["sequence_number"] > 1),
        ("/api/chat", lambda event: event["message"]["content"] == "" and not event["done"]),
    ],
)
def test_a_stream_that_waits_for_a_slot_sends_events_that_its_clients_count(agent_server, path, is_keep_alive):
    endless = {"prompt": "a", "ignore_eos": True, "n": 2, "max_tokens": -2}
    with agent_server.stream("/v1/completions", endless) as holder:
        next(holder)
        with agent_server.sending("POST", path, DIALECTS[path][0] | {"stream": True}) as waiter:
            response = waiter.getresponse()
            lines = (line.removeprefix(b"data: ") for line in iter(response.readline, b""))
            assert any(is_keep_alive(json.loads(line)) for line in lines if line.startswith(b"{"))
