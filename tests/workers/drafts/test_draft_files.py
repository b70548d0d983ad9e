"""Which files may draft for a model, and the memory that the planner counts for them."""

from dataclasses import replace

import pytest

from tests.support.architectures import converted
from tests.support.drafts import start_drafting, write_with_mtp_head
from tests.support.engines import run
from tests.support.models import tiny_vocabulary, write_tiny_model
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.sources.repo_files import choose_mtp_head
from treadle.workers.memory.planner import plan_memory, useful_ram_bytes
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

POOL_TOKENS = 4096


def configured(path, /, **options):
    config = WorkerConfig(str(path), slots=2, pool_tokens=POOL_TOKENS, drafts=DraftOptions(**options))
    return config, config.read_spec(open_gguf(path))


def footprint(config, spec):
    [run] = plan_memory(config, spec, []).runs
    return run.footprint


def test_a_draft_whose_tokens_mean_something_else_is_refused_by_name(tmp_path):
    model = write_tiny_model(tmp_path / "large.gguf")
    tokens, _ = tiny_vocabulary()
    swapped = [*tokens[:300], tokens[301], tokens[300], *tokens[302:]]
    draft = write_tiny_model(tmp_path / "small.gguf", metadata={"tokenizer.ggml.tokens": swapped})
    with pytest.raises(
        ModelError, match=r"small\.gguf cannot draft for large\.gguf, .* token 300 is '.+' in the draft"
    ):
        configured(model, path=str(draft))


@pytest.mark.parametrize(("model_size", "draft_size"), [(390, 518), (518, 390), (390, 519)])
def test_vocabularies_may_differ_by_128_tokens_either_way(tmp_path, model_size, draft_size):
    paths = []
    for size in (model_size, draft_size):
        write_with_mtp_head(tmp_path / str(size), "glm4_moe", vocab_size=size)
        paths.append(converted(tmp_path / str(size)))
    if draft_size == 519:
        with pytest.raises(ModelError, match="the draft has 519 tokens, and the model 390"):
            start_drafting(*paths, request_tokens=128)
        return
    engine = start_drafting(*paths, request_tokens=128)
    sampling = SamplingParams(
        temperature=2, seed=0, ignore_eos=True, repeat_penalty=1.1, logit_bias=((model_size - 1, 3),)
    )
    request = EngineRequest(0, (model_size - 1, 7), 60, sampling)
    [drafted] = run(engine, request)
    assert engine.drafted_tokens > 20
    engine.speculator.drafters = []
    assert run(engine, request)[0].tokens == drafted.tokens


@pytest.mark.parametrize(("cache_type", "value_bytes"), [("f16", 2), ("q8_0", 34 / 32)])
def test_the_plan_counts_a_draft_models_weights_and_cache(tmp_path, cache_type, value_bytes):
    model = write_tiny_model(tmp_path / "large.gguf")
    draft = write_tiny_model(tmp_path / "small.gguf", layers=3, width=128, heads=4, kv_heads=1)
    alone, both = configured(model), configured(model, path=str(draft), key_type=cache_type, value_type=cache_type)
    weight_bytes = sum(tensor.size_bytes for tensor in open_gguf(draft).tensors.values())
    cache_bytes = 3 * 2 * 32 * POOL_TOKENS * value_bytes
    assert footprint(*both).weight_bytes - footprint(*alone).weight_bytes == pytest.approx(weight_bytes, rel=0.02)
    assert footprint(*both).pool_bytes - footprint(*alone).pool_bytes == pytest.approx(cache_bytes, rel=0.07)
    assert useful_ram_bytes(*both) - useful_ram_bytes(*alone) > weight_bytes + cache_bytes

    config, spec = both
    problem = plan_memory(replace(config, total_ram_bytes=footprint(*alone).total_bytes), spec, []).problem
    assert "--no-speculation leaves out the draft model" in problem


def test_the_plan_counts_a_heads_own_weights_its_layer_of_cache_and_the_hidden_states(tmp_path):
    write_with_mtp_head(tmp_path, "glm4_moe")
    path = converted(tmp_path)
    alone, both = footprint(*configured(path, uses_own_head=False)), footprint(*configured(path))
    head_bytes = sum(tensor.size_bytes for name, tensor in open_gguf(path).tensors.items() if name.startswith("blk.3."))
    assert both.weight_bytes - alone.weight_bytes == pytest.approx(head_bytes, rel=0.02)
    assert both.pool_bytes - alone.pool_bytes == (2 * 2 * 32 + 64) * 2 * POOL_TOKENS


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf mtp-m-Q4_K_M.gguf mtp-n-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"),
        ("m-Q4_K_M-00001-of-00002.gguf", "MTP/mtp-m-Q8_0.gguf m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"),
        ("m.gguf", "mtp-m.gguf m.gguf", "mtp-m.gguf"),
        ("m-9B-Q8_0.gguf", "mtp-m-27B-Q8_0.gguf mtp-m-9B-Q8_0.gguf.part", None),
    ],
)
def test_a_head_is_found_by_its_models_name(model, names, expected):
    assert choose_mtp_head(model, names.split()) == expected
