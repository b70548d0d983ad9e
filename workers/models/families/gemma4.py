"""Gemma 4: two kinds of attention, shared KV caches, per-layer embeddings, and experts beside a dense block."""

from dataclasses import dataclass, replace

from treadle.kernels.tensors import MAX_HEAD_DIM
from treadle.workers.models.blocks.attention import Attention, SharedAttention
from treadle.workers.models.blocks.block import Block, LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, KvCache, Norm, Scalar
from treadle.workers.models.blocks.ends import Embedding
from treadle.workers.models.blocks.feed_forward import FeedForward
from treadle.workers.models.blocks.projections import MixerOutput, Projection, ResidualProjection
from treadle.workers.models.families import standard
from treadle.workers.models.families.reader import ModelReader

ATTENTION_SCALE = 1.0  # The norms of Q and K have it in their weights.


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddings:
    """Gives each token a vector for each layer: its row of a table, plus a projection of its ordinary embedding."""

    lookup: Embedding
    projection: Projection
    norm: Norm  # of each layer's part of the projection

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.projection.x,)

    def run(self, device: LoadedDevice) -> None:
        self.lookup.run(device)
        self.projection.run(device)
        total, projected = (device[buffer].heads(self.norm.width) for buffer in (self.lookup.out, self.projection.out))
        device.backend.normalize(total, projected, device[self.norm], add=True)


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """Adds to the residual a layer's own embedding, gated."""

    embeddings: Buffer  # [layers * gate.out.width]
    layer: int
    gate: Projection
    output: ResidualProjection

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.output.residual, self.embeddings

    def run(self, device: LoadedDevice) -> None:
        self.gate.run(device)
        gates = device[self.gate.out].columns()
        own_embedding = device[self.embeddings].columns(self.layer * gates.width, gates.width)
        device.backend.combine(gates, gates, "write", "gelu")
        device.backend.combine(gates, own_embedding, "multiply")
        self.output.run(device)


@dataclass(frozen=True, slots=True)
class DenseBesideExperts:
    """residual += post_norm(dense_norm(a dense block's output) + routed_norm(the experts' output))"""

    dense: FeedForward  # whose `down` has the post-norm and the buffer for the sum
    dense_norm: Norm
    routed: Buffer
    routed_norm: Norm

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return *self.dense.inputs, self.routed

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        down = self.dense.down
        assert down.product and down.post_norm
        total = device[down.product]
        self.dense.run_gated_half(device)
        bias = device.bias_for(down.x, None, [down.matrix], down.bias)
        backend.project(total, device[down.x], [device[down.matrix]], bias=bias)
        backend.normalize(total.columns(), total.columns(), device[self.dense_norm])
        backend.normalize(total.columns(), device[self.routed].columns(), device[self.routed_norm], add=True)
        backend.normalize(device[down.residual].columns(), total.columns(), device[down.post_norm], add=True)


@dataclass(frozen=True, slots=True)
class ScaleResidual:
    """Multiplies the whole residual by a number."""

    residual: Buffer
    factor: Scalar

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        residual = device[self.residual].columns()
        device.backend.combine(residual, residual, "write", factor=device[self.factor])


def read_layer(layer: ModelReader) -> list[Block]:
    embedding_size = layer.keys.integer("embedding_length_per_layer_input", default=0, minimum=0)
    attention = _read_attention(layer)
    post_norm = layer.norm("post_attention_norm")
    output = MixerOutput(standard.residual_projection(layer, "attn_output", attention.attended, post_norm))
    blocks: list[Block] = [attention, output, *_read_feed_forward(layer)]
    if embedding_size:
        blocks.append(_read_per_layer_input(layer, embedding_size))
        if layer.layer == 0:
            blocks.insert(0, _read_per_layer_embeddings(replace(layer, prefix=""), embedding_size))
    if layer.has("layer_output_scale"):
        blocks.append(ScaleResidual(layer.residual, Scalar(layer.floats("layer_output_scale.weight", 1))))
    return blocks


def _read_attention(layer: ModelReader) -> Attention | SharedAttention:
    cache = _declare_cache(_cache_owner(layer))
    norm = layer.norm("attn_norm")
    query_norm = layer.norm("attn_q_norm", cache.head_dim)
    attended = Buffer("mixed", cache.heads * cache.head_dim)
    if cache.layer != layer.layer:
        layer.ignore("attn_k", "attn_v", "attn_k_norm")
        if layer.has("attn_qkv"):
            matrix, _ = layer.matrix("attn_qkv", cache.qkv.width, layer.hidden_size).split(
                attended.width, cache.qkv.width - attended.width
            )
        else:
            matrix = layer.matrix("attn_q", attended.width, layer.hidden_size)
        queries = Projection(layer.residual, norm, (matrix,), Buffer("queries", attended.width))
        return SharedAttention(queries, query_norm, cache.rope, cache, attended, ATTENTION_SCALE)

    if layer.has("attn_v") or layer.has("attn_qkv"):
        matrices, bias = standard.read_qkv(layer, cache)
    else:  # V starts as K does, before K's norm and RoPE.
        key_matrix = layer.matrix("attn_k", cache.kv_heads * cache.head_dim, layer.hidden_size)
        matrices, bias = (layer.matrix("attn_q", attended.width, layer.hidden_size), key_matrix, key_matrix), None
    head_norms = query_norm, layer.norm("attn_k_norm", cache.head_dim), Norm(None, cache.head_dim, layer.norm_epsilon)
    qkv = Projection(layer.residual, norm, matrices, cache.qkv, bias)
    return Attention(qkv, head_norms, cache.rope, cache, attended, ATTENTION_SCALE)


def _cache_owner(layer: ModelReader) -> ModelReader:
    """Return the layer whose cache this one reads: itself, or the last layer of its own kind that stores any."""
    shared_layers = layer.keys.integer("attention.shared_kv_layers", default=0, minimum=0, maximum=layer.num_layers - 1)
    storing_layers = layer.num_layers - shared_layers
    if layer.layer < storing_layers:
        return layer
    for owner in map(layer.for_layer, reversed(range(storing_layers))):
        if standard.window_tokens(owner) == standard.window_tokens(layer):
            return owner
    return layer.refuse(f"layer {layer.layer} is to share the KV cache of an earlier one, and none is of its kind")


def _declare_cache(layer: ModelReader) -> KvCache:
    keys = layer.keys
    rope = standard.layer_rope(layer)
    if not standard.window_tokens(layer):
        return standard.declare_cache(layer, keys.integer("attention.key_length", maximum=MAX_HEAD_DIM), rope)
    head_dim = keys.integer("attention.key_length_swa", maximum=MAX_HEAD_DIM)
    rope = replace(rope, dims=keys.integer("rope.dimension_count_swa", default=head_dim))
    if not rope.own_base:
        layer.refuse(f"{keys.full_name('rope.freq_base_swa')} is 0, but must be above 0")
    return standard.declare_cache(layer, head_dim, rope)


def _read_feed_forward(layer: ModelReader) -> list[Block]:
    width = layer.keys.integer("feed_forward_length")
    dense = standard.read_dense(layer, layer.residual, layer.norm("ffn_norm"), width, layer.norm("post_ffw_norm"))
    if not layer.has("ffn_gate_inp"):
        return [dense]
    hidden_size = layer.hidden_size
    router = standard.read_router(layer, layer.norm("pre_ffw_norm_2"))
    router_scale = layer.floats("ffn_gate_inp.scale", hidden_size)
    router_norm = Norm(router_scale, hidden_size, layer.norm_epsilon, factor=hidden_size**-0.5)
    router = replace(
        router,
        logits=replace(router.logits, x=layer.residual, norm=router_norm),
        expert_scales=layer.vector("ffn_down_exps.scale", router.logits.out.width),
    )
    experts = replace(standard.read_experts(layer, router), out=Buffer("routed", hidden_size), adds=False)
    total = DenseBesideExperts(dense, layer.norm("post_ffw_norm_1"), experts.out, layer.norm("post_ffw_norm_2"))
    return [router, experts, total]


def _embeddings_buffer(model: ModelReader, embedding_size: int) -> Buffer:
    return Buffer("per_layer_embeddings", model.num_layers * embedding_size)


def _read_per_layer_embeddings(model: ModelReader, embedding_size: int) -> PerLayerEmbeddings:
    """The model's constants are folded in: both terms are divided by √2, and the projection by √hidden_size."""
    embeddings = _embeddings_buffer(model, embedding_size)
    vocab_size = model.shape_of("token_embd")[0]
    table = model.matrix("per_layer_token_embd", vocab_size, embeddings.width, use="lookup")
    matrix = model.matrix("per_layer_model_proj", embeddings.width, model.hidden_size)
    norm = model.norm("per_layer_proj_norm", embedding_size)
    return PerLayerEmbeddings(
        lookup=Embedding(table, embeddings, scale=(embedding_size / 2) ** 0.5),
        projection=Projection(model.residual, None, (matrix,), Buffer("per_layer_projection", embeddings.width)),
        norm=replace(norm, epsilon=norm.epsilon * model.hidden_size, factor=0.5**0.5),
    )


def _read_per_layer_input(layer: ModelReader, embedding_size: int) -> PerLayerInput:
    gates = Buffer("per_layer_gates", embedding_size)
    return PerLayerInput(
        embeddings=_embeddings_buffer(layer, embedding_size),
        layer=layer.layer,
        gate=Projection(layer.residual, None, (layer.matrix("inp_gate", embedding_size, layer.hidden_size),), gates),
        output=standard.residual_projection(layer, "proj", gates, layer.norm("post_norm")),
    )
