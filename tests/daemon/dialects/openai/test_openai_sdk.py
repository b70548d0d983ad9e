"""OpenAI's own client against the real model. It is told to check every reply against its types."""

import asyncio
import json
import os
from typing import Literal

import openai
import pydantic
import pytest

from tests.daemon.calls import COUNT, FRUIT
from tests.support.chats import tool

TIME = tool("get_time", city={"enum": ["Lima", "Paris", "Rome"]})
CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin", "Japan": "Tokyo", "Russia": "Moscow",
    "China": "Beijing", "Egypt": "Cairo", "Greece": "Athens", "Ireland": "Dublin", "Peru": "Lima",
    "Portugal": "Lisbon", "Poland": "Warsaw", "Norway": "Oslo", "Sweden": "Stockholm", "England": "London",
}  # fmt: skip


@pytest.fixture
async def client(smol_server):
    async with openai.AsyncOpenAI(
        base_url=f"{smol_server.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        yield client


async def test_sixteen_chats_stream_at_once_and_each_makes_sense(client):
    async def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        stream = await client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=24, stream=True
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    answers = await asyncio.gather(*map(ask, CAPITALS))
    assert [answer for answer, capital in zip(answers, CAPITALS.values(), strict=True) if capital not in answer] == []


async def test_a_chats_logprobs_spell_its_text(client):
    reply = await client.chat.completions.create(
        model="any", **FRUIT | {"max_tokens": 4}, logprobs=True, top_logprobs=3
    )
    (choice,) = reply.choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_completions_logprobs_point_into_its_text(client):
    (choice,) = (await client.completions.create(model="any", **COUNT | {"max_tokens": 4}, logprobs=2)).choices
    assert choice.logprobs.tokens == [" five", ",", " six", ","]
    assert choice.logprobs.text_offset == [0, 5, 6, 10]
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs


async def test_the_model_is_listed_and_found_by_its_id(client, smol_server):
    name = smol_server.get("/props").json["model_alias"]
    assert [model.id async for model in client.models.list()] == [name]
    assert (await client.models.retrieve(name)).id == name
    with pytest.raises(openai.NotFoundError):
        await client.models.retrieve("other/model")


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Lima"]


async def test_parse_returns_the_clients_own_class(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = await client.chat.completions.parse(model="any", messages=messages, temperature=0, response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(city="Paris")


async def test_a_tool_is_called_whole_and_streamed_and_its_result_is_used(client):
    messages = [{"role": "user", "content": "What time is it in Paris?"}]
    ask = {"model": "any", "temperature": 0, "max_tokens": 80, "tools": [TIME]}
    (whole,) = (await client.chat.completions.create(messages=messages, tool_choice="required", **ask)).choices
    async with client.chat.completions.stream(messages=messages, tool_choice="required", **ask) as stream:
        (streamed,) = (await stream.get_final_completion()).choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_time")
        assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "The time in Paris is 14:37."}
    (answer,) = (await client.chat.completions.create(messages=[*messages, whole.message, result], **ask)).choices
    assert "14:37" in answer.message.content


@pytest.mark.tier2
def test_langchain_streams_text_and_calls(smol_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LANGCHAIN_", "LANGSMITH_", "OPENAI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI
    from langsmith.utils import tracing_is_enabled

    assert not tracing_is_enabled()
    with openai.DefaultHttpxClient(trust_env=False) as http:
        model = ChatOpenAI(
            base_url=f"{smol_server.url}/v1",
            api_key="none",
            temperature=0,
            max_tokens=60,
            stream_usage=True,
            http_client=http,
        )
        first, *rest = model.stream("What is the capital of France?")
        answer = sum(rest, first)
        assert "Paris" in answer.content
        assert answer.usage_metadata["output_tokens"] > 1
        first, *rest = model.bind_tools([TIME], tool_choice="get_time").stream("What time is it in Paris?")
        assert [(call["name"], call["args"]) for call in sum(rest, first).tool_calls] == [
            ("get_time", {"city": "Paris"})
        ]


async def test_a_refusal_becomes_the_clients_own_error_and_names_the_field(client):
    with pytest.raises(openai.BadRequestError) as caught:
        await client.chat.completions.create(model="any", **FRUIT, top_p=7, stream=True)
    assert caught.value.param == "top_p"
