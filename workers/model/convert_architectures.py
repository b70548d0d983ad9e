"""What each architecture's transformers settings and weights are called in GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.errors import ModelError
from treadle.workers.model.checkpoint import CONFIG, read_settings


@dataclass(frozen=True, slots=True)
class Mapped:
    """One tensor of the GGUF file, and where it comes from."""

    name: str
    source: str
    shape: tuple[int, ...]
    # transformers rotates value i of a head with value i + half, and GGUF's llama rotates neighbours.
    # If not 0, rows are interleaved to match, in heads of this size.
    rotary_head_size: int = 0


@dataclass(frozen=True, slots=True)
class Layout:
    architecture: str
    vocabulary_size: int
    metadata: dict[str, Any]  # without the architecture's prefix
    tensors: list[Mapped]
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # tensors that come from the settings


def read_layout(folder: Path) -> Layout:
    """Needs only config.json, so that a model which cannot be converted is refused before its weights are fetched."""
    path = folder / CONFIG
    if not (config := read_settings(path)):
        raise ModelError(f"{folder} has no {CONFIG}: give a GGUF file, or a folder with a model in safetensors")
    kind = str(config.get("model_type"))
    if kind not in _ARCHITECTURES:
        raise ModelError(f"{path}: the model_type {kind!r} cannot be converted, only {', '.join(_ARCHITECTURES)}")
    if config.get("quantization_config"):
        raise ModelError(f"{path}: weights that are already quantised cannot be converted; use a GGUF copy")
    try:
        return _ARCHITECTURES[kind]({key: value for key, value in config.items() if value is not None})
    except KeyError as error:
        raise ModelError(f"{path} lacks the key {error.args[0]}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"{path}: {error}") from None


def _llama(config: Mapping[str, Any]) -> Layout:
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise ValueError(f"the hidden_act {activation!r} is not supported")
    width, inner = _size(config, "hidden_size"), _size(config, "intermediate_size")
    layers, tokens = _size(config, "num_hidden_layers", limit=4096), _size(config, "vocab_size")
    heads = _size(config, "num_attention_heads")
    kv_heads, head_size = _size(config, "num_key_value_heads", heads), _size(config, "head_dim", width // heads)
    rope, computed = _rope(config, head_size)
    metadata = {
        "context_length": _size(config, "max_position_embeddings", 2048, limit=2**32 - 1),
        "embedding_length": width,
        "feed_forward_length": inner,
        "block_count": layers,
        "vocab_size": tokens,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        **rope,
    }
    block = [
        Mapped("attn_norm", "input_layernorm", (width,)),
        Mapped("attn_q", "self_attn.q_proj", (heads * head_size, width), head_size),
        Mapped("attn_k", "self_attn.k_proj", (kv_heads * head_size, width), head_size),
        Mapped("attn_v", "self_attn.v_proj", (kv_heads * head_size, width)),
        Mapped("attn_output", "self_attn.o_proj", (width, heads * head_size)),
        Mapped("ffn_norm", "post_attention_layernorm", (width,)),
        Mapped("ffn_gate", "mlp.gate_proj", (inner, width)),
        Mapped("ffn_up", "mlp.up_proj", (inner, width)),
        Mapped("ffn_down", "mlp.down_proj", (width, inner)),
    ]
    biased = {"self_attn": config.get("attention_bias"), "mlp": config.get("mlp_bias")}
    tensors = [Mapped("token_embd.weight", "model.embed_tokens.weight", (tokens, width))]
    for layer in range(layers):
        for each in block:
            name, source = f"blk.{layer}.{each.name}", f"model.layers.{layer}.{each.source}"
            tensors.append(Mapped(f"{name}.weight", f"{source}.weight", each.shape, each.rotary_head_size))
            if biased.get(each.source.partition(".")[0]):
                tensors.append(Mapped(f"{name}.bias", f"{source}.bias", each.shape[:1], each.rotary_head_size))
    tensors.append(Mapped("output_norm.weight", "model.norm.weight", (width,)))
    if not config.get("tie_word_embeddings"):
        tensors.append(Mapped("output.weight", "lm_head.weight", (tokens, width)))
    return Layout("llama", tokens, metadata, tensors, computed)


def _rope(config: Mapping[str, Any], head_size: int) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # the second is transformers 5's name
    base = float(rope.get("rope_theta", config.get("rope_theta", 10000)))
    metadata: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": head_size}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    elif kind == "llama3":
        # Pairs that turn often within the trained context are left alone, and the slowest are slowed by the factor.
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * base ** (np.arange(0, head_size, 2) / head_size)
        )
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0.0, 1.0])
        return metadata, {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}
    elif kind not in ("default", "dynamic"):  # dynamic scaling does nothing within the stated context
        raise ValueError(f"the RoPE scaling {kind!r} cannot be converted, only linear and llama3")
    return metadata, {}


def _size(config: Mapping[str, Any], key: str, default: int | None = None, limit: int = 1 << 22) -> int:
    value = config[key] if default is None else config.get(key, default)
    if type(value) is not int or not 0 < value <= limit:
        raise ValueError(f"{key} should be an integer from 1 to {limit:,}")
    return value


_ARCHITECTURES: dict[str, Callable[[Mapping[str, Any]], Layout]] = {"llama": _llama}
