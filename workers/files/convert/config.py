"""A checkpoint's config.json as GGUF's keys. Each function raises KeyError or ValueError for what it cannot take."""

import json
from collections.abc import Mapping
from typing import Any

from treadle.workers.files.convert.model_types import ModelType

Config = Mapping[str, Any]

MAX_TOKENS = 2**32 - 1


def text_config(whole: Config, kind: ModelType) -> Config:
    """The language model's settings, with the defaults filled in and without nulls."""
    own = dict((kind.multimodal and whole.get("text_config")) or whole)
    if "tie_word_embeddings" in whole:  # Multimodal checkpoints state it at either level.
        own["tie_word_embeddings"] = whole["tie_word_embeddings"] or own.get("tie_word_embeddings", False)
    if whole.get("is_causal") is False:
        own["is_causal"] = False
    filled = {**kind.defaults, **own}
    config = {key: value for key, value in filled.items() if value is not None and key not in kind.ignored}

    implied = {"mlp_bias": False, "is_causal": True, "per_layer_config": {}, **kind.implied}
    if not kind.gemma:
        implied["hidden_act"] = "silu"
    if not (kind.biases or kind.optional_biases):
        implied["attention_bias"] = False
    for key, value in implied.items():
        if config.get(key, value) != value:
            raise inexpressible(kind, f"{key} = {config[key]!r:.80}", f"only {json.dumps(value)}")
    if any(bool(turns) != bool(layer % 4) for layer, turns in enumerate(config.get("no_rope_layers", ()), 1)):
        raise inexpressible(kind, "these no_rope_layers", "only every fourth layer")
    return config


def inexpressible(kind: ModelType, what: str, instead: str = "") -> ValueError:
    return ValueError(f"a {kind.architecture} GGUF file cannot express {what}" + f", {instead}" * bool(instead))


def model_keys(config: Config, kind: ModelType) -> dict[str, Any]:
    """All but RoPE's, without the architecture's prefix."""
    width, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    layers, head_size = size(config, "num_hidden_layers", limit=4096), size(config, "head_dim", width // heads, 4096)
    keys: dict[str, Any] = {
        "context_length": size(config, "max_position_embeddings", 2048, MAX_TOKENS),
        "embedding_length": width,
        "feed_forward_length": size(config, "intermediate_size"),
        "block_count": layers,
        "vocab_size": size(config, "vocab_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": size(config, "num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": positive(config, "rms_norm_eps", 1e-6),
        **_window_keys(config, kind, layers),
    }
    if kind.experts:
        count = size(config, "num_experts" if "num_experts" in config else "num_local_experts", limit=4096)
        keys |= {"expert_count": count, "expert_used_count": size(config, "num_experts_per_tok", limit=count)}
        if "moe_intermediate_size" in config:
            keys["expert_feed_forward_length"] = size(config, "moe_intermediate_size")
    if kind.gemma:
        keys["attention.scale"] = positive(config, "query_pre_attn_scalar") ** -0.5
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if key in config:
                keys[key] = positive(config, key)
            elif key in kind.defaults:  # Readers would apply the default.
                raise inexpressible(kind, f"{key} = null")
    return keys


def _window_keys(config: Config, kind: ModelType, layers: int) -> dict[str, Any]:
    if kind.windows == "none" and "sliding_window" in config and "sliding_attention" in config.get("layer_types", ()):
        raise inexpressible(kind, "sliding_attention in layer_types")
    is_off = kind.windows == "none" or (kind.windows == "switched" and not config.get("use_sliding_window"))
    if is_off or "sliding_window" not in config:
        if kind.windows == "periodic":
            raise KeyError("sliding_window")
        return {}
    keys: dict[str, Any] = {"attention.sliding_window": size(config, "sliding_window", limit=MAX_TOKENS)}
    if kind.windows == "all" and "layer_types" not in config:
        return keys
    if "layer_types" in config:
        types = config["layer_types"]
        if len(types) != layers or not set(types) <= {"sliding_attention", "full_attention"}:
            raise ValueError(f"layer_types should be sliding_attention or full_attention for each of {layers} layers")
        windowed = [each == "sliding_attention" for each in types]
    elif kind.windows == "periodic":
        windowed = _periodic(size(config, "sliding_window_pattern"), layers)
    else:
        windowed = [layer >= config["max_window_layers"] for layer in range(layers)]
    if kind.windows == "periodic" and windowed == _periodic(kind.defaults["sliding_window_pattern"], layers):
        return keys
    return keys | {"attention.sliding_window_pattern": windowed}


def _periodic(period: int, layers: int) -> list[bool]:
    return [bool((layer + 1) % period) for layer in range(layers)]


def size(config: Config, key: str, default: int | None = None, limit: int = 1 << 22) -> int:
    value = config[key] if default is None else config.get(key, default)
    if type(value) is not int or not 0 < value <= limit:
        raise ValueError(f"{key} should be an integer from 1 to {limit:,}")
    return value


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = config[key] if default is None else config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise ValueError(f"{key} should be a number above 0")
    return float(value)
