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


def config(model_type: str, **settings: Any) -> dict[str, Any]:
    """Return the config.json of a tiny model."""
    return {"model_type": model_type, **_SMALL, **settings}


CONFIGS = {
    "llama": config("llama", attention_bias=True, rope_theta=50000),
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
}


def write_random_model(folder: Path, settings: dict[str, Any]) -> Any:
    """Write a checkpoint under the published names, and return the model. No weight is near its neutral value."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", settings)
    auto_class = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    # Only eager attention has Gemma 2's cap.
    model = auto_class.from_config(transformers.AutoConfig.from_pretrained(folder), attn_implementation="eager").eval()
    rng = np.random.default_rng(0)
    norm_offset = 1 if settings["model_type"].startswith("gemma") else 0  # Gemma adds 1 to a norm's weights.
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            values = rng.normal(0, 0.5, weight.shape)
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
        source: rng.standard_normal(tensor.shape[-2:], np.float32) / 8
        for tensor in read_layout(folder).tensors
        for source in tensor.sources
    }
    write_safetensors(folder / "model.safetensors", weights, "F32")
    return weights


def converted(folder: Path, quant: str = "F32") -> Path:
    """Convert the checkpoint in a folder, and return the GGUF file."""
    convert(folder, folder / "model.gguf", quant, lambda *_: None, "tiny")
    return folder / "model.gguf"
