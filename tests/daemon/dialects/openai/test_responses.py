"""The Responses API, through OpenAI's own client, which is told to check every reply against its types."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.daemon.calls import CHAT, text_of
from tests.support.chats import TIME, say, written_call
from tests.support.scripted import prompts, script
from tests.support.sdks import openai_client
from treadle.daemon.chat.messages import ChatMessage
from treadle.daemon.dialects.openai.responses.input_items import InputItem
from treadle.daemon.dialects.openai.responses.store import ResponseStore, size_in_memory
from treadle.workers.protocol.fair_cache import FairCache

ROUTE = "/v1/responses"
FLAT_TIME = {"type": "function", **TIME["function"], "strict": True}
ASKED = {"model": "any", "input": "Name a fruit.", "temperature": 0}


@pytest.fixture(scope="module")
def client(tiny_server):
    with openai_client(tiny_server) as client:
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
    with openai_client(smol_server) as client:
        body = ASKED | {"tools": [FLAT_TIME], "tool_choice": {"type": "function", "name": "get_time"}}
        (whole,) = client.responses.create(**body).output
        with client.responses.stream(**body) as stream:
            deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
            (streamed,) = stream.get_final_response().output
    assert (whole.type, whole.name, streamed.name) == ("function_call", "get_time", "get_time")
    assert json.loads(whole.arguments)["zone"] in ("UTC", "Paris")
    assert "".join(deltas) == streamed.arguments == whole.arguments


def create(client, is_streamed, **body):
    if not is_streamed:
        return client.responses.create(model="any", **body)
    with client.responses.stream(model="any", **body) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    for item in response.output:
        if item.type == "custom_tool_call":
            assert "".join(event.delta for event in events if event.type.endswith("call_input.delta")) == item.input
    return response


@pytest.fixture(scope="module")
def agent(agent_server):
    with openai_client(agent_server) as client:
        yield client


PATCH = 'add "é🦊"\\\n'
AGENT_TOOLS = [
    FLAT_TIME,
    {"type": "namespace", "name": "dice", "description": "Games", "tools": [FLAT_TIME | {"name": "roll"}]},
    {"type": "custom", "name": "patch"},
    {"type": "web_search"},
]
CALLS = "<think>Look.</think>Wait." + "".join(
    [written_call("get_time", zone="UTC"), written_call("dice__roll", zone="Paris"), written_call("patch", input=PATCH)]
)


@pytest.mark.parametrize("history", ["stored", "replayed", "referenced", "packed"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_keeps_its_reasoning_and_every_kind_of_call(agent, agent_server, is_streamed, history):
    script(agent_server, CALLS, "Noon.")
    body = {"tools": AGENT_TOOLS, "include": ["reasoning.encrypted_content"]}
    first = create(agent, is_streamed, input="When?", instructions="Only once.", **body)
    reasoning, _, time_call, dice_call, patch_call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look.", "Wait.")
    assert (dice_call.namespace, dice_call.name, json.loads(dice_call.arguments)) == ("dice", "roll", {"zone": "Paris"})
    assert (patch_call.type, patch_call.input) == ("custom_tool_call", PATCH)
    assert [tool.type for tool in first.tools] == ["function", "namespace", "custom"]

    outputs = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": item.name}
        for item in (time_call, dice_call, patch_call)
    ]
    replayed = [item.to_dict() for item in first.output]
    earlier = {
        "replayed": replayed,
        "referenced": [{"type": "item_reference", "id": item.id} for item in first.output],
        "packed": [
            {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content},
            *replayed[1:],
        ],
    }
    if history == "stored":
        body |= {"previous_response_id": first.id, "input": [*outputs, say("developer", "Hurry.")]}
    else:
        body["input"] = [say("user", "When?"), *earlier[history], *outputs, say("developer", "Hurry.")]
    assert create(agent, is_streamed, **body).output_text == "Noon."
    _, _, chat = prompts(agent_server)[-1].partition("<|im_start|>")
    turns = ["user\nWhen?", f"assistant\n{CALLS}", "tool\nget_time", "tool\nroll", "tool\npatch", "user\nHurry."]
    assert chat == "<|im_end|>\n<|im_start|>".join([*turns, "assistant\n"]).replace(r"\u00e9\ud83e\udd8a", "é🦊")
    assert "web_search" not in prompts(agent_server)[-1]


def test_a_custom_tools_grammar_is_enforced_on_a_random_model(agent):
    lark = 'start: "*** Begin" LF line~1..2 "*** End"\nline: ("+" | "-") /["a-c]/ LF\n%import common.LF'
    tool = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": lark}}
    body = {"tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}, "reasoning": {"effort": "none"}}
    (item,) = create(agent, True, input="Mend it.", **body).output
    assert re.fullmatch(r'\*\*\* Begin\n([-+]["a-c]\n){1,2}\*\*\* End', item.input)


def test_tools_that_a_search_finds_can_be_called_and_leave_the_prompts_start_alone(agent, agent_server):
    script(agent_server, written_call("tool_search", query="time"), written_call("get_time", zone="UTC"))
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [
        {"type": "tool_search", "execution": "client", "parameters": parameters},
        FLAT_TIME | {"defer_loading": True},
    ]
    first = create(agent, True, input="When?", tools=tools)
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "time"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": tools[1:]}
    (item,) = create(agent, True, input=[found], tools=tools, previous_response_id=first.id).output
    before, after = prompts(agent_server)[-2:]
    assert item.name == "get_time" and "Paris" not in before and after.startswith(before) and "Paris" in after


def test_a_stored_response_is_its_tenants_alone_until_it_is_deleted(agent, agent_server):
    stored, unstored = (create(agent, False, input="Hi", max_output_tokens=2, store=store) for store in (True, False))
    assert agent.responses.retrieve(stored.id) == stored

    def statuses(server, id):
        follow_up = server.post(ROUTE, {"input": "More", "max_output_tokens": 1, "previous_response_id": id})
        return server.get(f"{ROUTE}/{id}").status, follow_up.status, server.request("DELETE", f"{ROUTE}/{id}").status

    assert (
        statuses(agent_server.with_key("second"), stored.id) == statuses(agent_server, unstored.id) == (404, 400, 404)
    )
    assert statuses(agent_server, stored.id) == (200, 200, 200)
    assert statuses(agent_server, stored.id) == (404, 400, 404)


def test_a_chain_of_responses_stays_within_the_stores_bytes_and_keeps_its_latest():
    cache = FairCache(1_000_000)
    store = ResponseStore(cache, SimpleNamespace(tenant=SimpleNamespace(name="a"), cache_scope=""))
    items = ()
    for turn in range(8):
        items += (InputItem(ChatMessage("user", str(turn) * 100_000)),)
        store.save({"id": str(turn), "output": []}, items, size_in_memory(items))
    assert [turn for turn in range(8) if store.find(str(turn))] == [7]
    assert 800_000 < cache.size_bytes < 1_000_000


def test_a_call_that_a_stop_string_cuts_is_incomplete(agent, agent_server):
    script(agent_server, written_call("get_time", zone="UTC"))
    response = create(agent, False, input="When?", tools=[FLAT_TIME], extra_body={"stop": "TC"})
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")


def test_a_stream_whose_prompt_is_too_long_fails_with_the_code_that_codex_knows(tiny_server):
    events = tiny_server.post(ROUTE, {"input": "x" * 600, "stream": True}).events
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert tiny_server.post(ROUTE, {"input": "x" * 600}).status == 400


def test_a_coding_agents_request_is_served_as_it_comes(agent_server):
    def message(role, text):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}

    body = {
        "input": [message("developer", "You code."), message("developer", "Be safe."), message("user", "Hi")],
        "tools": AGENT_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "1"},
    }
    script(agent_server, "Hello")
    assert agent_server.post(ROUTE, body).events[-1]["type"] == "response.completed"
    assert "system\nKeep your answers short.\n\nYou code.\n\nBe safe.<|im_end|>" in prompts(agent_server)[-1]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("n", {"n": 2}),
        ("tools[0].type", {"tools": [{"type": "local_shell"}]}),
        ("tools[0].type", {"tools": [{"type": "funtion"}]}),
        ("tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
        ("text.format", {"text": {"format": {"type": "sound"}}}),
        ("text.format", {"text": {"format": {"type": "json_object"}}, "regex": "a"}),
        ("input", {"input": []}),
        ("input[0].id", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0].type", {"input": [{"type": "compaction"}]}),
        ("input[0].content", {"input": [say("user", [{"type": "input_image"}])]}),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(tiny_server, name, more):
    answer = tiny_server.post(ROUTE, ASKED | more)
    assert (answer.status, answer.json["error"]["param"]) == (400, name)


def test_a_format_may_have_the_bounds_of_a_float32(tiny_server):
    form = {"type": "json_schema", "name": "n", "schema": {"type": "number", "maximum": 3.4e38}}
    assert tiny_server.post(ROUTE, ASKED | {"text": {"format": form}, "max_output_tokens": 16}).status == 200
