"""The usual layer: attention, and then a gated feed-forward block or a mixture of experts."""

from dataclasses import replace

import numpy as np

from treadle.kernels.tensors import (
    EXPERT_ALIGNMENT,
    MAX_CONVOLUTION_TAPS,
    MAX_EXPERTS,
    MAX_EXPERTS_PER_TOKEN,
    MAX_HEAD_DIM,
    Activation,
    RoutingRule,
)
from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.expert_gating import SIGMOID_GATING
from treadle.workers.models.blocks.attention import Attention
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer, KvCache, LayerRope, Matrix, Norm, State, Vector
from treadle.workers.models.blocks.feed_forward import Experts, FeedForward, Router
from treadle.workers.models.blocks.projections import MixerOutput, OutputGate, Projection, ResidualProjection
from treadle.workers.models.blocks.recurrent import Convolution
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
    attended = Buffer("mixed", heads * head_dim)
    norm = layer.norm("attn_norm")
    gate = None
    if family.has_attention_gate:
        gate_matrix, matrices = _read_gated_qkv(layer, cache)
        bias = None
        gate_buffer = Buffer("output_gate", attended.width)
        gate = OutputGate(Projection(layer.residual, norm, (gate_matrix,), gate_buffer), "sigmoid")
    else:
        matrices, bias = read_qkv(layer, cache)
    has_qk_norms = layer.has("attn_q_norm") if family.has_qk_norms is None else family.has_qk_norms
    softcap = family.attention_softcap
    if softcap:  # An architecture with no default soft cap ignores the key.
        softcap = layer.keys.non_negative("attn_logit_softcapping", softcap)
    attention = Attention(
        qkv=Projection(layer.residual, norm, matrices, cache.qkv, bias),
        head_norms=(layer.norm("attn_q_norm", head_dim), layer.norm("attn_k_norm", head_dim)) if has_qk_norms else (),
        rope=cache.rope,
        cache=cache,
        attended=attended,
        scale=_attention_scale(layer, cache),
        softcap=softcap,
        sinks=layer.vector("attn_sinks.weight", heads) if family.has_attention_sinks else None,
    )
    post_norm = layer.norm("post_attention_norm") if family.has_post_norms else None
    return attention, MixerOutput(residual_projection(layer, "attn_output", attended, post_norm), gate=gate)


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
    ends_period = family.no_rope_period and (layer.layer + 1) % family.no_rope_period == 0
    if ends_period or (family.has_scale_keys and not keys.flag("rope.scaling.finetuned", True)):  # Granite's switch
        return LayerRope(layer.rope_dims, is_off=True)
    window_base = keys.non_negative("rope.freq_base_swa", family.sliding_window_rope_base)
    # Some files only repeat the model's base. Their windowed layers share its RoPE, with any scaling.
    repeats_base = window_base == keys.non_negative("rope.freq_base", DEFAULT_ROPE_BASE)
    has_own_base = bool(family.sliding_window_rope_base) or not repeats_base
    if window_base and has_own_base and window_tokens(layer):
        return LayerRope(layer.rope_dims, own_base=window_base)
    rope = LayerRope(layer.rope_dims, rounds_yarn_ramp=keys.file.flag(own_keys.ROUNDS_YARN_RAMP, True))
    if not family.has_query_temperature:
        return rope
    return replace(
        rope,
        amplitude_divisor_slope=keys.non_negative("rope.scaling.yarn_log_multiplier"),
        query_temperature=keys.non_negative("attention.temperature_scale"),
        query_temperature_tokens=layer.rope.orig_tokens,
    )


def read_qkv(layer: ModelReader, cache: KvCache) -> tuple[tuple[Matrix, ...], Vector | None]:
    """Read Q's, K's and V's matrices and biases. A file may have fused the three of either kind."""
    kv_size = cache.kv_heads * cache.head_dim
    apart = {"attn_q": cache.heads * cache.head_dim, "attn_k": kv_size, "attn_v": kv_size}
    fused = {"attn_qkv": sum(apart.values())}
    stored = fused if layer.has("attn_qkv") else apart
    matrices = tuple(layer.matrix(name, rows, layer.hidden_size) for name, rows in stored.items())
    return matrices, layer.bias(**stored) or layer.bias(**apart)


def _read_gated_qkv(layer: ModelReader, cache: KvCache) -> tuple[Matrix, tuple[Matrix, ...]]:
    """Read the gate's matrix, whose rows alternate with Q's by head, and then Q's, K's and V's."""
    kv_size = cache.kv_heads * cache.head_dim
    apart = {"attn_q": 2 * cache.heads * cache.head_dim, "attn_k": kv_size, "attn_v": kv_size}
    if layer.has("attn_qkv"):
        gated, *others = layer.matrix("attn_qkv", sum(apart.values()), layer.hidden_size).split(*apart.values())
    else:
        gated, *others = (layer.matrix(name, rows, layer.hidden_size) for name, rows in apart.items())
    queries, gate = gated.split(cache.head_dim, cache.head_dim)
    return gate, (queries, *others)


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
    scale = layer.scale("residual_scale")
    product = Buffer("product", layer.hidden_size) if post_norm or scale != 1 else None
    return ResidualProjection(x, matrix, layer.residual, bias, post_norm, scale, product)


def read_convolution(
    layer: ModelReader, name: str, taps_key: str, x: Buffer, out: Buffer, activation: Activation = "identity"
) -> Convolution:
    taps = layer.keys.integer(taps_key, minimum=2, maximum=MAX_CONVOLUTION_TAPS)
    weights = Vector((layer.floats(f"{name}.weight", x.width, taps).transposed(),))
    return Convolution(x, weights, State(layer.layer, "convolution", (taps - 1) * x.width), out, activation)


def read_feed_forward(layer: ModelReader) -> list[Block]:
    norm = layer.norm(layer.family.ffn_norm_name)
    if expert_count(layer) and layer.layer >= layer.keys.integer("leading_dense_block_count", default=0, minimum=0):
        if layer.family.has_post_norms:
            layer.refuse(f"experts are not supported in a {layer.keys.architecture} model")
        router = read_router(layer, norm)
        return [router, *_read_shared_expert(layer, router.expert_input), read_experts(layer, router)]
    post_norm = layer.norm("post_ffw_norm") if layer.family.has_post_norms else None
    return [read_dense(layer, layer.residual, norm, layer.keys.integer("feed_forward_length"), post_norm)]


def read_dense(
    layer: ModelReader, x: Buffer, norm: Norm | None, width: int, post_norm: Norm | None = None, suffix: str = ""
) -> FeedForward:
    """Read a feed-forward block of this `width`, whose tensors' names end in `suffix`."""
    gate_name, up_name = f"ffn_gate{suffix}", f"ffn_up{suffix}"
    if not layer.has(gate_name) and layer.shape_of(up_name)[:1] == (2 * width,):  # as in Phi-3
        gate, up = layer.matrix(up_name, 2 * width, layer.hidden_size).split(width, width)
        bias = layer.bias(**{up_name: 2 * width})
    else:
        gate, up = (layer.matrix(name, width, layer.hidden_size) for name in (gate_name, up_name))
        bias = layer.bias(**{gate_name: width, up_name: width})
    down = residual_projection(layer, f"ffn_down{suffix}", Buffer("intermediate", width), post_norm)
    return FeedForward(x, norm, gate, up, bias, layer.family.gating, down)


def _read_shared_expert(layer: ModelReader, x: Buffer) -> list[FeedForward]:
    """Read the expert that every token uses, if there is one. Files state its width in several ways, or not at all."""
    if not layer.has("ffn_down_shexp"):
        return []
    expert = read_dense(layer, x, None, layer.shape_of("ffn_down_shexp")[-1], suffix="_shexp")
    if not layer.has("ffn_gate_inp_shexp"):
        return [expert]
    row_shape = 1, layer.hidden_size
    stored_shape = row_shape if layer.shape_of("ffn_gate_inp_shexp") == row_shape else row_shape[1:]
    gate = Matrix(replace(layer.floats("ffn_gate_inp_shexp.weight", *stored_shape), shape=row_shape))
    gates = Projection(x, None, (gate,), Buffer("shared_expert_gate", 1))
    return [replace(expert, output_gate=OutputGate(gates, "sigmoid"))]


def expert_count(layer: ModelReader) -> int:
    return layer.keys.integer("expert_count", default=0, minimum=0, maximum=MAX_EXPERTS)


def read_router(layer: ModelReader, norm: Norm) -> Router:
    count = expert_count(layer)
    rule = _routing_rule(layer, count)
    expert_input = Buffer("expert_input", layer.hidden_size)
    matrix = layer.matrix("ffn_gate_inp", count, layer.hidden_size)
    return Router(
        residual=layer.residual,
        norm=norm,
        expert_input=expert_input,
        logits=Projection(
            expert_input, None, (matrix,), Buffer("router_logits", count), layer.bias(ffn_gate_inp=count)
        ),
        routing=Buffer("routing", 2 * rule.experts_per_token),
        rule=rule,
        choice_bias=layer.vector("exp_probs_b.bias", count) if layer.has("exp_probs_b", ".bias") else None,
    )


def _routing_rule(layer: ModelReader, count: int) -> RoutingRule:
    keys = layer.keys
    used = keys.integer("expert_used_count", maximum=min(count, MAX_EXPERTS_PER_TOKEN))
    groups = keys.integer("expert_group_count", default=1, minimum=0) or 1
    used_groups = keys.integer("expert_group_used_count", maximum=groups) if groups > 1 else 1
    if count % groups or used > count // groups * used_groups:
        layer.refuse(f"cannot choose {used} of {count} experts from {used_groups} of {groups} groups")
    # Some files do not state it. Only the models that score by sigmoid have a bias for choosing.
    function = keys.integer("expert_gating_func", default=0, minimum=0, maximum=SIGMOID_GATING)
    is_sigmoid = function == SIGMOID_GATING or (not function and layer.has("exp_probs_b", ".bias"))
    return RoutingRule(
        experts_per_token=used,
        scoring="sigmoid" if is_sigmoid else "softmax",
        renormalises=keys.flag("expert_weights_norm", layer.family.renormalises_experts),
        scale=(keys.non_negative("expert_weights_scale") or 1.0) * layer.scale("residual_scale"),
        groups=groups,
        used_groups=used_groups,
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
        gate, up = layer.matrix("ffn_gate_up_exps", count, 2 * width, hidden_size, use="experts").split(width, width)
    else:
        gate = layer.matrix("ffn_gate_exps", count, width, hidden_size, use="experts")
        up = layer.matrix("ffn_up_exps", count, width, hidden_size, use="experts")
    down = layer.matrix("ffn_down_exps", count, hidden_size, width, use="experts")
    biases = None
    if layer.has("ffn_down_exps", ".bias"):
        biases = (
            layer.vector("ffn_gate_exps.bias", count, width),
            layer.vector("ffn_up_exps.bias", count, width),
            layer.vector("ffn_down_exps.bias", count, hidden_size),
        )
    return Experts(router.expert_input, router.routing, gate, up, down, biases, layer.family.gating, layer.residual)
