"""The usual layer: attention, and then a gated feed-forward block or a mixture of experts."""

from dataclasses import replace

import numpy as np

from treadle.kernels.tensors import EXPERT_ALIGNMENT, MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, MAX_HEAD_DIM, RoutingRule
from treadle.workers.models.blocks.attention import Attention
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer, KvCache, LayerRope, Matrix, Norm, Vector
from treadle.workers.models.blocks.feed_forward import Experts, FeedForward, Router
from treadle.workers.models.blocks.projections import MixerOutput, Projection, ResidualProjection
from treadle.workers.models.families.architecture import EVERY_LAYER
from treadle.workers.models.families.reader import ModelReader
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS

DEFAULT_ROPE_BASE = 10_000.0


def read_layer(layer: ModelReader) -> list[Block]:
    return [*read_attention(layer), *read_feed_forward(layer)]


def read_attention(layer: ModelReader) -> tuple[Attention, MixerOutput]:
    family = layer.family
    heads = layer.keys.integer("attention.head_count")
    head_dim = layer.keys.integer("attention.key_length", default=layer.hidden_size // heads, maximum=MAX_HEAD_DIM)
    cache = declare_cache(layer, head_dim, layer_rope(layer))
    norm = layer.norm("attn_norm")
    matrices, bias = _read_qkv(layer, cache)
    head_norms = (
        (layer.norm("attn_q_norm", head_dim), layer.norm("attn_k_norm", head_dim)) if family.has_qk_norms else ()
    )
    softcap = family.attention_softcap
    if softcap:  # An architecture with no default soft cap ignores the key.
        softcap = layer.keys.non_negative("attn_logit_softcapping", softcap)
    attention = Attention(
        qkv=Projection(layer.residual, norm, matrices, cache.qkv, bias),
        head_norms=head_norms,
        rope=cache.rope,
        cache=cache,
        attended=Buffer("mixed", heads * head_dim),
        scale=_attention_scale(layer, cache),
        softcap=softcap,
    )
    post_norm = layer.norm("post_attention_norm") if family.has_post_norms else None
    return attention, MixerOutput(residual_projection(layer, "attn_output", attention.attended, post_norm))


def declare_cache(layer: ModelReader, head_dim: int, rope: LayerRope) -> KvCache:
    heads = layer.keys.integer("attention.head_count")
    kv_heads = layer.keys.integer("attention.head_count_kv", default=heads)
    if heads % kv_heads:
        layer.refuse(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    if rope.dims % 2:
        layer.refuse(f"RoPE turns pairs, but is to cover {rope.dims} values")
    if rope.dims > head_dim:
        layer.refuse(f"RoPE is to cover {rope.dims} values of a head of {head_dim}")
    return KvCache(layer.layer, heads, kv_heads, head_dim, rope, window_tokens(layer))


def window_tokens(layer: ModelReader) -> int:
    """Return how many positions a layer attends to, or 0 for all. A file's pattern is a period, or a flag for each."""
    family, keys = layer.family, layer.keys
    pattern_name = "attention.sliding_window_pattern"
    if family.sliding_window_period is None and not keys.has(pattern_name):
        return 0
    window = keys.integer("attention.sliding_window", default=family.sliding_window_tokens, minimum=0, maximum=2**63)
    if isinstance(keys.file.metadata.get(keys.full_name(pattern_name)), np.ndarray):
        has_window = keys.layer_flag(pattern_name)
    else:
        period = keys.integer(pattern_name, default=family.sliding_window_period, minimum=0)
        has_window = period == EVERY_LAYER or (layer.layer + 1) % period != 0
    return min(window, MAX_CONTEXT_TOKENS) if has_window else 0


def layer_rope(layer: ModelReader) -> LayerRope:
    family, keys = layer.family, layer.keys
    if family.no_rope_period and (layer.layer + 1) % family.no_rope_period == 0:
        return LayerRope(layer.rope_dims, is_off=True)
    window_base = keys.non_negative("rope.freq_base_swa", family.sliding_window_rope_base)
    has_own_base = family.sliding_window_rope_base or window_base != keys.non_negative(
        "rope.freq_base", DEFAULT_ROPE_BASE
    )
    if window_base and has_own_base and window_tokens(layer):
        return LayerRope(layer.rope_dims, own_base=window_base)
    return LayerRope(layer.rope_dims)


def _read_qkv(layer: ModelReader, cache: KvCache) -> tuple[tuple[Matrix, ...], Vector | None]:
    """Read Q's, K's and V's matrices and biases. A file may have fused the three of either kind."""
    kv_size = cache.kv_heads * cache.head_dim
    apart = {"attn_q": cache.heads * cache.head_dim, "attn_k": kv_size, "attn_v": kv_size}
    fused = {"attn_qkv": sum(apart.values())}
    stored = fused if layer.has("attn_qkv") else apart
    matrices = tuple(layer.matrix(name, rows, layer.hidden_size) for name, rows in stored.items())
    return matrices, layer.bias(**stored) or layer.bias(**apart)


def _attention_scale(layer: ModelReader, cache: KvCache) -> float:
    if scale := layer.keys.non_negative("attention.scale"):
        return scale
    if layer.num_layers == layer.family.hidden_size_scale_layers:
        return float((layer.hidden_size / cache.heads) ** -0.5)
    return float(cache.head_dim**-0.5)


def residual_projection(layer: ModelReader, name: str, x: Buffer, post_norm: Norm | None = None) -> ResidualProjection:
    """Read the matrix that takes `x` back to the residual, with its bias."""
    matrix = layer.matrix(name, layer.hidden_size, x.width)
    bias = layer.bias(**{name: layer.hidden_size})
    product = Buffer("product", layer.hidden_size) if post_norm else None
    return ResidualProjection(x, matrix, layer.residual, bias, post_norm, product=product)


def read_feed_forward(layer: ModelReader) -> list[Block]:
    norm = layer.norm("ffn_norm")
    if expert_count(layer):
        if layer.family.has_post_norms:
            layer.refuse(f"experts are not supported in a {layer.keys.architecture} model")
        router = read_router(layer, norm)
        return [router, read_experts(layer, router)]
    post_norm = layer.norm("post_ffw_norm") if layer.family.has_post_norms else None
    return [read_dense(layer, layer.residual, norm, layer.keys.integer("feed_forward_length"), post_norm)]


def read_dense(
    layer: ModelReader, x: Buffer, norm: Norm | None, width: int, post_norm: Norm | None = None, suffix: str = ""
) -> FeedForward:
    """Read a feed-forward block of this `width`, whose tensors' names end in `suffix`."""
    gate_name, up_name = f"ffn_gate{suffix}", f"ffn_up{suffix}"
    if not layer.has(gate_name) and layer.shape_of(up_name)[:1] == (2 * width,):  # as in Phi-3
        gate, up = _halves(layer.matrix(up_name, 2 * width, layer.hidden_size))
        bias = layer.bias(**{up_name: 2 * width})
    else:
        gate, up = (layer.matrix(name, width, layer.hidden_size) for name in (gate_name, up_name))
        bias = layer.bias(**{gate_name: width, up_name: width})
    down = residual_projection(layer, f"ffn_down{suffix}", Buffer("intermediate", width), post_norm)
    return FeedForward(x, norm, gate, up, bias, layer.family.gating, down)


def _halves(fused: Matrix) -> tuple[Matrix, Matrix]:
    """Split a matrix, or each in a stack, into its first rows and its last."""
    rows = fused.tensor.shape[-2]
    first, second = (fused.tensor.take_rows(start, rows // 2, period=rows) for start in (0, rows // 2))
    return replace(fused, tensor=first), replace(fused, tensor=second)


def expert_count(layer: ModelReader) -> int:
    return layer.keys.integer("expert_count", default=0, minimum=0, maximum=MAX_EXPERTS)


def read_router(layer: ModelReader, norm: Norm) -> Router:
    keys = layer.keys
    count = expert_count(layer)
    used = keys.integer("expert_used_count", maximum=min(count, MAX_EXPERTS_PER_TOKEN))
    expert_input = Buffer("expert_input", layer.hidden_size)
    matrix = layer.matrix("ffn_gate_inp", count, layer.hidden_size)
    return Router(
        residual=layer.residual,
        norm=norm,
        expert_input=expert_input,
        logits=Projection(expert_input, None, (matrix,), Buffer("router_logits", count)),
        routing=Buffer("routing", 2 * used),
        rule=RoutingRule(used, scale=keys.non_negative("expert_weights_scale") or 1.0),
    )


def read_experts(layer: ModelReader, router: Router) -> Experts:
    keys = layer.keys
    count = expert_count(layer)
    hidden_size = layer.hidden_size
    width = keys.integer(
        "expert_feed_forward_length" if keys.has("expert_feed_forward_length") else "feed_forward_length"
    )
    if hidden_size % EXPERT_ALIGNMENT or width % EXPERT_ALIGNMENT:
        layer.refuse(f"experts of {width} by {hidden_size} are not supported, only multiples of {EXPERT_ALIGNMENT}")
    if layer.has("ffn_gate_up_exps"):
        gate, up = _halves(layer.matrix("ffn_gate_up_exps", count, 2 * width, hidden_size, use="experts"))
    else:
        gate = layer.matrix("ffn_gate_exps", count, width, hidden_size, use="experts")
        up = layer.matrix("ffn_up_exps", count, width, hidden_size, use="experts")
    down = layer.matrix("ffn_down_exps", count, hidden_size, width, use="experts")
    return Experts(router.expert_input, router.routing, gate, up, down, None, layer.family.gating, layer.residual)
