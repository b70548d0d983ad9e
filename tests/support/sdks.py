"""The makers' own clients for a test's server. They never retry or use a proxy, and check replies where they can."""

import anthropic
import ollama
import openai


def openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=server.key or "none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=server.key or "none",
        max_retries=0,
        timeout=60,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def ollama_client(server):
    return ollama.Client(server.url, headers={"Authorization": f"Bearer {server.key or 'none'}"}, trust_env=False)
