"""Qwen 3.5 and Qwen3-Next."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.config import read_layer_types, read_size
from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    head_dim = read_size(config, "linear_key_head_dim", limit=4096)
    key_heads = read_size(config, "linear_num_key_heads", limit=4096)
    value_heads = read_size(config, "linear_num_value_heads", limit=4096)
    if config["linear_value_head_dim"] != head_dim or value_heads % key_heads:
        raise ValueError("linear_value_head_dim should be linear_key_head_dim, with a whole number of value heads each")
    interval = read_size(config, "full_attention_interval")
    usual = [(layer + 1) % interval != 0 for layer in range(checkpoint.keys["block_count"])]
    keys = {
        "ssm.conv_kernel": read_size(config, "linear_conv_kernel_dim"),
        "ssm.state_size": head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * head_dim,
        "full_attention_interval": interval,
        "attention.recurrent_layers": read_layer_types(config, "linear_attention", usual),
    }
    if checkpoint.model_type.has_experts:
        keys["expert_shared_feed_forward_length"] = read_size(config, "shared_expert_intermediate_size")
    return keys


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    hidden_size = checkpoint.hidden_size
    if checkpoint.keys["attention.recurrent_layers"][layer]:
        yield checkpoint.norm("attn_norm", "input_layernorm")
        yield from delta_net_tensors(checkpoint)
    else:
        yield from standard.attention_tensors(checkpoint, query_copies=2)
    yield from standard.feed_forward_tensors(checkpoint, layer)
    if width := checkpoint.keys.get("expert_shared_feed_forward_length"):
        yield from standard.gated_block_tensors("_shexp", "mlp.shared_expert", width, hidden_size)
        gate_options = {"transform": np.ravel, "stored_shape": (1, hidden_size)}
        yield weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", hidden_size, **gate_options)


def delta_net_tensors(checkpoint: Checkpoint) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    head_dim, key_heads, value_heads = keys["ssm.state_size"], keys["ssm.group_count"], keys["ssm.time_step_rank"]
    key_size, value_size = key_heads * head_dim, value_heads * head_dim
    channels = 2 * key_size + value_size
    is_next = checkpoint.model_type.architecture == "qwen3next"

    # A checkpoint has each key head's value heads together. Qwen 3.5's GGUF files have them in turn instead.
    heads = np.arange(value_heads)
    head_order = heads if is_next else heads.reshape(key_heads, -1).T.ravel()
    value_order = np.arange(value_size).reshape(value_heads, head_dim)[head_order].ravel()
    channel_order = np.concatenate([np.arange(2 * key_size), 2 * key_size + value_order])

    def rows_of(name: str, source: str, order: NDArray[Any], stored_rows: int = 0) -> TensorMapping:
        options = {"transform": lambda values: values[order], "stored_shape": (stored_rows or len(order), hidden_size)}
        return weight(name, f"linear_attn.{source}", len(order), hidden_size, **options)

    if is_next:  # One matrix has the rows of Q, K, V and the gate for each key head in turn.
        rows = np.arange(channels + value_size).reshape(key_heads, -1)
        q, k, v, gate = map(np.ravel, np.split(rows, np.cumsum([head_dim, head_dim, value_size // key_heads]), axis=1))
        yield rows_of("attn_qkv", "in_proj_qkvz", np.concatenate([q, k, v]), rows.size)
        yield rows_of("attn_gate", "in_proj_qkvz", gate, rows.size)
        yield weight("ssm_ba", "linear_attn.in_proj_ba", 2 * value_heads, hidden_size)
    else:
        yield rows_of("attn_qkv", "in_proj_qkv", channel_order)
        yield rows_of("attn_gate", "in_proj_z", value_order)
        yield rows_of("ssm_beta", "in_proj_b", head_order)
        yield rows_of("ssm_alpha", "in_proj_a", head_order)
    yield standard.convolution_tensor(
        "ssm_conv1d", "linear_attn.conv1d", channels, keys["ssm.conv_kernel"], channel_order
    )
    yield TensorMapping("ssm_a", "linear_attn.A_log", (value_heads,), transform=lambda logs: -np.exp(logs[head_order]))
    yield TensorMapping("ssm_dt.bias", "linear_attn.dt_bias", (value_heads,), transform=lambda bias: bias[head_order])
    yield weight("ssm_norm", "linear_attn.norm", head_dim)  # the one norm that is stored as it is
    yield weight(
        "ssm_out", "linear_attn.out_proj", hidden_size, value_size, transform=lambda rows: rows[:, value_order]
    )
