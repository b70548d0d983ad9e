from dataclasses import replace

import pytest

from tests.support.models import write_tiny_model
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError


def spec_of(tmp_path, **options):
    return ModelSpec.from_file(open_gguf(write_tiny_model(tmp_path / "m.gguf", **options)))


def test_the_files_own_rope_base_and_sizes_are_used(tmp_path):
    spec = spec_of(tmp_path, quant="Q8_0", layers=3, metadata={"llama.rope.freq_base": 5e5, "llama.vocab_size": None})
    assert (spec.num_layers, spec.caches[2].kv_heads, spec.caches[2].head_dim) == (3, 2, 16)
    assert (spec.rope.freq_base, spec.quantisation, spec.vocab_size) == (5e5, "Q8_0", 384)


def test_a_size_may_be_listed_for_each_layer(tmp_path):
    sizes = {"attention.head_count": 4, "attention.head_count_kv": 2, "feed_forward_length": 128}
    listed = {f"llama.{name}": [size] * 2 for name, size in sizes.items()}
    assert spec_of(tmp_path, metadata=listed) == spec_of(tmp_path)


@pytest.mark.parametrize(("architecture", "context", "tokens"), [("gemma3", 131_072, 131_072), ("llama", 2048, 16_384)])
def test_gemma_3s_context_already_counts_its_rope_scale(tmp_path, architecture, context, tokens):
    scaling = {f"{architecture}.rope.scaling.type": "linear", f"{architecture}.rope.scaling.factor": 8.0}
    file = open_gguf(
        write_tiny_model(tmp_path / "m.gguf", architecture=architecture, context=context, metadata=scaling)
    )
    own, longer = ModelSpec.from_file(file), ModelSpec.from_file(file, request_tokens=2 * tokens)
    assert (own.context_tokens, own.rope.freq_scale) == (tokens, 1 / 8)
    assert (longer.context_tokens, longer.rope.freq_scale) == (2 * tokens, 1 / 16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba'"),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count"),
        ({"metadata": {"llama.block_count": 3}}, "blk.2.attn_norm.weight is missing"),
        ({"metadata": {"llama.block_count": 1}}, "blk.1.attn_norm.weight"),
        ({"metadata": {"llama.block_count": 2**31}}, "llama.block_count"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "3 KV heads"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 4]}}, r"blk.1.attn_k.weight has shape \(32, 64\)"),
        ({"metadata": {"llama.feed_forward_length": 96}}, r"ffn_gate.weight has shape \(128, 64\)"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, "dimension_count"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, "freq_base"),
        ({"metadata": {"llama.rope.scaling.type": "madeup"}}, "'madeup'"),
        ({"metadata": {"tokenizer.ggml.tokens": ["a", "b"]}}, "2 tokens"),
        ({"metadata": {"llama.expert_count": 4}}, "llama.expert_used_count"),
        ({"metadata": {"llama.expert_count": 4, "llama.expert_used_count": 5}}, "expert_used_count is 5"),
        ({"metadata": {"llama.expert_count": 4, "llama.expert_used_count": 2}}, "ffn_gate_inp.weight is missing"),
        ({"metadata": {"llama.attention.sliding_window": -1}}, "sliding_window is -1"),
        ({"metadata": {"llama.attention.sliding_window_pattern": [True]}}, "1 values for 2 layers"),
        ({"metadata": {"llama.attention.causal": False}}, "not causal"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_its_cause(tmp_path, options, cause):
    with pytest.raises(ModelError, match=f"m.gguf.*{cause}"):
        spec_of(tmp_path, **options)


def test_a_tensor_that_would_be_passed_over_is_refused(tmp_path):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf"))
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q\.surprise"):
        ModelSpec.from_file(
            replace(file, tensors={**file.tensors, "blk.0.attn_q.surprise": file.tensors["output_norm.weight"]})
        )
