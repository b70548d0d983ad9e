import numpy as np
import pytest

from tests.support.buffers import filled
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.choose import open_backend
from treadle.workers.models.rope import RopeOptions, RopeSettings
from treadle.workers.models.rope_resolution import resolve_rope
from treadle.workers.models.rope_scaling import context_extensions, tokens_covered

PLAIN = RopeOptions(freq_base=1e5)
YARN = RopeOptions("yarn", 1e5, 0.25, 2048)
LINEAR = RopeOptions(freq_scale=0.25)


@pytest.mark.parametrize(
    ("flags", "declared", "wanted", "expected"),
    [
        (RopeOptions(), RopeOptions(), 0, ("none", 1e4, 1, 0, 8192)),
        (RopeOptions(), PLAIN, 0, ("none", 1e5, 1, 0, 8192)),
        (RopeOptions(freq_base=1e4), PLAIN, 0, ("none", 1e4, 1, 0, 8192)),
        (RopeOptions(freq_scale=0.5), PLAIN, 0, ("linear", 1e5, 0.5, 0, 16384)),
        (RopeOptions(freq_scale=0.5), RopeOptions("none"), 0, ("linear", 1e4, 0.5, 0, 16384)),
        (RopeOptions("yarn", None, 0.5, 8192), PLAIN, 0, ("yarn", 1e5, 0.5, 1, 16384)),
        (RopeOptions(), RopeOptions("yarn", 1e5, 0.5, 8192), 0, ("yarn", 1e5, 0.5, 1, 16384)),
        (RopeOptions(), YARN, 0, ("yarn", 1e5, 0.25, 1, 8192)),
        (RopeOptions(ext_factor=0), YARN, 0, ("yarn", 1e5, 0.25, 0, 8192)),
        (RopeOptions("none"), YARN, 0, ("none", 1e5, 1, 0, 2048)),
        (RopeOptions("linear"), YARN, 0, ("linear", 1e5, 0.25, 0, 8192)),
        (RopeOptions(), RopeOptions("none", None, 0.5), 0, ("none", 1e4, 1, 0, 8192)),
        (RopeOptions(), LINEAR, 0, ("linear", 1e4, 0.25, 0, 32768)),
        (RopeOptions(), LINEAR, 65536, ("linear", 1e4, 0.125, 0, 65536)),
        (RopeOptions("yarn"), PLAIN, 32768, ("yarn", 1e5, 0.25, 1, 32768)),
        (RopeOptions(), YARN, 16384, ("yarn", 1e5, 0.125, 1, 16384)),
        (RopeOptions(), RopeOptions(freq_base=5e5), 16384, ("none", 1_776_948, 1, 0, 16384)),
        (RopeOptions(freq_base=1e5), PLAIN, 16384, ("none", 1e5, 1, 0, 16384)),
    ],
)
def test_a_flag_comes_before_the_file_and_the_file_before_the_default(flags, declared, wanted, expected):
    got = resolve_rope(flags, declared, 8192, 128, wanted)
    assert (got.scaling, round(got.freq_base), got.freq_scale, got.ext_factor, got.context_tokens) == expected


def test_each_value_says_where_it_came_from_and_a_picked_one_says_why():
    mixed = resolve_rope(RopeOptions(beta_fast=16), YARN, 8192, 128)
    assert [mixed.sources[name] for name in ("beta_fast", "freq_base", "beta_slow")] == ["flag", "file", "default"]
    picked = resolve_rope(RopeOptions(), PLAIN, 8192, 128, 16384)
    assert (mixed.note, picked.sources["freq_base"]) == ("", "automatic")
    assert "gradient" in picked.note
    assert "may be incoherent" in resolve_rope(RopeOptions(freq_scale=0.5), PLAIN, 8192, 128, 32768).note


@pytest.mark.parametrize(
    ("base", "trained", "tokens", "published"),
    [(1e4, 4096, 8192, 26_784), (1e4, 4096, 16384, 71_738), (5e5, 8192, 16384, 1_776_948)],
)
def test_the_gradient_rule_gives_koboldcpps_published_values_and_runs_backwards(base, trained, tokens, published):
    [gradient] = (setting for setting in context_extensions(base, 128, trained, tokens) if setting.name == "gradient")
    assert gradient.freq_base == pytest.approx(published, abs=1)
    assert tokens_covered(base, trained, gradient.freq_base, 1) == tokens


def rotated(rope, heads, streams):
    backend, (rows, size) = open_backend("auto", 1), heads.shape
    batch = ForwardBatch(rows, 1, 16, 1)
    batch.add([0] * rows, 0, range(16), outputs=0)
    batch.mrope_positions[:] = *streams, streams[0]  # Where we have a fourth stream, transformers uses the first.
    qkv = filled(backend, np.tile(heads, 3), batch.rows)
    backend.rope_store(qkv, backend.cache(16, 1, size), rope, batch)
    return backend.read(qkv)[:, :size]


@pytest.mark.tier2
@pytest.mark.parametrize("kind", ["default", "linear", "yarn", "longrope", "multi", "interleaved"])
def test_the_rotation_agrees_with_transformers(kind):
    import torch
    from transformers import LlamaConfig, Qwen2VLTextConfig, Qwen3VLTextConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

    rng, sections = np.random.default_rng(0), [12, 10, 10]
    heads, streams, factors = (
        rng.standard_normal((200, 64), np.float32),
        rng.integers(0, 200, (3, 200)),
        rng.uniform(1, 4, 32),
    )
    stretched = {"factor": 4.0, "original_max_position_embeddings": 128}
    parameters, settings = {
        "linear": ({"factor": 4.0}, RopeSettings("linear", freq_scale=0.25)),
        "yarn": (stretched, RopeSettings("yarn", 1e4, 0.25, 128, ext_factor=1)),
        "longrope": (
            stretched | {"long_factor": list(factors), "short_factor": [1.0] * 32, "attention_factor": 1.1},
            RopeSettings(attn_factor=1.1),
        ),
    }.get(kind, ({}, RopeSettings()))
    x, sizes = (
        torch.tensor(heads)[None, None],
        {"hidden_size": 64, "num_attention_heads": 1, "head_dim": 64, "max_position_embeddings": 512},
    )
    if kind in ("multi", "interleaved"):
        config = (Qwen2VLTextConfig if kind == "multi" else Qwen3VLTextConfig)(
            **sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
        )
        embedding = qwen2.Qwen2VLRotaryEmbedding if kind == "multi" else Qwen3VLTextRotaryEmbedding
        cos, sin = embedding(config)(x, torch.tensor(streams)[:, None])
        if cos.ndim == 4:  # one for each stream, to be put together by section
            cos, sin = (
                torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)
                for table in (cos, sin)
            )
        rope = settings.build_rope(64, 200, kind, tuple(sections))
    else:
        config = LlamaConfig(**sizes, rope_parameters={"rope_type": kind, "rope_theta": 1e4, **parameters})
        cos, sin = LlamaRotaryEmbedding(config)(x, torch.arange(200)[None])
        rope = settings.build_rope(64, 200, "neox", factors=factors if kind == "longrope" else 1)
    np.testing.assert_allclose(rotated(rope, heads, streams), (x * cos + rotate_half(x) * sin)[0, 0], atol=1e-4)
