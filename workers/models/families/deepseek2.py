"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash, which have latent attention."""

from dataclasses import replace
from math import log

from treadle.kernels.tensors import LATENT_ALIGNMENT, MAX_HEAD_DIM
from treadle.workers.models.blocks.attention import LatentAttention
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer, KvCache, Matrix, Norm
from treadle.workers.models.blocks.projections import MixerOutput, Projection
from treadle.workers.models.families import standard
from treadle.workers.models.families.reader import ModelReader

LATENT_NORM_EPSILON = 1e-6  # The models were trained with this in their two inner norms, whatever the others have.


def read_layer(layer: ModelReader) -> list[Block]:
    attention = _read_attention(layer)
    output = MixerOutput(standard.residual_projection(layer, "attn_output", attention.values))
    return [attention, output, *standard.read_feed_forward(layer)]


def _read_attention(layer: ModelReader) -> LatentAttention:
    keys = layer.keys
    heads = keys.integer("attention.head_count")
    rotating = layer.rope_dims
    latent = keys.integer("attention.kv_lora_rank", maximum=MAX_HEAD_DIM - rotating)
    suffix = "_mla" if keys.has("attention.key_length_mla") else ""  # In early files the plain keys describe a head.
    query_dim = keys.integer(f"attention.key_length{suffix}", minimum=rotating + 1)
    value_dim = keys.integer(f"attention.value_length{suffix}")
    if any(size % LATENT_ALIGNMENT for size in (rotating, latent, value_dim)):
        layer.refuse(
            f"latent attention with sizes of {rotating}, {latent} and {value_dim} is not supported, "
            f"only multiples of {LATENT_ALIGNMENT}"
        )

    # Here YaRN's gain goes into the scale of all the scores, and RoPE's own amplitude is 1.
    log_multiplier = keys.non_negative("rope.scaling.yarn_log_multiplier")
    gain = 1 + log_multiplier * log(1 / layer.rope.freq_scale)
    rope = replace(standard.layer_rope(layer), amplitude_divisor_slope=1.0 if log_multiplier else 0.0)
    cache = KvCache(layer.layer, heads, kv_heads=1, head_dim=rotating + latent, rope=rope, is_latent=True)
    norm = layer.norm("attn_norm")
    compression = layer.matrix("attn_kv_a_mqa", latent + rotating, layer.hidden_size)
    key_stack, value_stack = _read_stacks(layer, heads, latent, query_dim - rotating, value_dim)
    return LatentAttention(
        queries=_read_queries(layer, norm, Buffer("queries", heads * query_dim)),
        compressed=Projection(layer.residual, norm, (compression,), Buffer("compressed", compression.rows)),
        latent_norm=replace(layer.norm("attn_kv_a_norm", latent), epsilon=LATENT_NORM_EPSILON),
        key_stack=key_stack,
        value_stack=value_stack,
        rope=rope,
        cache=cache,
        qkv=cache.qkv,
        attended=Buffer("attended_latents", heads * cache.head_dim),
        values=Buffer("mixed", heads * value_dim),
        scale=gain**2 / query_dim**0.5,
    )


def _read_queries(layer: ModelReader, norm: Norm, queries: Buffer) -> tuple[Projection, ...]:
    """Read Q's one matrix, or the two of low rank that stand for it."""
    if layer.has("attn_q"):
        return (Projection(layer.residual, norm, (layer.matrix("attn_q", queries.width, layer.hidden_size),), queries),)
    rank = layer.keys.integer("attention.q_lora_rank")
    low_rank = Buffer("low_rank_queries", rank)
    inner_norm = replace(layer.norm("attn_q_a_norm", rank), epsilon=LATENT_NORM_EPSILON)
    return (
        Projection(layer.residual, norm, (layer.matrix("attn_q_a", rank, layer.hidden_size),), low_rank),
        Projection(low_rank, inner_norm, (layer.matrix("attn_q_b", queries.width, rank),), queries),
    )


def _read_stacks(layer: ModelReader, heads: int, latent: int, plain: int, value_dim: int) -> tuple[Matrix, Matrix]:
    """Read the matrices that take each head into the latent space, and out of it."""
    if not layer.has("attn_kv_b"):
        return (
            layer.matrix("attn_k_b", heads, latent, plain, use="heads"),
            layer.matrix("attn_v_b", heads, value_dim, latent, use="heads"),
        )
    # Early files have the one matrix that expands a latent into each head's key and value.
    keys, values = layer.matrix("attn_kv_b", heads * (plain + value_dim), latent).split(plain, value_dim)
    return (
        Matrix(replace(keys.tensor, shape=(heads, plain, latent)).transposed(), "heads"),
        Matrix(replace(values.tensor, shape=(heads, value_dim, latent)), "heads"),
    )
