"""Converts a checkpoint's config.json to GGUF's keys.

Each function raises KeyError for a setting that is missing, and ValueError for one that it cannot convert.
"""

import json
from collections.abc import Mapping
from typing import Any

from treadle.workers.files.convert.model_types import HfModelType

HfConfig = Mapping[str, Any]  # config.json, or an object within it

MAX_CONTEXT_TOKENS = 2**32 - 1


def text_config(full_config: HfConfig, model_type: HfModelType) -> HfConfig:
    """The language model's settings, with the defaults filled in and without nulls."""
    nested = full_config.get("text_config") if model_type.is_multimodal else None
    stated = dict(nested or full_config)
    if "tie_word_embeddings" in full_config:  # Multimodal checkpoints state it at either level.
        stated["tie_word_embeddings"] = full_config["tie_word_embeddings"] or stated.get("tie_word_embeddings", False)
    if full_config.get("is_causal") is False:
        stated["is_causal"] = False
    filled = {**model_type.defaults, **stated}
    config = {key: value for key, value in filled.items() if value is not None and key not in model_type.ignored}
    _check_implied_settings(config, model_type)
    return config


def model_keys(config: HfConfig, model_type: HfModelType) -> dict[str, Any]:
    """The architecture's GGUF keys, except for RoPE's, named without the architecture's prefix."""
    hidden_size = read_size(config, "hidden_size")
    num_heads = read_size(config, "num_attention_heads")
    num_layers = read_size(config, "num_hidden_layers", limit=4096)
    head_dim = read_size(config, "head_dim", default=hidden_size // num_heads, limit=4096)
    keys: dict[str, Any] = {
        "context_length": read_size(config, "max_position_embeddings", default=2048, limit=MAX_CONTEXT_TOKENS),
        "embedding_length": hidden_size,
        "feed_forward_length": read_size(config, "intermediate_size", config.get("moe_intermediate_size")),
        "block_count": num_layers,
        "vocab_size": read_size(config, "vocab_size"),
        "attention.head_count": num_heads,
        "attention.head_count_kv": read_size(config, "num_key_value_heads", default=num_heads),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": read_positive(config, "rms_norm_eps", default=1e-6),
        **_sliding_window_keys(config, model_type, num_layers),
    }
    if model_type.has_experts:
        keys |= _expert_keys(config)
    if model_type.is_gemma:
        keys |= _gemma_keys(config, model_type)
    return keys


def read_size(config: HfConfig, key: str, default: int | None = None, limit: int = 1 << 22, minimum: int = 1) -> int:
    """A setting that is an integer from `minimum` to `limit`. Without a default, it is required."""
    value = config[key] if default is None else config.get(key, default)
    if type(value) is not int or not minimum <= value <= limit:
        raise ValueError(f"{key} should be an integer from {minimum} to {limit:,}")
    return value


def read_layer_types(config: HfConfig, special_type: str, default: list[bool]) -> list[bool]:
    """For each layer, whether `layer_types` gives it the `special_type` and not full attention."""
    if "layer_types" not in config:
        return default
    layer_types = config["layer_types"]
    if len(layer_types) != len(default) or not set(layer_types) <= {special_type, "full_attention"}:
        raise ValueError(f"layer_types should be {special_type} or full_attention for each of {len(default)} layers")
    return [layer_type == special_type for layer_type in layer_types]


def read_positive(config: HfConfig, key: str, default: float | None = None) -> float:
    """A setting that is a number above 0. Without a default, it is required."""
    value = config[key] if default is None else config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise ValueError(f"{key} should be a number above 0")
    return float(value)


def inexpressible_error(model_type: HfModelType, setting: str, alternative: str = "") -> ValueError:
    """The error for a setting that the architecture's GGUF files have no way to state."""
    message = f"a {model_type.architecture} GGUF file cannot express {setting}"
    return ValueError(f"{message}, {alternative}" if alternative else message)


def _check_implied_settings(config: HfConfig, model_type: HfModelType) -> None:
    """Refuse a setting that GGUF has no key for, unless it has the value that the architecture implies."""
    implied = {"mlp_bias": False, "is_causal": True, "per_layer_config": {}, **model_type.implied}
    if not model_type.is_gemma:
        implied["hidden_act"] = "silu"
    if not (model_type.biases or model_type.optional_biases):
        implied["attention_bias"] = False
    for key, value in implied.items():
        if key not in model_type.honoured and config.get(key, value) != value:
            raise inexpressible_error(model_type, f"{key} = {config[key]!r:.80}", f"only {json.dumps(value)}")
    # In spite of its name, this list is true for the layers that do have RoPE.
    for layer_number, has_rope in enumerate(config.get("no_rope_layers", ()), 1):
        implies_rope = layer_number % 4 != 0
        if bool(has_rope) != implies_rope:
            raise inexpressible_error(model_type, "these no_rope_layers", "only every fourth layer")


def _expert_keys(config: HfConfig) -> dict[str, Any]:
    name = next((name for name in ("n_routed_experts", "num_experts") if name in config), "num_local_experts")
    num_experts = read_size(config, name, limit=4096)
    keys = {
        "expert_count": num_experts,
        "expert_used_count": read_size(config, "num_experts_per_tok", limit=num_experts),
    }
    if "moe_intermediate_size" in config:
        keys["expert_feed_forward_length"] = read_size(config, "moe_intermediate_size")
    return keys


def _gemma_keys(config: HfConfig, model_type: HfModelType) -> dict[str, Any]:
    keys = {"attention.scale": read_positive(config, "query_pre_attn_scalar") ** -0.5}
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if key in config:
            keys[key] = read_positive(config, key)
        elif key in model_type.defaults:  # With the key left out, a GGUF reader would apply the default.
            raise inexpressible_error(model_type, f"{key} = null")
    return keys


def _sliding_window_keys(config: HfConfig, model_type: HfModelType, num_layers: int) -> dict[str, Any]:
    """The keys for the window's size and for which layers have it. The latter is left out if it is implied."""
    rule = model_type.sliding_window_layers
    if "sliding_window" not in config:
        if rule == "periodic":
            raise KeyError("sliding_window")
        return {}
    if rule == "none":
        if "sliding_attention" in config.get("layer_types", ()):
            raise inexpressible_error(model_type, "sliding_attention in layer_types")
        return {}
    if rule == "optional" and not config.get("use_sliding_window"):
        return {}

    keys: dict[str, Any] = {"attention.sliding_window": read_size(config, "sliding_window", limit=MAX_CONTEXT_TOKENS)}
    if rule == "all" and "layer_types" not in config:
        return keys
    is_windowed = _windowed_layers(config, model_type, num_layers)
    if rule == "periodic" and is_windowed == _periodic(model_type.defaults["sliding_window_pattern"], num_layers):
        return keys
    return keys | {"attention.sliding_window_pattern": is_windowed}


def _windowed_layers(config: HfConfig, model_type: HfModelType, num_layers: int) -> list[bool]:
    """For each layer, whether it has the sliding window."""
    if "layer_types" in config:
        return read_layer_types(config, "sliding_attention", [False] * num_layers)
    if model_type.sliding_window_layers == "periodic":
        return _periodic(read_size(config, "sliding_window_pattern"), num_layers)
    return [layer >= config["max_window_layers"] for layer in range(num_layers)]


def _periodic(period: int, num_layers: int) -> list[bool]:
    """For each layer, whether it has the window. All layers do, except the last of each period."""
    return [(layer + 1) % period != 0 for layer in range(num_layers)]
