"""Gemma 4."""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.config import HfConfig, read_layer_types, read_positive, read_size
from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config, usual = checkpoint.config, checkpoint.keys
    layers = range(usual["block_count"])
    has_window = read_layer_types(config, "sliding_attention", [(layer + 1) % 6 != 0 for layer in layers])
    has_window[-1] = False  # as transformers has it
    if config.get("use_bidirectional_attention") == "all":
        raise ValueError("use_bidirectional_attention = 'all' is not supported")
    window_head_dim, window_kv_heads = usual["attention.key_length"], usual["attention.head_count_kv"]
    head_dim, kv_heads = _global_heads(config, has_window, window_head_dim, window_kv_heads)
    shared_layers = read_size(config, "num_kv_shared_layers", limit=len(layers) - 1, minimum=0)
    is_wide = [bool(config.get("use_double_wide_mlp")) and layer >= len(layers) - shared_layers for layer in layers]
    keys: dict[str, Any] = {
        "feed_forward_length": [usual["feed_forward_length"] * (2 if wide else 1) for wide in is_wide],
        "embedding_length_per_layer_input": read_size(config, "hidden_size_per_layer_input", default=0, minimum=0),
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": shared_layers,
        "attention.head_count_kv": [window_kv_heads if window else kv_heads for window in has_window],
        **dict.fromkeys(["attention.key_length", "attention.value_length"], head_dim),
        **dict.fromkeys(
            ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], window_head_dim
        ),
    }
    if "final_logit_softcapping" in config:
        keys["final_logit_softcapping"] = read_positive(config, "final_logit_softcapping")
    if config.get("enable_moe_block"):
        keys["expert_count"] = read_size(config, "num_experts", limit=4096)
        keys["expert_used_count"] = read_size(config, "top_k_experts", limit=keys["expert_count"])
        keys["expert_feed_forward_length"] = read_size(config, "moe_intermediate_size")
    return keys


def _global_heads(config: HfConfig, has_window: list[bool], head_dim: int, kv_heads: int) -> tuple[int, int]:
    """The head size and the KV heads of the layers with full attention, given those of the others."""
    if "per_layer_config" not in config:
        if config.get("attention_k_eq_v"):
            kv_heads = read_size(config, "num_global_key_value_heads", default=kv_heads)
        return read_size(config, "global_head_dim", limit=4096), kv_heads
    # transformers 5 saves them for each such layer.
    stated = {int(layer): settings for layer, settings in config["per_layer_config"].items()}
    last = stated.get(len(has_window) - 1, {})
    are_alike = all(stated.get(layer, {}) == ({} if window else last) for layer, window in enumerate(has_window))
    if not are_alike or not last.keys() <= {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config may give only one head_dim and num_key_value_heads, to every full layer")
    return read_size(last, "head_dim", head_dim, limit=4096), read_size(last, "num_key_value_heads", kv_heads)


def model_tensors(checkpoint: Checkpoint) -> Iterator[TensorMapping]:
    keys = checkpoint.keys
    if size := keys["embedding_length_per_layer_input"]:
        width = keys["block_count"] * size
        yield weight("per_layer_token_embd", "model.embed_tokens_per_layer", keys["vocab_size"], width)
        yield weight("per_layer_model_proj", "model.per_layer_model_projection", width, checkpoint.hidden_size)
        yield checkpoint.norm("per_layer_proj_norm", "model.per_layer_projection_norm", size)


def unused_weights(checkpoint: Checkpoint) -> list[str]:
    """The layers that share a KV cache may still have the weights for one of their own."""
    layers = checkpoint.keys["block_count"]
    sharing = range(layers - checkpoint.keys["attention.shared_kv_layers"], layers)
    return [f"model.layers.{layer}.self_attn.{name}." for layer in sharing for name in ("k_proj", "v_proj", "k_norm")]


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    yield from _attention_tensors(checkpoint, layer)
    yield checkpoint.norm("ffn_norm", "pre_feedforward_layernorm")
    yield checkpoint.norm("post_ffw_norm", "post_feedforward_layernorm")
    yield from standard.gated_block_tensors("", "mlp", keys["feed_forward_length"][layer], hidden_size)
    if "expert_count" in keys:
        yield checkpoint.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
        yield checkpoint.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
        yield checkpoint.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")
        yield standard.router_tensor(checkpoint, "router.proj")
        yield TensorMapping("ffn_gate_inp.scale", "router.scale", (hidden_size,))
        experts, width = keys["expert_count"], keys["expert_feed_forward_length"]
        yield TensorMapping("ffn_gate_up_exps.weight", "experts.{}.gate_up_proj", (experts, 2 * width, hidden_size))
        yield TensorMapping("ffn_down_exps.weight", "experts.{}.down_proj", (experts, hidden_size, width))
        yield TensorMapping("ffn_down_exps.scale", "router.per_expert_scale", (experts,))
    if size := keys["embedding_length_per_layer_input"]:
        yield weight("inp_gate", "per_layer_input_gate", size, hidden_size)
        yield weight("proj", "per_layer_projection", hidden_size, size)
        yield checkpoint.norm("post_norm", "post_per_layer_input_norm")
    yield TensorMapping("layer_output_scale.weight", "layer_scalar", (1,))


def _attention_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    has_window = keys["attention.sliding_window_pattern"][layer]
    head_dim = keys["attention.key_length_swa" if has_window else "attention.key_length"]
    q_size = keys["attention.head_count"] * head_dim
    kv_size = keys["attention.head_count_kv"][layer] * head_dim
    yield checkpoint.norm("attn_norm", "input_layernorm")
    yield weight("attn_q", "self_attn.q_proj", q_size, hidden_size)
    yield checkpoint.norm("attn_q_norm", "self_attn.q_norm", head_dim)
    if layer < keys["block_count"] - keys["attention.shared_kv_layers"]:
        yield weight("attn_k", "self_attn.k_proj", kv_size, hidden_size)
        yield checkpoint.norm("attn_k_norm", "self_attn.k_norm", head_dim)
        if has_window or not checkpoint.config.get("attention_k_eq_v"):
            yield weight("attn_v", "self_attn.v_proj", kv_size, hidden_size)
    yield weight("attn_output", "self_attn.o_proj", hidden_size, q_size)
    yield checkpoint.norm("post_attention_norm", "post_attention_layernorm")
