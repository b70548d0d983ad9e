import base64

import numpy as np
import pytest

from tests.support.models import write_tiny_model
from tests.support.server import eventually, serving

ROUTE = "/v1/embeddings"
TEXT = "The old lighthouse keeper"


def vectors(server, given, **more):
    return [item["embedding"] for item in server.ask(ROUTE, {"input": given} | more)["data"]]


def test_a_batch_larger_than_the_slots_equals_its_inputs_one_by_one(tiny_server):
    inputs = [list(range(10, 11 + 9 * index)) for index in range(30)]
    reply = tiny_server.ask(ROUTE, {"input": inputs})
    assert [item["index"] for item in reply["data"]] == list(range(30))
    assert [item["embedding"] for item in reply["data"]] == [vectors(tiny_server, text)[0] for text in inputs]
    assert reply["usage"] == dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, inputs)))


def test_every_route_and_encoding_gives_the_same_vector(tiny_server):
    (vector,) = vectors(tiny_server, TEXT)
    assert vectors(tiny_server, tiny_server.ask("/tokenize", {"content": TEXT})["tokens"]) == [vector]
    (packed,) = vectors(tiny_server, [TEXT], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vector
    assert tiny_server.ask("/api/extra/embeddings", {"input": TEXT})["data"][0]["embedding"] == vector
    for route in ("/embedding", "/embeddings"):
        assert tiny_server.ask(route, {"content": TEXT}) == [{"index": 0, "embedding": [vector]}]


def test_the_mean_is_that_of_each_prefixs_last_state(tiny_server):
    tokens = list(range(40, 60))
    lasts = vectors(tiny_server, [tokens[:end] for end in range(1, 21)], pooling="last", embd_normalize=-1)
    np.testing.assert_allclose(vectors(tiny_server, tokens, embd_normalize=-1)[0], np.mean(lasts, 0), atol=1e-6)
    assert tiny_server.ask("/embedding", {"content": tokens, "pooling": "none"})[0]["embedding"] == lasts


def test_a_vector_is_cut_to_its_dimensions_and_then_normalised(tiny_server):
    raw = np.array(vectors(tiny_server, TEXT, embd_normalize=-1)[0][:10])
    largest = np.abs(raw).max()
    divisors = {0: largest / 32760, 1: np.abs(raw).sum(), None: (raw @ raw) ** 0.5, 10**9: largest}
    for power, divisor in divisors.items():
        got = vectors(tiny_server, TEXT, dimensions=10, embd_normalize=power)[0]
        np.testing.assert_allclose(got, raw / divisor, rtol=1e-6)


def test_vllms_fields_pass_at_their_defaults(tiny_server):
    defaults = {"normalize": True, "add_special_tokens": True, "embed_dtype": "float32", "endianness": "native"}
    assert vectors(tiny_server, TEXT, **defaults) == vectors(tiny_server, TEXT)


def test_an_input_may_fill_the_context(tiny_server):
    assert len(vectors(tiny_server, [5] * 512)[0]) == 64


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *(("input", {"input": bad}) for bad in (None, "", [], 7, [True], [384], [5] * 513, ["a"] * 2049)),
        ("input[1]", {"input": ["a", ""]}),
        ("input[2]", {"input": [[5], "b", [-1]]}),
        *(("dimensions", {"dimensions": bad}) for bad in (0, 65)),
        *(("pooling", {"pooling": bad}) for bad in ("cls", [], {})),
        ("encoding_format", {"encoding_format": "hex"}),
        *((name, {name: False}) for name in ("normalize", "use_activation", "add_special_tokens")),
        ("embed_dtype", {"embed_dtype": "float16"}),
        ("endianness", {"endianness": "big"}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 2}),
        ("lora", {"lora": [{"id": 0, "scale": 1}]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_refused_by_name(tiny_server, name, more):
    answer = tiny_server.post(ROUTE, {"input": TEXT} | more)
    assert (answer.status, answer.json["error"]["param"]) == (400, name)


def test_a_large_batch_leaves_a_slot_to_others_and_ends_when_its_client_leaves(tiny_server):
    with tiny_server.sending("POST", ROUTE, {"input": [[5] * 500] * 2048}):
        eventually(tiny_server.busy_slots)
        assert max(tiny_server.busy_slots() for _ in range(20)) <= 3
    eventually(lambda: not tiny_server.busy_slots())


def test_the_file_says_how_to_pool_and_whether_an_end_token_follows(tmp_path, tiny_server):
    metadata = {"llama.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    tokens = [*tiny_server.ask("/tokenize", {"content": TEXT})["tokens"], 2]
    with serving("-m", write_tiny_model(tmp_path / "m.gguf", metadata=metadata), "--in-process", "-t", 1) as server:
        assert vectors(server, TEXT) == vectors(tiny_server, tokens, pooling="last")
        assert vectors(server, TEXT, pooling="mean") == vectors(tiny_server, tokens)
