"""Embeddings and reranking over HTTP, on a tiny cross-encoder that is told to serve both."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.architectures import converted
from tests.support.encoders import WIDTH, WORDS, write_encoder
from tests.support.server import eventually, serving

CONTEXT_TOKENS = 64
QUERY = "the old keeper"
DOCUMENTS = ["red cat", "the old lighthouse keeper", "", "one two three green dog"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return converted(write_encoder(tmp_path_factory.mktemp("encoder") / "model", reranks=True))


@pytest.fixture(scope="module")
def server(model):
    with serving("-m", model, "--pooling", "mean", "--in-process", "-t", 1) as server:
        yield server


def vectors(server, texts, **fields):
    return [item["embedding"] for item in server.ask("/v1/embeddings", {"input": texts} | fields)["data"]]


def scores(server, documents, query=QUERY, path="/v1/rerank", **fields):
    results = server.ask(path, {"query": query, "documents": documents} | fields)["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def passages(count):
    return [" ".join(WORDS[(index >> bit) % len(WORDS)] for bit in range(index % 40)) for index in range(count)]


def test_a_call_of_many_requests_gives_each_text_the_vector_that_it_gets_alone(server):
    texts = passages(300)
    together = vectors(server, texts)
    assert [together[index] for index in (0, 39, 150, 299)] == [
        vectors(server, texts[index])[0] for index in (0, 39, 150, 299)
    ]
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-6)


def test_no_pooling_gives_each_tokens_state_on_llama_servers_route_alone(server):
    short, long = server.ask("/embedding", {"content": ["cat", QUERY], "pooling": "none"})
    assert np.shape(short["embedding"]) == (3, WIDTH)
    assert [long["embedding"][0]] == vectors(server, QUERY, pooling="cls", embd_normalize=-1)
    assert "use /embedding" in server.post("/v1/embeddings", {"input": "a", "pooling": "none"}).json["error"]["message"]


def test_a_text_that_spells_out_its_marks_gets_them_again_as_in_transformers(server):
    assert server.ask("/v1/embeddings", {"input": "[CLS] cat [SEP]"})["usage"]["prompt_tokens"] == 5


def test_too_long_a_text_is_refused_unless_it_may_be_cut_and_white_space_costs_nothing(server):
    error = server.post("/v1/embeddings", {"input": ["cat", "dog " * 63]}).json["error"]
    assert (error["param"], error["n_prompt_tokens"], error["n_ctx"]) == ("input[1]", 65, CONTEXT_TOKENS)
    assert vectors(server, "dog " * 62 + "cat " * 9, truncate=True) == vectors(server, "dog " * 62)
    assert vectors(server, "dog" + " " * 5000) == vectors(server, "dog")


def test_an_encoder_says_what_it_is_for_and_does_not_generate(server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path, body in [("/completion", {"prompt": "a"}), ("/v1/chat/completions", chat), ("/v1/messages", chat)]:
        answer = server.post(path, body)
        assert answer.status == 400
        assert "only embeddings" in answer.json["error"]["message"]
    assert server.ask("/api/show", {})["capabilities"] == ["embedding"]
    props = server.get("/props").json
    assert (props["n_ctx"], props["rope"]) == (CONTEXT_TOKENS, None)
    assert server.get("/v1/models").json["data"][0]["meta"]["n_embd"] == WIDTH
    assert server.ask("/tokenize", {"content": "A", "add_special": True})["tokens"] == [2, 10, 3]


def test_the_three_forms_give_one_order_and_their_own_scale(server):
    logits = [scores(server, [document])[0] for document in DOCUMENTS]
    order = np.argsort(logits)[::-1].tolist()
    probabilities = pytest.approx([1 / (1 + math.exp(-logits[index])) for index in order])
    body = {"query": QUERY, "documents": DOCUMENTS}

    jina = server.ask("/v1/rerank", body | {"top_n": 2, "return_documents": True})
    assert jina["results"] == [
        {"index": index, "relevance_score": logits[index], "document": {"text": DOCUMENTS[index]}}
        for index in order[:2]
    ]
    assert jina["usage"]["total_tokens"] == 4 * (3 + 3) + 2 + 5 + 0 + 5
    assert [result["relevance_score"] for result in server.ask("/v2/rerank", body)["results"]] == probabilities
    tei = server.ask("/rerank", {"query": QUERY, "texts": DOCUMENTS, "return_text": True})
    assert [(item["index"], item["text"]) for item in tei] == [(index, DOCUMENTS[index]) for index in order]
    assert [item["score"] for item in tei] == probabilities
    assert server.ask("/rerank", {"query": QUERY, "texts": DOCUMENTS[:1], "raw_scores": True})[0]["score"] == logits[0]
    assert scores(server, []) == []


def test_a_document_may_be_an_object_whose_named_members_are_read(server):
    document = {"text": "red cat", "title": "dog"}
    assert scores(server, [document]) == scores(server, ["red cat"])
    assert scores(server, [document], rank_fields=["title", "text"]) == scores(server, ["title: dog\ntext: red cat"])


def test_only_the_document_is_cut_and_only_when_the_request_says_so(server):
    room = CONTEXT_TOKENS - 3 - 3
    document = "cat " * room + "dog " * room
    assert (
        server.post("/v1/rerank", {"query": QUERY, "documents": ["a", document]}).json["error"]["param"]
        == "documents[1]"
    )
    assert scores(server, [document], truncate=True) == scores(server, ["cat " * room])
    assert scores(server, [document], truncate=True, truncation_direction="Left") == scores(server, ["dog " * room])
    assert scores(server, [document], max_tokens_per_doc=2) == scores(server, ["cat cat"])
    error = server.post("/v1/rerank", {"query": document, "documents": ["a"], "truncate": True}).json["error"]
    assert error["param"] == "query"


def test_a_text_that_spells_a_separator_does_not_get_one(server):
    assert scores(server, ["a [SEP] b"], "[CLS]") == scores(server, ["a [ sep ] b"], "[ cls ]")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("query", {"query": None}),
        ("query", {"query": ["a"]}),
        ("documents", {"documents": None}),
        ("documents", {"texts": ["a"]}),
        ("documents", {"documents": "a"}),
        ("documents", {"documents": ["a"] * 2049}),
        ("documents[1]", {"documents": ["a", {"image": "b"}]}),
        ("top_n", {"top_n": 0}),
        ("instruction", {"instruction": "a"}),
        ("max_chunks_per_doc", {"max_chunks_per_doc": 4}),
    ],
)
def test_a_bad_field_is_named(server, field, change):
    answer = server.post("/v1/rerank", {"query": "a", "documents": ["b"]} | change)
    assert (answer.status, answer.json["error"]["param"]) == (400, field)


@pytest.mark.tier2
def test_a_large_call_lets_a_query_by_and_survives_its_workers_death(model):
    texts = [f"{text} {'cat ' * 20}" for text in passages(2000)]
    # NumPy's kernels and small steps make the call last for seconds. They give the same bits for the same steps.
    with serving("-m", model, "--pooling", "mean", "-t", 1, "-b", 1, "--kernels", "reference") as server:
        with ThreadPoolExecutor(1) as caller:
            large_call = caller.submit(vectors, server, texts)
            eventually(lambda: server.workers()[0]["computed_tokens"])
            vectors(server, QUERY)
            [worker] = server.workers()
            os.kill(worker["pid"], signal.SIGKILL)
            assert not large_call.done()
            disturbed = large_call.result()
        assert server.workers()[0]["restarts"] == 1
        assert disturbed == vectors(server, texts)


@pytest.mark.tier2
def test_coheres_client_reads_both_of_its_versions(server):
    import cohere

    order = np.argsort(scores(server, DOCUMENTS))[::-1].tolist()
    request = {"model": "any", "query": QUERY, "documents": DOCUMENTS}
    first = cohere.Client("key", base_url=server.url).rerank(**request, return_documents=True)
    assert [result.document.text for result in first.results] == [DOCUMENTS[index] for index in order]
    second = cohere.ClientV2("key", base_url=server.url).rerank(**request, top_n=2, max_tokens_per_doc=32)
    assert [result.index for result in second.results] == order[:2]
