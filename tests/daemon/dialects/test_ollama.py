"""Ollama's API, through Ollama's own client and in the shapes that editors and front ends send."""

import json
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest

from tests.support.chats import TIME, say, written_call
from tests.support.scripted import prompts, script
from tests.support.sdks import ollama_client

GREEDY = {"temperature": 0, "num_predict": 8}
HELLO = [say("user", "Hello")]


@pytest.fixture(scope="module")
def client(agent_server):
    return ollama_client(agent_server)


def chat(client, is_streamed, **body):
    """The answer's message and its last line. The client has no accumulator, so this joins lines as its manual does."""
    lines = list(client.chat("any", stream=True, **body)) if is_streamed else [client.chat("any", **body)]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    message = {
        key: "".join(line.message[key] or "" for line in lines if key in line.message)
        for key in ("content", "thinking")
    }
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    return say("assistant", **message, tool_calls=calls), lines[-1]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_keeps_its_reasoning_calls_and_results(client, agent_server, is_streamed):
    answer = f"<think>Look.</think>{written_call('get_time', zone='UTC')}"
    script(agent_server, answer, "Noon.")
    first, last_line = chat(client, is_streamed, messages=HELLO, tools=[TIME], think=True)
    ((call,), thinking) = first["tool_calls"], first["thinking"]
    assert (thinking, call.function.name, call.function.arguments) == ("Look.", "get_time", {"zone": "UTC"})
    assert last_line.done_reason == "stop"
    assert last_line.total_duration >= last_line.eval_duration > 10_000  # nanoseconds

    messages = [*HELLO, first, say("tool", "12:00", tool_name="get_time")]
    assert chat(client, is_streamed, messages=messages, tools=[TIME])[0]["content"] == "Noon."
    assert f"assistant\n{answer}<|im_end|>\n<|im_start|>tool\n12:00" in prompts(agent_server)[-1]


def test_results_in_any_order_find_their_calls_by_name(client, agent_server):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [say("tool", f"from {name}", tool_name=name) for name in ("second", "first")]
    client.chat("any", [*HELLO, say("assistant", "", tool_calls=calls), *results], options=GREEDY)
    assert "tool\nfrom first<|im_end|>\n<|im_start|>tool\nfrom second" in prompts(agent_server)[-1]


def test_a_null_content_is_an_empty_one(agent_server):
    agent_server.ask("/api/chat", {"messages": [say("user", None)], "options": GREEDY, "stream": False})
    assert "user\n<|im_end|>" in prompts(agent_server)[-1]


def test_calls_can_be_limited_to_one(agent_server):
    roll = {"function": {"name": "roll", "parameters": {"type": "object", "properties": {"sides": {"const": 6}}}}}
    keen = {"logit_bias": [["<tool_call>", 30], ["<|im_end|>", 20]], "seed": 1, "num_predict": 400}
    body = {"messages": HELLO, "tools": [roll], "options": keen, "think": False, "stream": False}
    assert len(agent_server.ask("/api/chat", body)["message"]["tool_calls"]) > 1
    assert len(agent_server.ask("/api/chat", body | {"parallel_tool_calls": False})["message"]["tool_calls"]) == 1


def test_a_call_that_is_cut_short_is_not_sent(client, agent_server):
    script(agent_server, written_call("get_time", zone="x" * 900))
    message, last_line = chat(client, True, messages=HELLO, tools=[TIME], options={"num_predict": 200})
    assert (message["tool_calls"], last_line.done_reason, last_line.eval_count) == ([], "length", 200)


@pytest.mark.parametrize("route", ["chat", "generate"])
def test_a_format_is_enforced(client, route):
    asked = {"messages": HELLO} if route == "chat" else {"prompt": "Hello"}
    reply = getattr(client, route)("any", **asked, think=False, format={"const": {"fruit": "pear"}})
    assert json.loads(reply.message.content if route == "chat" else reply.response) == {"fruit": "pear"}


def test_it_streams_lines_by_default_and_takes_options_for_loading(agent_server):
    options = GREEDY | {"num_ctx": 2048, "num_gpu": 1, "use_mmap": True, "num_keep": 4, "stop": ["never"]}
    answer = agent_server.post(
        "/api/generate", {"prompt": "Hello", "raw": True, "options": options, "keep_alive": "1h30m"}
    )
    lines = [json.loads(line) for line in answer.raw.split(b"\n")[:-1]]
    assert answer.headers.get_content_type() == "application/x-ndjson"
    expected = agent_server.ask("/completion", {"prompt": "Hello", "temperature": 0, "n_predict": 8})["content"]
    assert "".join(line["response"] for line in lines) == expected
    assert "context" not in lines[-1]


def test_generate_carries_on_from_its_context(client, agent_server):
    script(agent_server, "Hi.")
    first = client.generate("any", "Hello", system="Be brief.")
    earlier_prompt = prompts(agent_server)[-1]
    client.generate("any", "Again", context=first.context, options=GREEDY)
    prompt = prompts(agent_server)[-1]
    assert prompt.startswith(f"{earlier_prompt}Hi.<|")
    assert prompt.endswith("|><|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n")


def test_a_call_with_nothing_to_answer_only_asks_for_the_model(client):
    assert client.generate("any").done_reason == "load"
    assert client.chat("any", [], keep_alive=0).done_reason == "unload"


def test_a_prompt_that_is_too_long_is_an_error_and_an_input_is_cut_only_if_asked(tiny_server):
    client = ollama_client(tiny_server)
    long_text = "x" * 600
    for call in (
        lambda: client.chat("any", [say("user", long_text)]),
        lambda: client.generate("any", long_text),
        lambda: client.embed("any", long_text),
    ):
        with pytest.raises(ollama.ResponseError, match="exceeds the available context size"):
            call()
    cut = client.embed("any", long_text, truncate=True)
    assert (cut.prompt_eval_count, cut.embeddings) == (512, client.embed("any", long_text[:512]).embeddings)


def test_embeddings_are_those_of_the_other_routes(client, agent_server):
    expected = agent_server.ask("/v1/embeddings", {"input": ["a pear", "a fig"]})["data"]
    assert client.embed("any", ["a pear", "a fig"]).embeddings == [item["embedding"] for item in expected]
    unnormalised = np.array(client.embeddings("any", "a pear").embedding)
    assert np.linalg.norm(unnormalised) > 2
    np.testing.assert_allclose(unnormalised / np.linalg.norm(unnormalised), expected[0]["embedding"], atol=1e-6)
    assert client.embed("any", []).embeddings == []
    for path, wrong_name, right_name in [("/api/embed", "prompt", "input"), ("/api/embeddings", "input", "prompt")]:
        refused = agent_server.post(path, {wrong_name: "a pear"})
        assert (refused.status, f"`{right_name}`" in refused.json["error"]) == (400, True)


def test_the_probes_of_front_ends_and_editors_find_what_they_look_for(client, agent_server):
    assert tuple(map(int, agent_server.get("/api/version").json["version"].split("."))) >= (0, 6, 4)
    assert agent_server.get("/").raw == b"Ollama is running"
    (listed,), (loaded,) = client.list().models, client.ps().models
    assert (listed.model, listed.details.family, loaded.name, loaded.context_length) == ("tiny", "llama", "tiny", 8192)
    assert loaded.expires_at > datetime.now(UTC)
    shown = client.show("tiny")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking", "embedding"]
    assert shown.modelinfo["llama.context_length"] == 8192
    assert ".Suffix" in shown.template and shown.parameters.split()[:2] == ["num_ctx", "8192"]


def test_routes_that_change_the_store_are_refused_by_name(client):
    for word, call in {"pulling": client.pull, "deleting": client.delete, "pushing": client.push}.items():
        with pytest.raises(ollama.ResponseError, match=word) as caught:
            call("any")
        assert caught.value.status_code == 501


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("options.top_p", {"options": {"top_p": 7}}),
        ("options.num_keep", {"options": {"num_keep": "a"}}),
        ("keep_alive", {"keep_alive": "soon"}),
        ("format", {"format": "yaml"}),
        ("messages", {"prompt": "", "messages": HELLO}),
        ("think", {"think": "hard"}),
        ("images", {"images": ["aGk="]}),
        ("template", {"template": "{{ .Prompt }}"}),
        ("raw", {"raw": True, "system": "Be brief."}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_ollamas_shape(agent_server, name, more):
    answer = agent_server.post("/api/generate", {"prompt": "Hello"} | more)
    assert answer.status == 400
    assert answer.json["error"].startswith(f"{name} ")
