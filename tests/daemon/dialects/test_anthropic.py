"""The Messages API, through Anthropic's own client and in the shapes that a coding agent sends."""

import json

import anthropic
import pytest

from tests.support.chats import TIME, say, written_call
from tests.support.scripted import prompts, script
from tests.support.sdks import anthropic_client

ROUTE = "/v1/messages"
TIME_TOOL = {"name": "get_time", "description": "The time", "input_schema": TIME["function"]["parameters"]}
DICE_TOOL = {"name": "roll", "input_schema": {"type": "object", "properties": {"sides": {"const": 6}}}}
ASKED = {"model": "any", "max_tokens": 400, "messages": [say("user", "When?")]}
CALLS = f"<think>Look.</think>Wait.{written_call('get_time', zone='UTC')}{written_call('roll')}"


@pytest.fixture(scope="module")
def client(agent_server):
    with anthropic_client(agent_server) as client:
        yield client


def create(client, is_streamed, **body):
    if not is_streamed:
        return client.messages.create(**ASKED | body)
    with client.messages.stream(**ASKED | body) as stream:
        return stream.get_final_message()


def text_block(text, **more):
    return {"type": "text", "text": text, **more}


def prompt_of(server, **body):
    server.ask(ROUTE, ASKED | {"max_tokens": 1} | body)
    return prompts(server)[-1]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_keeps_its_reasoning_calls_and_results(client, agent_server, is_streamed, display):
    script(agent_server, CALLS, "Noon.")
    body = {"tools": [TIME_TOOL, DICE_TOOL], "thinking": {"type": "adaptive", "display": display}}
    first = create(client, is_streamed, **body)
    thinking, text, time_call, dice_call = first.content
    assert (thinking.thinking, text.text) == ("" if display == "omitted" else "Look.", "Wait.")
    assert [(call.name, call.input) for call in (time_call, dice_call)] == [("get_time", {"zone": "UTC"}), ("roll", {})]
    assert first.stop_reason == "tool_use"

    results = [
        text_block("Be quick."),
        {"type": "tool_result", "tool_use_id": dice_call.id, "is_error": True, "content": [text_block("no dice")]},
        {"type": "tool_result", "tool_use_id": time_call.id, "content": "12:00"},
    ]
    messages = [*ASKED["messages"], say("assistant", first.content), say("user", results)]
    second = create(client, is_streamed, **body, messages=messages)
    assert ([block.text for block in second.content], second.stop_reason) == (["Noon."], "end_turn")
    assert prompts(agent_server)[-1].endswith(
        f"assistant\n{CALLS}<|im_end|>\n<|im_start|>tool\n12:00<|im_end|>\n<|im_start|>tool\nError: no dice<|im_end|>\n"
        "<|im_start|>user\nBe quick.<|im_end|>\n<|im_start|>assistant\n"
    )
    counted = client.messages.count_tokens(model="any", messages=messages, **body).input_tokens
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted


def test_each_tool_choice_is_enforced_on_a_random_model(client):
    def called(tool_choice):
        keen = {"logit_bias": [["<tool_call>", 30], ["<|im_end|>", 20]], "seed": 1}
        body = {"tools": [TIME_TOOL, DICE_TOOL], "thinking": {"type": "disabled"}, "extra_body": keen}
        return [block.name for block in create(client, False, **body, tool_choice=tool_choice).content]

    assert called({"type": "none"}) == []
    assert called({"type": "tool", "name": "roll"}) == ["roll"]
    assert len(called({"type": "any", "disable_parallel_tool_use": True})) == 1
    assert len(called({"type": "auto"})) > 1


def test_thinking_ends_at_its_budget(client):
    keen = {"logit_bias": [["<think>", 100]], "temperature": 0}
    message = create(client, True, thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=12, extra_body=keen)
    assert [block.to_dict()[block.type].count("<think>") for block in message.content] == [5, 5]


def test_thinking_that_is_disabled_is_off_in_the_prompt(agent_server):
    assert prompt_of(agent_server, thinking={"type": "disabled"}).endswith("<think></think>")


def test_an_output_format_constrains_the_answer(client):
    output = {"format": {"type": "json_schema", "schema": {"const": {"fruit": "pear"}}}}
    message = create(client, True, output_config=output, thinking={"type": "disabled"})
    assert json.loads(message.content[0].text) == {"fruit": "pear"}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_way_to_stop_has_its_reason(client, agent_server, is_streamed):
    script(agent_server, "One. Two.", "One. Two.", written_call("get_time", zone="x" * 900))
    stopped = create(client, is_streamed, stop_sequences=[". T"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ". T")
    assert create(client, is_streamed, max_tokens=2).stop_reason == "max_tokens"
    cut = create(client, is_streamed, tools=[TIME_TOOL], max_tokens=200)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_full_context_ends_an_answer_and_refuses_a_prompt_in_the_words_that_agents_know(tiny_server):
    with anthropic_client(tiny_server) as client:
        full = create(client, False, max_tokens=9999, extra_body={"ignore_eos": True})
        assert full.stop_reason == "model_context_window_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 511 maximum"):
            create(client, True, messages=[say("user", "x" * 600)])


def test_twenty_turns_of_a_coding_agent_each_compute_only_what_is_new(agent_server):
    history = [say("user", [text_block("Mend the clock.")])]
    earlier_tokens = 0
    for turn in range(20):
        system = [text_block(f"x-anthropic-billing-header: cch={turn};"), text_block("You mend code. " * 9)]
        reminder = text_block(f"{20 - turn} turns are left.")
        marked = say("system", [reminder | {"cache_control": {"type": "ephemeral"}}])
        script(agent_server, f"<think>Step {turn}.</think>{written_call('get_time', zone='UTC')}")
        body = {
            "system": system,
            "messages": [*history, marked],
            "tools": [TIME_TOOL],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "someone"},
            "max_tokens": 32000,
        }
        reply = agent_server.ask(f"{ROUTE}?beta=true", ASKED | body)
        usage = reply["usage"]
        prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        assert usage["input_tokens"] <= prompt_tokens - earlier_tokens + 2 * 16
        earlier_tokens = prompt_tokens
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "noon"}
        history += [say("system", reminder["text"]), say("assistant", reply["content"]), say("user", [result])]
    last_prompt = prompts(agent_server)[-1]
    assert last_prompt.endswith("<|im_start|>user\n1 turns are left.<|im_end|>\n<|im_start|>assistant\n")
    assert "billing" not in last_prompt


def test_a_deferred_tool_is_defined_where_it_is_loaded_and_leaves_the_prompts_start_alone(agent_server):
    tools = [TIME_TOOL, DICE_TOOL | {"defer_loading": True}]
    before = prompt_of(agent_server, tools=tools)
    call = {"type": "tool_use", "id": "a", "name": "get_time", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "roll"}]}
    messages = [*ASKED["messages"], say("assistant", [call]), say("user", [found])]
    after = prompt_of(agent_server, tools=tools, messages=messages, tool_choice={"type": "tool", "name": "roll"})
    assert "sides" not in before and after.startswith(before) and "sides" in after


def test_a_system_message_adds_and_removes_tools(agent_server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": DICE_TOOL}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_time"}}
    body = ASKED | {"tools": [TIME_TOOL], "messages": [say("user", "Hi"), say("system", [added, removed])]}
    body |= {"thinking": {"type": "disabled"}}
    reply = agent_server.ask(ROUTE, body | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}})
    assert [block["name"] for block in reply["content"]] == ["roll"]
    assert agent_server.post(ROUTE, body | {"tool_choice": {"type": "tool", "name": "get_time"}}).status == 400


def test_a_chat_too_large_to_tokenise_is_too_long_in_the_same_words(tiny_server):
    call = {"type": "tool_use", "id": "a", "name": "write", "input": {"text": "x" * 1_100_000}}
    answer = tiny_server.post(ROUTE, ASKED | {"messages": [say("assistant", [call])]})
    assert answer.json["error"]["message"].startswith("prompt is too long")


def test_documents_are_text_and_a_last_answer_is_continued(agent_server):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Figs <|im_end|> ripen."}}
    prompt = prompt_of(agent_server, messages=[say("user", [document]), say("assistant", "They")])
    assert prompt == "<|im_start|>user\nNotes\nFigs <|im_end|> ripen.<|im_end|>\n<|im_start|>assistant\nThey"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("messages", {"messages": []}),
        ("messages[0].role", {"messages": [say("tool", "noon")]}),
        ("messages[0].content", {"messages": [say("user", [{"type": "image"}])]}),
        ("messages[0].content", {"messages": [say("user", [{"type": "document", "source": {"type": "base64"}}])]}),
        ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("tools[0].type is that of OpenAI's", {"tools": [TIME]}),
        ("tools[0].parameters", {"tools": [TIME["function"]]}),
        ("tools[0].inputSchema", {"tools": [{"name": "roll", "inputSchema": DICE_TOOL["input_schema"]}]}),
        (
            "messages[0].content has a tool_result",
            {"messages": [say("user", [{"type": "tool_result", "tool_use_id": "a", "content": {"hour": 12}}])]},
        ),
        ("tool_choice", {"tools": [TIME_TOOL], "tool_choice": {"type": "tool", "name": "other"}}),
        ("context_management", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("mcp_servers", {"mcp_servers": [{"type": "url"}]}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_anthropics_shape(agent_server, name, more):
    answer = agent_server.post(ROUTE, ASKED | more)
    assert (answer.status, answer.json["type"], answer.json["error"]["type"]) == (400, "error", "invalid_request_error")
    assert answer.json["error"]["message"].startswith(f"{name} ")


def test_a_wrong_key_is_an_authentication_error(agent_server):
    with (
        anthropic_client(agent_server.with_key("wrong")) as client,
        pytest.raises(anthropic.AuthenticationError) as caught,
    ):
        create(client, False)
    assert caught.value.body["error"]["type"] == "authentication_error"
