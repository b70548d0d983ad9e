"""LFM2, in which a layer that has no KV heads has a short convolution in place of attention."""

from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.blocks.projections import MixerOutput, OutputGate, Projection
from treadle.workers.models.blocks.recurrent import GatedConvolution
from treadle.workers.models.families import standard
from treadle.workers.models.families.reader import ModelReader


def read_layer(layer: ModelReader) -> list[Block]:
    has_attention = layer.keys.integer("attention.head_count_kv", minimum=0) > 0
    mixer = standard.read_attention(layer) if has_attention else _read_convolution(layer)
    return [*mixer, *standard.read_feed_forward(layer)]


def _read_convolution(layer: ModelReader) -> tuple[GatedConvolution, MixerOutput]:
    width = layer.hidden_size
    norm = layer.norm("attn_norm")
    input_gate, output_gate, values = layer.matrix("shortconv.in_proj", 3 * width, width).split(width, width, width)
    mixed = Buffer("mixed", width)
    convolution = standard.read_convolution(layer, "shortconv.conv", "shortconv.l_cache", Buffer("gated", width), mixed)
    gate = OutputGate(Projection(layer.residual, norm, (output_gate,), Buffer("output_gate", width)), "identity")
    output = standard.residual_projection(layer, "shortconv.out_proj", mixed)
    return GatedConvolution(layer.residual, norm, input_gate, values, convolution), MixerOutput(output, gate=gate)
