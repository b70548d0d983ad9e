"""The encoders: BERT, with RoBERTa and XLM-RoBERTa, and Nomic BERT, which has RoPE and a gated feed-forward block."""

from dataclasses import replace

from treadle.kernels.tensors import MAX_HEAD_DIM
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer, LayerRope, Matrix, Table
from treadle.workers.models.blocks.encoder import (
    AddEmbeddings,
    DenseLayer,
    NormalizeResidual,
    UngatedFeedForward,
    UnpagedAttention,
)
from treadle.workers.models.blocks.ends import Embedding, GatherOutputs
from treadle.workers.models.blocks.feed_forward import FeedForward
from treadle.workers.models.blocks.projections import Projection, ResidualProjection
from treadle.workers.models.families.reader import ModelReader

SCORE = Buffer("score", 1, holds_outputs=True)  # a cross-encoder's logit for each input


def pooled_buffer(hidden_size: int) -> Buffer:
    """The final state of one row of each input: its first, or its last."""
    return Buffer("pooled", hidden_size, holds_outputs=True)


def read_layers(reader: ModelReader, vocab_size: int) -> list[list[Block]]:
    """Return each layer's blocks. The first layer also has the embeddings, and the last any rank head."""
    layers = [_read_layer(reader.for_layer(layer)) for layer in range(reader.num_layers)]
    layers[0][:0] = _read_embeddings(reader, vocab_size)
    layers[-1].append(GatherOutputs((reader.residual,), (pooled_buffer(reader.hidden_size),)))
    layers[-1] += _read_rank_head(reader)
    return layers


def lost_pooler_notice(reader: ModelReader) -> str:
    """A warning for a BERT reranker from llama.cpp's converter, which drops half of its head. Others get none."""
    if reader.family.is_encoder and reader.has("cls.output") and not reader.has("cls"):
        return (
            "WARNING: this reranker's file has no cls tensor. If its converter dropped the checkpoint's pooler, "
            "as llama.cpp's does, the scores are wrong: serve the checkpoint instead"
        )
    return ""


def _read_embeddings(reader: ModelReader, vocab_size: int) -> list[Block]:
    hidden_size = reader.hidden_size
    token_types = positions = None
    if reader.has("token_types"):
        token_types = Table(_stacked_rows(reader, "token_types").tensor)
    if not reader.family.has_rope:
        positions = Table(reader.matrix("position_embd", reader.keys.integer("context_length"), hidden_size).tensor)
    return [
        Embedding(reader.matrix("token_embd", vocab_size, hidden_size, use="lookup"), reader.residual),
        AddEmbeddings(reader.residual, token_types, positions, Buffer("attended", hidden_size)),
        _layer_norm(reader, "token_embd_norm"),
    ]


def _read_layer(reader: ModelReader) -> list[Block]:
    return [
        _attention(reader),
        _layer_norm(reader, "attn_output_norm"),
        _feed_forward(reader),
        _layer_norm(reader, "layer_output_norm"),
    ]


def _attention(reader: ModelReader) -> UnpagedAttention:
    hidden_size = reader.hidden_size
    heads = reader.keys.integer("attention.head_count")
    head_dim, remainder = divmod(hidden_size, heads)
    if remainder or head_dim > MAX_HEAD_DIM:
        reader.refuse(f"a width of {hidden_size} does not make {heads} heads of at most {MAX_HEAD_DIM} values")
    if reader.family.has_rope and (reader.rope_dims % 2 or reader.rope_dims > head_dim):
        reader.refuse(f"RoPE cannot rotate {reader.rope_dims} of a head's {head_dim} values")
    if reader.has("attn_qkv"):
        rows_by_name = {"attn_qkv": 3 * hidden_size}
    else:
        rows_by_name = dict.fromkeys(("attn_q", "attn_k", "attn_v"), hidden_size)
    matrices = tuple(reader.matrix(name, rows, hidden_size) for name, rows in rows_by_name.items())
    return UnpagedAttention(
        qkv=Projection(reader.residual, None, matrices, Buffer("qkv", 3 * hidden_size), reader.bias(**rows_by_name)),
        head_dim=head_dim,
        rope=LayerRope(reader.rope_dims) if reader.family.has_rope else None,
        output=_residual_projection(reader, "attn_output", Buffer("attended", hidden_size)),
    )


def _feed_forward(reader: ModelReader) -> Block:
    inner_size = reader.keys.integer("feed_forward_length")
    inner = Buffer("inner", inner_size)
    up = reader.matrix("ffn_up", inner_size, reader.hidden_size)
    down = _residual_projection(reader, "ffn_down", inner)
    if not reader.family.has_gated_feed_forward:
        up_layer = DenseLayer(reader.residual, up, reader.bias(ffn_up=inner_size), inner, "exact_gelu")
        return UngatedFeedForward(up_layer, down)
    gate = reader.matrix("ffn_gate", inner_size, reader.hidden_size)
    bias = reader.bias(ffn_gate=inner_size, ffn_up=inner_size)
    return FeedForward(reader.residual, None, gate, up, bias, reader.family.gating, down)


def _read_rank_head(reader: ModelReader) -> list[Block]:
    """A cross-encoder's head, which takes the first row of each input to one logit. Other encoders have none."""
    if not reader.has("cls.output"):
        return []
    hidden_size = reader.hidden_size
    output = _stacked_rows(reader, "cls.output")
    if output.rows != 1:
        reader.refuse(f"a classifier with {output.rows} labels is not supported, only a reranker with one score")
    blocks: list[Block] = []
    x = pooled_buffer(hidden_size)
    if reader.has("cls"):
        dense = Buffer("dense", hidden_size, holds_outputs=True)
        matrix = reader.matrix("cls", hidden_size, hidden_size)
        blocks.append(DenseLayer(x, matrix, reader.bias(cls=hidden_size), dense, "tanh"))
        x = dense
    return [*blocks, DenseLayer(x, output, reader.bias(**{"cls.output": 1}), SCORE)]


def _stacked_rows(reader: ModelReader, name: str) -> Matrix:
    """A matrix [rows, hidden size] with any number of rows. Converters have stored a lone row as a vector."""
    shape = *reader.shape_of(name)[:-1][:1], reader.hidden_size
    tensor = reader.matrix(name, *shape).tensor
    return Matrix(replace(tensor, shape=tensor.matrix_shape))


def _residual_projection(reader: ModelReader, name: str, x: Buffer) -> ResidualProjection:
    matrix = reader.matrix(name, reader.hidden_size, x.width)
    return ResidualProjection(x, matrix, reader.residual, reader.bias(**{name: reader.hidden_size}))


def _layer_norm(reader: ModelReader, name: str) -> NormalizeResidual:
    weights, bias = (reader.vector(f"{name}.{part}", reader.hidden_size) for part in ("weight", "bias"))
    return NormalizeResidual(reader.residual, weights, bias, reader.norm_epsilon)
