"""A daemon serves the model that it started with, as what its file says that it is."""

import shutil

import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, STORY, whole_text
from tests.support.checkpoints import write_checkpoint, write_json, write_safetensors
from tests.support.models import write_tiny_model
from tests.support.server import serving, starting

QUICK = "--in-process", "-t", 1
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}
TOOL_USE = (
    "Tools at hand: {{ tools | tojson }}{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{% endfor %}"
)
SUPPRESSED = [50, 51]
RECOMMENDING = {
    "general.sampling.temp": 0.6,
    "general.sampling.top_k": 1,
    "general.sampling.top_p": 0.5,
    "general.sampling.sequence": "top_k;temperature",
    "tokenizer.ggml.suppress_tokens": SUPPRESSED,
    "tokenizer.chat_template.tool_use": TOOL_USE,
}


@pytest.fixture(scope="module")
def recommending(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("recommending") / "m.gguf", metadata=RECOMMENDING)
    with serving("-m", path, *QUICK, "--top-p", 0.7, "-l", "51+1") as server:
        yield server


@pytest.mark.tier2
def test_a_model_that_is_moved_over_the_served_one_is_never_served(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf")
    original = shutil.copy(path, tmp_path / "original.gguf")
    with serving("-m", path, "-t", 1, "--workers", 1) as server:
        expected = whole_text(server, COMP, STORY)
        write_tiny_model(tmp_path / "new.gguf", seed=1).replace(path)
        assert whole_text(server, COMP, STORY) == expected

        answer = server.post("/workers/replace", {})
        assert answer.status == 500
        assert "no longer the model that the daemon started with" in answer.json["error"]["message"]

        original.replace(path)
        server.ask("/workers/replace", {})
        assert whole_text(server, COMP, STORY) == expected


@pytest.mark.tier2
def test_the_system_fingerprint_follows_rope_and_kernels_and_not_the_path(tiny_server, tiny_file, tmp_path):
    def reported_with(*flags):
        with serving("-m", copy, *QUICK, "-np", 1, *flags) as server:
            return server.ask(COMP, STORY | {"max_tokens": 1})["system_fingerprint"]

    copy = shutil.copy(tiny_file, tmp_path / "copy.gguf")
    usual = tiny_server.ask(CHAT, FRUIT)["system_fingerprint"]
    assert reported_with() == usual
    assert len({usual, reported_with("--request-ctx", 40_000), reported_with("--kernels", "reference")}) == 3


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/extra/embeddings", "/embedding", "/embeddings"])
def test_a_chat_model_does_not_pass_for_an_embedder(recommending, route):
    answer = recommending.post(route, {"model": "nomic-embed-text", "input": "a", "pooling": "mean"})
    assert (answer.status, answer.json["error"]["type"]) == (501, "not_supported_error")
    assert "--embeddings" in answer.json["error"]["message"]


def test_an_embedder_without_a_head_does_not_pass_for_a_chat_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    weights = write_checkpoint(folder := tmp_path / "embedder")
    bare = {name.removeprefix("model."): weight for name, weight in weights.items() if name != "lm_head.weight"}
    write_safetensors(folder / "model.safetensors", bare, "F32")
    write_json(folder / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode_lasttoken": True})
    with serving("-m", folder, *QUICK) as server:
        own, last, mean = (
            server.ask("/v1/embeddings", {"input": "one two", "pooling": pooling})["data"]
            for pooling in (None, "last", "mean")
        )
        assert own == last != mean
        answer = server.post(CHAT, FRUIT)
        assert (answer.status, "only embeddings" in answer.json["error"]["message"]) == (400, True)


def test_the_files_sampling_settings_rank_below_flags_and_fields(recommending):
    defaults = recommending.get("/props").json["default_generation_settings"]["params"]
    assert [defaults[name] for name in ("temperature", "top_k", "top_p")] == [0.6, 1, 0.7]
    assert defaults["samplers"] == ["top_k", "temperature"]
    assert dict(defaults["logit_bias"]) == {50: False, 51: 1}

    hot = STORY | {"temperature": 5, "seed": 1}
    assert whole_text(recommending, COMP, hot) == whole_text(recommending, COMP, STORY)
    assert whole_text(recommending, COMP, hot | {"top_k": 100}) != whole_text(recommending, COMP, STORY)


def test_the_tool_use_template_renders_only_chats_that_offer_tools(recommending):
    assert recommending.ask("/apply-template", FRUIT)["prompt"].startswith("<|im_start|>user")
    assert recommending.ask("/apply-template", FRUIT | {"tools": [TOOL]})["prompt"].startswith("Tools at hand: [")


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"tokenizer.ggml.pre": None}, "--override-kv tokenizer.ggml.pre=str:NAME"),
        ({"general.sampling.sequence": "top_k;madeup"}, "general.sampling.sequence names the unknown sampler 'madeup'"),
    ],
)
def test_a_file_that_would_need_a_guess_does_not_start(tmp_path, metadata, words):
    with starting("-m", write_tiny_model(tmp_path / "m.gguf", metadata=metadata), *QUICK) as server:
        assert server.process.wait(60) == 1
        assert words in server.log
