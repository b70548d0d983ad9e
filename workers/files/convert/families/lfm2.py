"""LFM2. Its model types rename most of its weights to Llama's."""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.config import HfConfig, read_layer_types, read_positive, read_size
from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight
from treadle.workers.files.gguf.expert_gating import SIGMOID_GATING


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    layers = range(checkpoint.keys["block_count"])
    is_convolution = read_layer_types(
        config, "conv", [layer not in config.get("full_attn_idxs", layers) for layer in layers]
    )
    kv_heads = checkpoint.keys["attention.head_count_kv"]
    keys: dict[str, Any] = {
        "attention.head_count_kv": [0 if convolution else kv_heads for convolution in is_convolution],
        "attention.layer_norm_rms_epsilon": read_positive(config, "norm_eps"),
        "shortconv.l_cache": read_size(config, "conv_L_cache"),
    }
    if not checkpoint.model_type.has_experts:
        return keys | {"feed_forward_length": _feed_forward_width(config)}
    return keys | {
        "leading_dense_block_count": read_size(config, "num_dense_layers", minimum=0),
        "expert_gating_func": SIGMOID_GATING,
    }


def _feed_forward_width(config: HfConfig) -> int:
    width = read_size(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in config:
        return width
    multiple = read_size(config, "block_multiple_of")
    return -(-int(read_positive(config, "block_ffn_dim_multiplier") * width) // multiple) * multiple


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    if keys["attention.head_count_kv"][layer]:
        yield from standard.attention_tensors(checkpoint)
    else:
        yield checkpoint.norm("attn_norm", "input_layernorm")
        yield weight("shortconv.in_proj", "conv.in_proj", 3 * hidden_size, hidden_size)
        yield standard.convolution_tensor("shortconv.conv", "conv.conv", hidden_size, keys["shortconv.l_cache"])
        yield weight("shortconv.out_proj", "conv.out_proj", hidden_size, hidden_size)
    yield from standard.feed_forward_tensors(checkpoint, layer)
    if standard.has_experts(checkpoint, layer):
        yield TensorMapping("exp_probs_b.bias", "mlp.expert_bias", (keys["expert_count"],))
