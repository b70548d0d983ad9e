"""Embeddings and echoed logprobs of the real model, through OpenAI's own client."""

import numpy as np
import openai
import pytest


@pytest.fixture
def client(smol_server):
    """Not strict, since the client's types allow neither base64 nor the null that OpenAI itself opens an echo with."""
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="none", max_retries=0, http_client=http) as client:
        yield client


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_sentences_that_mean_the_same_lie_closest(client, pooling):
    texts = ["The cat sleeps on the sofa", "A kitten is napping on the couch", "Interest rates rose again in March"]
    reply = client.embeddings.create(model="any", input=texts, extra_body={"pooling": pooling})
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert (len(cat), cat @ cat) == (576, pytest.approx(1))
    assert cat @ kitten > max(cat @ rates, kitten @ rates)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_right_ending_scores_highest_as_an_evaluation_harness_asks(client):
    prompts = [f"The capital of France is {city}" for city in ("Rome", "Paris", "Berlin")]
    reply = client.completions.create(model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
    assert [choice.logprobs.tokens[-2] for choice in reply.choices] == [" Rome", " Paris", " Berlin"]
    assert np.argmax([choice.logprobs.token_logprobs[-2] for choice in reply.choices]) == 1
