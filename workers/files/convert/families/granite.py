"""Granite, which is Llama with four scales, and perhaps experts."""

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
    if "shared_intermediate_size" in checkpoint.model_type.defaults and config["shared_intermediate_size"]:
        keys["expert_shared_feed_forward_length"] = read_size(config, "shared_intermediate_size")
    return keys


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    hidden_size = checkpoint.hidden_size
    yield from standard.layer_tensors(checkpoint, layer)
    if width := checkpoint.keys.get("expert_shared_feed_forward_length"):
        source, fused = "shared_mlp.input_linear", (2 * width, hidden_size)
        yield weight(
            "ffn_gate_shexp", source, width, hidden_size, transform=lambda rows: rows[:width], stored_shape=fused
        )
        yield weight(
            "ffn_up_shexp", source, width, hidden_size, transform=lambda rows: rows[width:], stored_shape=fused
        )
        yield weight("ffn_down_shexp", "shared_mlp.output_linear", hidden_size, width)
