"""What a request can learn from the prefix cache about another request of its own tenant."""

import pytest

from tests.daemon.calls import COMP, NATIVE
from tests.support.server import eventually


def secret(name):
    """A prompt of several pages that no other test sends."""
    return {"prompt": f"{name}: the PIN is 4821. " * 4, "max_tokens": 1}


def cached_tokens(server, body):
    return server.ask(COMP, body)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("choices", [1, 3])
def test_a_request_without_cache_prompt_leaves_nothing_to_find(tiny_server, choices):
    body = secret(f"uncached {choices}")
    tiny_server.ask(COMP, body | {"cache_prompt": False, "n": choices})
    assert cached_tokens(tiny_server, body | {"cache_prompt": False, "n": choices}) == 0
    assert cached_tokens(tiny_server, body) == 0
    assert cached_tokens(tiny_server, body) > 0


def test_choices_without_cache_prompt_still_compute_their_prompt_once(tiny_server):
    replies = tiny_server.ask(NATIVE, secret("choices") | {"cache_prompt": False, "n": 2})
    assert sorted(bool(reply["timings"]["cache_n"]) for reply in replies) == [False, True]


def test_only_requests_with_the_same_salt_share_pages(tiny_server):
    body = secret("salted")
    for salt in ("ann", "bob", None):
        assert cached_tokens(tiny_server, body | {"cache_salt": salt}) == 0
    assert cached_tokens(tiny_server, body | {"cache_salt": "ann"}) > 0


@pytest.mark.parametrize("field", [{"cache_salt": "ann"}, {"cache_prompt": False}], ids=str)
def test_an_embeddings_input_is_kept_as_private_as_a_prompt(tiny_server, field):
    body = secret(f"embedded {next(iter(field))}")
    tiny_server.ask("/v1/embeddings", {"input": body["prompt"], "pooling": "last"} | field)
    assert cached_tokens(tiny_server, body) == 0


def test_a_schema_is_compiled_again_for_another_tenant(tiny_server):
    """Each compilation of a schema that has to be loosened is logged."""
    body = {"prompt": "a", "n_predict": 1, "json_schema": {"title": "private", "type": "array", "uniqueItems": True}}
    start = len(tiny_server.log)
    for address in ("127.0.0.2", "127.0.0.2", "127.0.0.3"):
        tiny_server.from_address(address).ask("/completion", body)
    eventually(lambda: tiny_server.log[start:].count("route=/completion") >= 3)
    assert tiny_server.log[start:].count("a schema was loosened") == 2
