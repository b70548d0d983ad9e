"""OpenAI's own client against the real model. It is told to check every reply against its types."""

import asyncio

import openai
import pytest

from tests.daemon.calls import COUNT, FRUIT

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


async def test_the_model_is_listed(client, smol_server):
    assert [model.id async for model in client.models.list()] == [smol_server.get("/props").json["model_alias"]]


async def test_a_refusal_becomes_the_clients_own_error_and_names_the_field(client):
    with pytest.raises(openai.BadRequestError) as caught:
        await client.chat.completions.create(model="any", **FRUIT, top_p=7, stream=True)
    assert caught.value.param == "top_p"
