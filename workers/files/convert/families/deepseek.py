"""DeepSeek V2 and V3, and GLM's mixtures of experts. They route alike, and all but `glm4moe` have latent attention."""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.config import HfConfig, read_positive, read_size
from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight
from treadle.workers.files.gguf.expert_gating import SIGMOID_GATING, SOFTMAX_GATING


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    keys = _routing_keys(checkpoint)
    return keys | _latent_keys(checkpoint.config) if _has_latent_attention(checkpoint) else keys


def _has_latent_attention(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type.architecture == "deepseek2"


def _routing_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    is_v2 = "topk_method" in checkpoint.model_type.defaults
    if is_v2 and config["topk_method"] not in ("greedy", "group_limited_greedy"):
        raise ValueError("topk_method should be greedy or group_limited_greedy")
    has_groups = not is_v2 or config["topk_method"] != "greedy"
    return {
        "leading_dense_block_count": _dense_layers(config, checkpoint.keys["block_count"]),
        "expert_shared_count": read_size(config, "n_shared_experts", limit=4096),
        "expert_gating_func": SOFTMAX_GATING if is_v2 else SIGMOID_GATING,
        "expert_weights_norm": bool(config.get("norm_topk_prob")),
        "expert_weights_scale": read_positive(config, "routed_scaling_factor"),
        "expert_group_count": read_size(config, "n_group") if has_groups else 1,
        "expert_group_used_count": read_size(config, "topk_group") if has_groups else 1,
    }


def _dense_layers(config: HfConfig, num_layers: int) -> int:
    if "mlp_layer_types" not in config:
        return read_size(config, "first_k_dense_replace", default=1, minimum=0)
    count: int = config["mlp_layer_types"].count("dense")
    if config["mlp_layer_types"] != ["dense"] * count + ["sparse"] * (num_layers - count):
        raise ValueError(f"mlp_layer_types should be dense and then sparse, for each of {num_layers} layers")
    return count


def _latent_keys(config: HfConfig) -> dict[str, Any]:
    """The plain lengths describe the cache, and the `_mla` lengths a head."""
    latent, rotating = read_size(config, "kv_lora_rank"), read_size(config, "qk_rope_head_dim", limit=4096)
    keys = {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotating,
        "attention.value_length": latent,
        "attention.key_length_mla": read_size(config, "qk_nope_head_dim") + rotating,
        "attention.value_length_mla": read_size(config, "v_head_dim"),
        "rope.dimension_count": rotating,
    }
    if "q_lora_rank" in config:
        keys["attention.q_lora_rank"] = read_size(config, "q_lora_rank")
    return keys


def unused_weights(checkpoint: Checkpoint) -> list[str]:
    """The layers after the last only draft."""
    drafting = read_size(checkpoint.config, "num_nextn_predict_layers", default=1, limit=64, minimum=0)
    return [f"model.layers.{checkpoint.keys['block_count'] + layer}." for layer in range(drafting)]


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    keys = checkpoint.keys
    yield from (
        _latent_tensors(checkpoint) if _has_latent_attention(checkpoint) else standard.attention_tensors(checkpoint)
    )
    yield from standard.feed_forward_tensors(checkpoint, layer)
    if standard.has_experts(checkpoint, layer):
        shared_width = keys["expert_shared_count"] * keys["expert_feed_forward_length"]
        yield from standard.gated_block_tensors("_shexp", "mlp.shared_experts", shared_width, checkpoint.hidden_size)
        if keys["expert_gating_func"] == SIGMOID_GATING:
            yield TensorMapping("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (keys["expert_count"],))


def _latent_tensors(checkpoint: Checkpoint) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    heads, latent = keys["attention.head_count"], keys["attention.kv_lora_rank"]
    query_dim, value_dim = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
    plain = query_dim - keys["rope.dimension_count"]

    yield checkpoint.norm("attn_norm", "input_layernorm")
    if rank := keys.get("attention.q_lora_rank"):
        yield weight("attn_q_a", "self_attn.q_a_proj", rank, hidden_size)
        yield checkpoint.norm("attn_q_a_norm", "self_attn.q_a_layernorm", rank)
        yield weight("attn_q_b", "self_attn.q_b_proj", heads * query_dim, rank)
    else:
        yield weight("attn_q", "self_attn.q_proj", heads * query_dim, hidden_size)
    yield weight("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", keys["attention.key_length"], hidden_size)
    yield checkpoint.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", latent)
    # One matrix expands a latent into each head's key and value. The key's part is used the other way round, on Q.
    parts = {
        "attn_k_b": ((latent, plain), lambda rows: rows.reshape(heads, -1, latent)[:, :plain].swapaxes(1, 2)),
        "attn_v_b": ((value_dim, latent), lambda rows: rows.reshape(heads, -1, latent)[:, plain:]),
    }
    stored_shape = heads * (plain + value_dim), latent
    for name, (shape, transform) in parts.items():
        yield weight(name, "self_attn.kv_b_proj", heads, *shape, transform=transform, stored_shape=stored_shape)
    yield weight("attn_output", "self_attn.o_proj", hidden_size, heads * value_dim)
