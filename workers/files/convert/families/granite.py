"""Granite, which is Llama with four scales, and perhaps experts.

Granite 4 is converted only if it has neither Mamba layers nor experts. Its "shared" block is then its only one.
"""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.config import read_positive, read_size
from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight

_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    keys: dict[str, Any] = {key: read_positive(config, setting, default=1.0) for key, setting in _SCALES.items()}
    if _is_granite_4(checkpoint):
        if set(config["layer_types"]) - {"attention", "full_attention"}:
            raise ValueError("layer_types should all be attention: Mamba layers are not supported")
        if config["num_local_experts"] or config.get("position_embedding_type") != "rope":
            raise ValueError("only a num_local_experts of 0 and a position_embedding_type of rope can be converted")
        keys["feed_forward_length"] = read_size(config, "shared_intermediate_size")
    elif "shared_intermediate_size" in checkpoint.model_type.defaults and config["shared_intermediate_size"]:
        keys["expert_shared_feed_forward_length"] = read_size(config, "shared_intermediate_size")
    return keys


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    if _is_granite_4(checkpoint):
        yield from standard.attention_tensors(checkpoint)
        yield checkpoint.norm("ffn_norm", "post_attention_layernorm")
        yield from _shared_block_tensors("", checkpoint.keys["feed_forward_length"], checkpoint.hidden_size)
        return
    yield from standard.layer_tensors(checkpoint, layer)
    if width := checkpoint.keys.get("expert_shared_feed_forward_length"):
        yield from _shared_block_tensors("_shexp", width, checkpoint.hidden_size)


def _is_granite_4(checkpoint: Checkpoint) -> bool:
    return "shared_intermediate_size" in checkpoint.model_type.defaults and not checkpoint.model_type.has_experts


def _shared_block_tensors(suffix: str, width: int, hidden_size: int) -> Iterator[TensorMapping]:
    source, shape, fused = "shared_mlp.input_linear", (width, hidden_size), (2 * width, hidden_size)
    yield weight(f"ffn_gate{suffix}", source, *shape, transform=lambda rows: rows[:width], stored_shape=fused)
    yield weight(f"ffn_up{suffix}", source, *shape, transform=lambda rows: rows[width:], stored_shape=fused)
    yield weight(f"ffn_down{suffix}", "shared_mlp.output_linear", hidden_size, width)
