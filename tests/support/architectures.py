"""A tiny random transformers model of each architecture, with its config.json written as published ones are."""

from pathlib import Path
from typing import Any

import numpy as np

from tests.support.checkpoints import write_json, write_safetensors, write_tokenizer
from treadle.workers.files.convert.converter import convert
from treadle.workers.files.convert.layout import read_layout

CONTEXT = 256
WINDOW = 24
TOKENS = np.random.default_rng(0).integers(3, 384, 200).tolist()

_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 390,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ORIGINAL = {"original_max_position_embeddings": 64}
_YARN = {"type": "yarn", "factor": 4.0, **_ORIGINAL}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_LONGROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.4, 1.6, 1.8, 2], "long_factor": [1.5, 2, 3, 5, 8, 13]}
_PHI3 = {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
_GEMMA2 = _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "embed_dim": 32, "out_hidden_size": 64}
_DELTA_NET = {
    "num_hidden_layers": 8,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.5},
}
_QWEN35 = _DELTA_NET | {"rope_parameters": _DELTA_NET["rope_parameters"] | {"mrope_section": [3, 3, 2]}}
_ONE_PERIOD = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN35_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN35_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 48}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 6.0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3},
    },
}
_GEMMA4_EDGE = _GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 390}
_GEMMA4_EDGE |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_EXPERTS |= {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
_MINISTRAL_ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, **_ORIGINAL, "llama_4_scaling_beta": 0.3}
_MINISTRAL = {"head_dim": 32, "rope_parameters": _MINISTRAL_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_ROUTING = {"num_hidden_layers": 3, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTING |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
_V3_ROUTING = _ROUTING | {"n_group": 2, "topk_group": 1, "norm_topk_prob": True, "scoring_func": "sigmoid"}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 48}
_LFM2 = {"num_hidden_layers": 6, "layer_types": ["conv", "conv", "full_attention"] * 2, "conv_L_cache": 3}
_LFM2 |= {"norm_eps": 1e-5, "rope_theta": 1e4}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 1.5}


def config(model_type: str, **settings: Any) -> dict[str, Any]:
    """Return the config.json of a tiny model."""
    return {"model_type": model_type, **_SMALL, **settings}


def with_towers(model_type: str, text_config: dict[str, Any], vision_config: dict[str, Any] | None) -> dict[str, Any]:
    """Return the config.json of a model that also takes images."""
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config}


CONFIGS = {
    "llama": config("llama", attention_bias=True, rope_theta=50000),
    "llama-biases": config("llama", mlp_bias=True),
    "llama-linear": config("llama", rope_scaling={"type": "linear", "factor": 4.0}),
    "llama-llama3": config("llama", rope_scaling=_LLAMA3, tie_word_embeddings=True),
    "mistral": config("mistral", head_dim=32, sliding_window=WINDOW),
    "mixtral": config("mixtral", num_local_experts=4),
    "qwen2": config("qwen2", rope_scaling=_YARN, sliding_window=8, use_sliding_window=False, max_window_layers=0),
    "qwen2-window": config("qwen2", sliding_window=WINDOW, use_sliding_window=True, max_window_layers=1),
    "qwen3": config("qwen3", head_dim=32, tie_word_embeddings=True, rope_scaling=_YARN | {"attention_factor": 1.3}),
    "qwen3-betas": config("qwen3", head_dim=32, rope_scaling=_YARN | {"beta_fast": 4, "beta_slow": 2}),
    "qwen3_moe": config(
        "qwen3_moe", head_dim=32, num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True
    ),
    "gemma2": config("gemma2", **_GEMMA2),
    "gemma2-scale": config("gemma2", **_GEMMA2 | {"query_pre_attn_scalar": 12}),
    "gemma3_text": config("gemma3_text", **_GEMMA, sliding_window_pattern=2, rope_local_base_freq=500.0),
    "gemma3": {
        "model_type": "gemma3",
        "text_config": config("gemma3_text", **_GEMMA3),
        "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "phi3": config("phi3", **_PHI3, **_ORIGINAL, sliding_window=WINDOW),
    "phi3-short": config("phi3", **_PHI3, original_max_position_embeddings=CONTEXT, max_position_embeddings=1024),
    "smollm3": config("smollm3", num_hidden_layers=5),
    "qwen2_vl": config("qwen2_vl", **_MROPE, vision_config=_QWEN_VISION, tie_word_embeddings=True),
    "qwen2_5_vl": config("qwen2_5_vl", **_MROPE, vision_config=_QWEN_VISION),
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": config("qwen3_vl_text", head_dim=32, rope_scaling=_INTERLEAVED),
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
        "tie_word_embeddings": True,
    },
    "qwen3_5_text": config("qwen3_5_text", **_QWEN35),
    "qwen3_5": with_towers("qwen3_5", config("qwen3_5_text", **_QWEN35 | _ONE_PERIOD), _QWEN35_VISION),
    "qwen3_5_moe_text": config("qwen3_5_moe_text", **_QWEN35, **_QWEN35_EXPERTS),
    "qwen3_5_moe": with_towers(
        "qwen3_5_moe", config("qwen3_5_moe_text", **_QWEN35 | _ONE_PERIOD, **_QWEN35_EXPERTS), _QWEN35_VISION
    ),
    "qwen3_next": config("qwen3_next", **_DELTA_NET, **_QWEN35_EXPERTS),
    "gemma4_text": config("gemma4_text", **_GEMMA4_EDGE),
    "gemma4": with_towers("gemma4", config("gemma4_text", **_GEMMA4_EXPERTS), None),
    "gemma4_unified_text": config("gemma4_unified_text", **_GEMMA4_LARGE),
    "gemma4_unified": with_towers("gemma4_unified", config("gemma4_unified_text", **_GEMMA4), None),
    "gpt_oss": config(
        "gpt_oss",
        num_hidden_layers=4,
        head_dim=32,
        sliding_window=WINDOW,
        num_local_experts=6,
        num_experts_per_tok=2,
        rope_theta=150000,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "truncate": False, **_ORIGINAL},
    ),
    "ministral3": config("ministral3", **_MINISTRAL),
    "mistral3": with_towers(
        "mistral3",
        config("ministral3", **_MINISTRAL),
        _VISION | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
    ),
    **{
        name: with_towers(
            name,
            config("llama", rope_theta=100000, rms_norm_eps=1e-5),
            _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        )
        for name in ("idefics3", "smolvlm")
    },
    "glm4_moe": config("glm4_moe", **_V3_ROUTING, head_dim=32, attention_bias=True, use_qk_norm=True),
    "deepseek_v2": config(
        "deepseek_v2",
        **_ROUTING,
        **_LATENT | {"q_lora_rank": None},
        rope_scaling=_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v3": config(
        "deepseek_v3", **_V3_ROUTING, **_LATENT, rope_scaling=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "glm4_moe_lite": config("glm4_moe_lite", **_V3_ROUTING | {"n_group": 1}, **_LATENT),
    "lfm2": config("lfm2", **_LFM2, block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.25, block_multiple_of=32),
    "lfm2_moe": config("lfm2_moe", **_LFM2, **_EXPERTS, num_dense_layers=1),
    "granite": config("granite", **_GRANITE),
    "granitemoe": config("granitemoe", **_GRANITE, num_local_experts=4, num_experts_per_tok=2),
    "granitemoeshared": config(
        "granitemoeshared", **_GRANITE, num_local_experts=4, num_experts_per_tok=2, shared_intermediate_size=48
    ),
    "granitemoehybrid": config(
        "granitemoehybrid",
        **_GRANITE,
        num_hidden_layers=2,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=96,
    ),
}


def write_random_model(folder: Path, settings: dict[str, Any]) -> Any:
    """Write a checkpoint under the published names, and return the model. No weight is near its neutral value."""
    import torch
    import transformers

    torch.set_num_threads(1)  # With tensors this small, more threads only wait for each other.
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", settings)
    auto_class = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    # Only eager attention has Gemma 2's cap.
    model = auto_class.from_config(transformers.AutoConfig.from_pretrained(folder), attn_implementation="eager").eval()
    rng = np.random.default_rng(0)
    # Some models add 1 to a norm's weights.
    norm_offset = 1 if settings["model_type"].startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) else 0
    saved_buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in model.state_dict()]
    for name, weight in (*model.named_parameters(), *saved_buffers):
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            values = rng.normal(0, 0.1, weight.shape)
        elif name.endswith(("bias", "sinks")):
            values = rng.normal(0, 0.5, weight.shape)
        elif name.endswith(("put_min", "put_max")):  # Gemma 4's clamps, which must be near enough to matter
            values = np.array(rng.uniform(1, 2) * (-1 if name.endswith("min") else 1))
        elif name.endswith("A_log"):  # so that some heads remember a few tokens, and others many
            values = rng.uniform(-4, 0, weight.shape)
        elif name.endswith("linear_attn.norm.weight"):
            values = rng.uniform(0.6, 1.4, weight.shape)
        elif name.endswith("q_norm.weight") and settings["model_type"].startswith("gemma4"):  # It has no other scale.
            values = rng.uniform(0.6, 1.4, weight.shape) / len(weight) ** 0.5
        elif weight.ndim == 1:
            values = rng.uniform(0.6, 1.4, weight.shape) - norm_offset
        else:
            gain = 2 if name.endswith(("embed_tokens.weight", "lm_head.weight", "mlp.gate.weight")) else 1
            values = rng.normal(0, gain / weight.shape[-1] ** 0.5, weight.shape)
        weight.data.copy_(torch.from_numpy(values))
    model.save_pretrained(folder)
    write_json(folder / "config.json", settings)
    write_tokenizer(folder)
    return model


def write_without_torch(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Write a random checkpoint, and return its weights.

    Their names and shapes are our converter's own, so they prove nothing about those.
    """
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", settings)
    write_tokenizer(folder)
    rng = np.random.default_rng(0)
    weights = {
        source: rng.standard_normal(tensor.source_shape, np.float32) / 8
        for tensor in read_layout(folder).tensors
        for source in tensor.sources
    }
    write_safetensors(folder / "model.safetensors", weights, "F32")
    return weights


def converted(folder: Path, quant: str = "F32") -> Path:
    """Convert the checkpoint in a folder, and return the GGUF file."""
    convert(folder, folder / "model.gguf", quant, lambda *_: None, "tiny")
    return folder / "model.gguf"
