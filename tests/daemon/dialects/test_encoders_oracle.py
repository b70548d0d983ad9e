"""Embeddings and scores over HTTP, against transformers: with real weights, and with tiny random ones."""

import json

import gguf
import numpy as np
import pytest

from tests.support.architectures import config, converted, write_random_model
from tests.support.encoders import write_encoder
from tests.support.server import serving
from treadle.workers.text.rerank_template import QWEN3_TEMPLATE

pytestmark = pytest.mark.tier2

TEXTS = [
    "A lighthouse keeper trims the lamp at dusk.",
    "query: How many people live in Berlin?",
    "Der Bär aß  Äpfel\tund Crème brûlée — für 3,50 €!",
    "灯台守は夕暮れにランプを整える。Смотритель маяка 🙂 \ufb01ne \uff21\uff22",
    "",
    "The old keeper had one red cat, and two green dogs. " * 9,
]
SHORT_TEXTS = ["the old lighthouse keeper", "One red cat, two green dogs!", "灯 cafe", "three " * 30]


def served(*flags):
    return serving(*flags, "--in-process", "-t", 1)


def load(auto_class, name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name), getattr(transformers, auto_class).from_pretrained(name)


def mean_states(name, texts):
    tokenizer, model = load("AutoModel", name)
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach().numpy() for text in texts]
    return np.array([rows.mean(axis=0) for rows in states]), sum(map(len, states))


def pair_logits(name, query, documents):
    tokenizer, model = load("AutoModelForSequenceClassification", name)
    return [model(**tokenizer([query], [document], return_tensors="pt")).logits.item() for document in documents]


def scores(server, query, documents):
    results = server.ask("/v1/rerank", {"query": query, "documents": documents})["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_embedding_models_give_transformers_vectors_at_f16(repo):
    texts = [*TEXTS[:-1], TEXTS[-1][:400]]
    expected, token_count = mean_states(repo, texts)
    with served("-hf", f"{repo}:F16") as server:
        reply = server.ask("/v1/embeddings", {"input": texts})
    cosines = ([item["embedding"] for item in reply["data"]] * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{repo}: the least cosine is {cosines.min():.7f}")
    assert reply["usage"]["prompt_tokens"] == token_count
    assert cosines.min() >= 0.999


def test_a_real_cross_encoder_gives_transformers_scores_at_f16():
    repo, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Who looks after a lighthouse?"
    with served("-hf", f"{repo}:F16") as server:
        errors = np.subtract(scores(server, query, TEXTS), pair_logits(repo, query, TEXTS))
        assert "is a reranker" in server.post("/v1/embeddings", {"input": "a"}).json["error"]["message"]
    print(f"{repo}: the largest error is {np.abs(errors).max():.5f}")
    assert np.abs(errors).max() <= 0.02


@pytest.mark.parametrize("model_type", ["nomic_bert", "xlm-roberta"])
def test_tiny_encoders_give_transformers_states(tmp_path, model_type):
    folder = write_encoder(tmp_path / "model", model_type)
    with served("-m", converted(folder)) as server:
        reply = server.ask("/v1/embeddings", {"input": SHORT_TEXTS, "embd_normalize": -1})
    expected, _ = mean_states(folder, SHORT_TEXTS)
    np.testing.assert_allclose([item["embedding"] for item in reply["data"]], expected, atol=1e-4)


def test_a_tiny_xlm_roberta_reranker_gives_transformers_scores(tmp_path):
    folder = write_encoder(tmp_path / "model", "xlm-roberta", reranks=True)
    with served("-m", converted(folder)) as server:
        found = scores(server, "the keeper", SHORT_TEXTS)
    np.testing.assert_allclose(found, pair_logits(folder, "the keeper", SHORT_TEXTS), atol=1e-4)


def with_rank_head(source, target, head):
    """Copy a file as llama.cpp's converter would have written a reranker: with the head, and no output matrix."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "qwen3")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_string("tokenizer.chat_template.rerank", QWEN3_TEMPLATE)
    for tensor in reader.tensors:
        if tensor.name != "output.weight":
            writer.add_tensor(tensor.name, tensor.data)
    writer.add_tensor("cls.output.weight", head)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def test_qwen3_reranker_gives_the_share_of_yes_with_its_head_and_without(tmp_path):
    import tokenizers
    import torch

    folder = tmp_path / "model"
    model = write_random_model(folder, config("qwen3", head_dim=16, max_position_embeddings=512))
    settings = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    for word, spare in zip(("yes", "no"), sorted(vocabulary, key=vocabulary.get)[-2:], strict=True):
        vocabulary[word] = vocabulary.pop(spare)
        settings["model"]["merges"] = [
            pair for pair in settings["model"]["merges"] if spare not in (*pair, "".join(pair))
        ]
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    answers = [vocabulary["yes"], vocabulary["no"]]

    query, documents = "a {document} keeper", ["the old light", "{query} two cats"]
    opening, middle, ending = QWEN3_TEMPLATE.replace("{document}", "{query}").split("{query}")
    prompts = [tokenizer.encode(opening + query + middle + document + ending).ids for document in documents]
    expected = [model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[0].item() for ids in prompts]

    plain = converted(folder)
    with_head = with_rank_head(plain, tmp_path / "head.gguf", model.lm_head.weight[answers].detach().numpy())
    for flags in (["-m", plain, "--reranking"], ["-m", with_head]):
        with served(*flags) as server:
            np.testing.assert_allclose(scores(server, query, documents), expected, atol=2e-3)
            # As plain text, the 10 bytes of a control token take more than its one token.
            usages = [
                server.ask("/rerank", {"query": "a", "documents": [text]})["usage"] for text in ("", "<|im_end|>")
            ]
            assert usages[1]["total_tokens"] - usages[0]["total_tokens"] >= 9
