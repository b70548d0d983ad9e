"""The Responses API, through OpenAI's own client, which is told to check every reply against its types."""

import json

import openai
import pytest

from tests.daemon.calls import CHAT, text_of
from tests.support.chats import TIME, call, say
from treadle.daemon.dialects.openai.chat_completions import ChatFields
from treadle.daemon.dialects.openai.responses.routes import ResponseFields

ROUTE = "/v1/responses"
FLAT_TIME = {"type": "function", **TIME["function"], "strict": True}
ASKED = {"model": "any", "input": "Name a fruit.", "temperature": 0}


@pytest.fixture(scope="module")
def client(tiny_server):
    with openai.OpenAI(
        base_url=f"{tiny_server.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        yield client


def test_a_response_has_the_text_and_usage_of_the_same_chat(client, tiny_server):
    messages = [say("system", "Be brief."), say("user", ASKED["input"])]
    chat = tiny_server.ask(CHAT, {"messages": messages, "temperature": 0, "max_tokens": 5})
    response = client.responses.create(**ASKED, instructions="Be brief.", max_output_tokens=5)
    assert response.output_text == text_of(chat)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat["usage"]["prompt_tokens"], 5)
    counted = client.responses.input_tokens.count(input=ASKED["input"], instructions="Be brief.")
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


def test_a_stream_builds_up_the_reasoning_and_the_message_of_the_whole_response(client):
    body = ASKED | {"extra_body": {"regex": "<think>Six and one</think>Seven"}}
    with client.responses.stream(**body) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (streamed, client.responses.create(**body)):
        items = [(item.type, item.content[0].text) for item in response.output]
        assert (response.status, items) == ("completed", [("reasoning", "Six and one"), ("message", "Seven")])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for name, text in (("reasoning_text", "Six and one"), ("output_text", "Seven")):
        assert "".join(event.delta for event in events if event.type == f"response.{name}.delta") == text


def test_a_text_format_constrains_the_answer(client):
    text_format = {"type": "json_schema", "name": "fruit", "schema": {"const": "pear"}, "strict": True}
    assert json.loads(client.responses.create(**ASKED, text={"format": text_format}).output_text) == "pear"


def test_a_forced_call_is_an_item_whole_and_streamed(smol_server):
    with openai.OpenAI(
        base_url=f"{smol_server.url}/v1",
        api_key="none",
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        body = ASKED | {"tools": [FLAT_TIME], "tool_choice": {"type": "function", "name": "get_time"}}
        (whole,) = client.responses.create(**body).output
        with client.responses.stream(**body) as stream:
            deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
            (streamed,) = stream.get_final_response().output
    assert (whole.type, whole.name, streamed.name) == ("function_call", "get_time", "get_time")
    assert json.loads(whole.arguments)["zone"] in ("UTC", "Paris")
    assert "".join(deltas) == streamed.arguments == whole.arguments


def test_replayed_items_are_the_messages_of_the_same_chat():
    items = [
        say("developer", "Be brief."),
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "The time?"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "get_time", "arguments": '{"zone": "UTC"}'},
        {"type": "function_call", "call_id": "b", "name": "get_time", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "one"}]},
    ]
    calls = [call("a", "get_time", '{"zone": "UTC"}'), call("b", "get_time", "{}")]
    messages = [
        say("system", "Be brief."),
        say("user", "The time?"),
        say("assistant", "Wait.", reasoning_content="Look.", tool_calls=calls),
        say("tool", "noon", tool_call_id="a"),
        say("tool", "one", tool_call_id="b"),
    ]
    found = ResponseFields.parse({"input": items, "tools": [FLAT_TIME | {"strict": False}]}).chat()
    expected = ChatFields.parse({"messages": messages, "tools": [TIME]}).prompt()
    assert (found.messages, found.tools) == (expected.messages, expected.tools)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("n", {"n": 2}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("text.format", {"text": {"format": {"type": "sound"}}}),
        ("text.format", {"text": {"format": {"type": "json_object"}}, "regex": "a"}),
        ("input", {"input": []}),
        ("input[0].type", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0].content", {"input": [say("user", [{"type": "input_image"}])]}),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(tiny_server, name, more):
    answer = tiny_server.post(ROUTE, ASKED | more)
    assert (answer.status, answer.json["error"]["param"]) == (400, name)


def test_a_format_may_have_the_bounds_of_a_float32(tiny_server):
    form = {"type": "json_schema", "name": "n", "schema": {"type": "number", "maximum": 3.4e38}}
    assert tiny_server.post(ROUTE, ASKED | {"text": {"format": form}, "max_output_tokens": 16}).status == 200
