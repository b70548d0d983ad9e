"""Qwen 3.5 and Qwen3-Next, in which most layers have a gated delta net in place of attention."""

from treadle.kernels.tensors import DELTA_HEAD_ALIGNMENT, MAX_DELTA_HEAD_DIM
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer, Matrix, State
from treadle.workers.models.blocks.projections import MixerOutput, OutputGate, Projection
from treadle.workers.models.blocks.recurrent import DeltaNet
from treadle.workers.models.families import standard
from treadle.workers.models.families.reader import ModelReader


def read_layer(layer: ModelReader) -> list[Block]:
    mixer = _read_delta_net(layer) if _is_recurrent(layer) else standard.read_attention(layer)
    return [*mixer, *standard.read_feed_forward(layer)]


def _is_recurrent(layer: ModelReader) -> bool:
    if layer.keys.has("attention.recurrent_layers"):
        return layer.keys.layer_flag("attention.recurrent_layers")
    return (layer.layer + 1) % layer.keys.integer("full_attention_interval", default=4) != 0


def _read_delta_net(layer: ModelReader) -> tuple[DeltaNet, MixerOutput]:
    keys = layer.keys  # They have Mamba's names.
    head_dim = keys.integer("ssm.state_size", maximum=MAX_DELTA_HEAD_DIM)
    key_heads = keys.integer("ssm.group_count")
    value_heads = keys.integer("ssm.time_step_rank")
    if head_dim % DELTA_HEAD_ALIGNMENT:
        layer.refuse(f"a delta net's heads of {head_dim} are not supported, only multiples of {DELTA_HEAD_ALIGNMENT}")
    if value_heads % key_heads:
        layer.refuse(f"{value_heads} value heads cannot share {key_heads} key heads evenly")
    value_size = value_heads * head_dim

    norm = layer.norm("attn_norm")
    qkv_matrices, gate_matrix = _read_inputs(layer, key_heads, value_heads, head_dim)
    qkv = Buffer("qkv", 2 * key_heads * head_dim + value_size)
    convolved = Buffer("convolved", qkv.width)
    gates = Buffer("delta_gates", 2 * value_heads)
    delta_net = DeltaNet(
        qkv=Projection(layer.residual, norm, qkv_matrices, qkv),
        convolution=standard.read_convolution(layer, "ssm_conv1d", "ssm.conv_kernel", qkv, convolved, "silu"),
        gates=Projection(layer.residual, norm, _read_gates(layer, key_heads, value_heads), gates),
        key_heads=key_heads,
        head_dim=head_dim,
        tiles_key_heads=keys.flag("ssm.v_head_reordered", layer.family.tiles_key_heads),
        decay_rates=layer.vector("ssm_a", value_heads),
        decay_biases=layer.vector("ssm_dt.bias", value_heads),
        matrices=State(layer.layer, "delta_net", value_size * head_dim),
        out=Buffer("mixed", value_size),
    )
    gate = OutputGate(Projection(layer.residual, norm, (gate_matrix,), Buffer("output_gate", value_size)), "silu")
    output = standard.residual_projection(layer, "ssm_out", delta_net.out)
    return delta_net, MixerOutput(output, layer.norm("ssm_norm", head_dim), gate)


def _read_inputs(
    layer: ModelReader, key_heads: int, value_heads: int, head_dim: int
) -> tuple[tuple[Matrix, ...], Matrix]:
    """Read the matrices of Q, K and V, and the output gate's."""
    if not layer.has("ssm_in"):
        qkv = layer.matrix("attn_qkv", (2 * key_heads + value_heads) * head_dim, layer.hidden_size)
        return (qkv,), layer.matrix("attn_gate", value_heads * head_dim, layer.hidden_size)
    # Early files have one matrix, with the rows of Q, K, V and the gate for each key head in turn.
    value_rows = value_heads // key_heads * head_dim
    fused = layer.matrix("ssm_in", 2 * key_heads * (head_dim + value_rows), layer.hidden_size)
    *qkv_parts, gate = fused.split(head_dim, head_dim, value_rows, value_rows)
    return tuple(qkv_parts), gate


def _read_gates(layer: ModelReader, key_heads: int, value_heads: int) -> tuple[Matrix, ...]:
    if layer.has("ssm_ba"):  # For each key head, its value heads' b and then their a.
        group_size = value_heads // key_heads
        return layer.matrix("ssm_ba", 2 * value_heads, layer.hidden_size).split(group_size, group_size)
    return tuple(layer.matrix(name, value_heads, layer.hidden_size) for name in ("ssm_beta", "ssm_alpha"))
