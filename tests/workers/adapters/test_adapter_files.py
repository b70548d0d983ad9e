"""What is read from adapters' files, and what is refused."""

import json

import numpy as np
import pytest

from tests.support.adapters import (
    Harness,
    packed_adapter,
    random_pairs,
    save_random_peft,
    write_gguf_adapter,
    write_merged_model,
    write_peft_adapter,
)
from tests.support.architectures import CONFIGS, converted, write_random_model, write_without_torch
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from tests.workers.adapters.test_adapted_engine import PROMPT, prompt_logprobs, scoring
from treadle.workers.protocol.errors import ModelError

Q = "model.layers.0.self_attn.q_proj"
Q_PAIR = {f"{Q}.lora_A.weight": np.ones((4, 64)), f"{Q}.lora_B.weight": np.ones((64, 4))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("lora") / "base.gguf")


def pair_on(module, rows=64, columns=64, rank=4):
    return {f"{module}.lora_A.weight": np.ones((rank, columns)), f"{module}.lora_B.weight": np.ones((rows, rank))}


@pytest.mark.parametrize(
    ("weights", "settings", "words"),
    [
        (Q_PAIR, {"use_dora": True}, "DoRA"),
        (Q_PAIR, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (Q_PAIR, {"bias": "all"}, "trains biases"),
        (Q_PAIR, {"peft_type": "IA3"}, "'IA3'"),
        (Q_PAIR, {"init_lora_weights": "pissa_niter_4"}, "changed the base weights"),
        (Q_PAIR, {"lora_alpha": "8"}, "lora_alpha should be a number"),
        (Q_PAIR, {"lora_alpha": float("nan")}, "lora_alpha should be a number"),
        (Q_PAIR, {"alpha_pattern": {"(": 1}}, "not a pattern"),
        (Q_PAIR | {f"{Q}.lora_magnitude_vector": np.ones(64)}, {}, "lora_magnitude_vector"),
        (Q_PAIR | {"model.embed_tokens.base_layer.weight": np.ones((9999, 64))}, {}, "added tokens"),
        (Q_PAIR | {f"{Q}.lora_B.weight": np.full((64, 4), np.inf)}, {}, "not finite"),
        ({f"{Q}.lora_A.weight": np.ones((4, 64))}, {}, "needs both"),
        (pair_on(Q, columns=32), {}, r"q_proj' has A of shape \(4, 32\).*64 by 64"),
        (pair_on(Q, rank=513), {}, "rank 513"),
        (pair_on("model.layers.2.self_attn.q_proj"), {}, "no module 'model.layers.2"),
        (pair_on("model.layers.0.mlp.experts.1.up_proj"), {}, "adapters on experts"),
        ({}, {}, "changes none"),
    ],
)
def test_a_peft_adapter_that_cannot_be_served_is_refused_by_name(model, tmp_path, weights, settings, words):
    with pytest.raises(ModelError, match=words):
        packed_adapter(model, write_peft_adapter(tmp_path / "peft", weights, **settings))


def test_a_pickle_is_refused_unread(model, tmp_path):
    folder = write_peft_adapter(tmp_path / "peft", Q_PAIR)
    pickle = (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    for path in (folder, pickle):
        with pytest.raises(ModelError, match="pickle"):
            packed_adapter(model, path)


def test_a_gguf_adapter_that_cannot_be_served_is_refused_by_name(model, tmp_path):
    [pair] = random_pairs(model, 0, names=["blk.0.attn_q.weight"]).values()
    cases = {
        "architecture 'qwen2'": ({"blk.0.attn_q.weight": pair}, {"architecture": "qwen2"}),
        "activated LoRA": ({"blk.0.attn_q.weight": pair}, {"adapter.alora.invocation_tokens": [1]}),
        "needs both": ({"blk.0.attn_q.weight": (pair[0], None)}, {}),
        "do not fit": ({"blk.0.attn_k.weight": pair}, {}),
        "no matrix for 'blk.9": ({"blk.9.attn_q.weight": pair}, {}),
        "not a matrix": ({"blk.0.attn_norm.weight": pair}, {}),
        "adapters on experts": ({"blk.0.ffn_up_exps.weight": pair}, {}),
    }
    for words, (pairs, options) in cases.items():
        with pytest.raises(ModelError, match=words):
            packed_adapter(model, write_gguf_adapter(tmp_path / "a.gguf", pairs, **options))
    with pytest.raises(ModelError, match="not a LoRA adapter"):
        packed_adapter(model, model)


def test_alpha_is_divided_by_each_pairs_own_rank(model, tmp_path):
    pairs = random_pairs(model, 0, rank=8)
    halved = {name: (a, b.astype(np.float32) / 2) for name, (a, b) in pairs.items()}
    with_alpha = packed_adapter(model, write_gguf_adapter(tmp_path / "a.gguf", pairs, alpha=4))
    assert with_alpha.digest == packed_adapter(model, write_gguf_adapter(tmp_path / "b.gguf", halved)).digest


def test_an_adapter_on_q_k_and_v_apart_serves_a_file_that_fuses_them(tmp_path):
    write_without_torch(tmp_path, CONFIGS["phi3"])
    base = converted(tmp_path)
    [(a, b)] = random_pairs(base, 0, names=["blk.0.attn_qkv.weight"], gain=2.0).values()
    cache = start_engine(base).model.spec.layers[0].cache
    q, k, v = np.split(b, np.cumsum([cache.heads, cache.kv_heads]) * cache.head_dim)
    apart = {"blk.0.attn_q.weight": (a, q), "blk.0.attn_v.weight": (-a, -v)}
    adapter = packed_adapter(base, write_gguf_adapter(tmp_path / "a.gguf", apart, architecture="phi3"))
    fused = {"blk.0.attn_qkv.weight": (a, np.concatenate([q, 0 * k, v]))}
    [expected] = run(start_engine(write_merged_model(tmp_path / "merged.gguf", base, (fused, 1.0))), scoring(1))
    adapted, plain = Harness(start_engine(base, adapter_bytes=1 << 20)).run(scoring(1, adapter), scoring(2))
    error, effect = (np.abs(prompt_logprobs(each) - prompt_logprobs(expected)).max() for each in (adapted, plain))
    assert error < effect / 50


PATTERNS = {"use_rslora": True, "rank_pattern": {"o_proj": 20}, "alpha_pattern": {r"layers\.1\.\w+\.(up|q)_proj": 3}}
FAMILIES = ["llama", "llama-llama3", "qwen3", "phi3", "gemma3", "qwen3_5_text", "qwen3_next", "gemma4_text", "lfm2"]


@pytest.mark.tier2
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*FAMILIES, "deepseek_v3", "granitemoehybrid", "gpt_oss"])
def test_adapters_that_peft_saved_give_pefts_logprobs(tmp_path, name):
    import torch

    base = write_random_model(tmp_path, CONFIGS[name])
    kinds = torch.nn.Linear, torch.nn.Embedding
    modules = [path for path, module in base.named_modules() if isinstance(module, kinds)]
    modules = [path for path in modules if not path.endswith(("kv_b_proj", "position_embedding"))]
    if name == "deepseek_v3":  # PEFT takes these names for the experts'.
        modules = [path for path in modules if ".mlp." not in path]
    tuned = save_random_peft(base, tmp_path / "peft", 0.1, r=4, lora_alpha=2, target_modules=modules, **PATTERNS)
    with torch.no_grad():
        logits = tuned(input_ids=torch.tensor([PROMPT])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()

    model = converted(tmp_path)
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["use_rslora"]
    adapter = packed_adapter(model, tmp_path / "peft")
    adapted, plain = Harness(start_engine(model, request_tokens=64, adapter_bytes=4 << 20)).run(
        scoring(1, adapter), scoring(2)
    )
    np.testing.assert_allclose(prompt_logprobs(adapted), expected, atol=0.02)
    assert np.abs(prompt_logprobs(plain) - expected).max() > 0.3
