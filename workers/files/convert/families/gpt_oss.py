"""gpt-oss, whose experts have the rows of gate and up in turn, and are either transposed or in MXFP4."""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.families import standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping


def extra_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"expert_feed_forward_length": checkpoint.keys["feed_forward_length"]}


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    keys, hidden_size = checkpoint.keys, checkpoint.hidden_size
    width = keys["feed_forward_length"]
    yield from standard.attention_tensors(checkpoint)
    yield TensorMapping("attn_sinks.weight", "self_attn.sinks", (keys["attention.head_count"],))
    yield checkpoint.norm("post_attention_norm", "post_attention_layernorm")
    yield standard.router_tensor(checkpoint, "mlp.router")
    yield TensorMapping("ffn_gate_inp.bias", "mlp.router.bias", (keys["expert_count"],))
    yield from _expert_tensors(checkpoint, "gate", "gate_up_proj", slice(0, None, 2), 2 * width, hidden_size)
    yield from _expert_tensors(checkpoint, "up", "gate_up_proj", slice(1, None, 2), 2 * width, hidden_size)
    yield from _expert_tensors(checkpoint, "down", "down_proj", slice(None), hidden_size, width)


def _expert_tensors(
    checkpoint: Checkpoint, name: str, source: str, own_rows: slice, all_rows: int, columns: int
) -> Iterator[TensorMapping]:
    """The stack that has the `own_rows` of each expert's matrix [all_rows, columns], and its bias."""
    experts = checkpoint.keys["expert_count"]
    rows = len(range(all_rows)[own_rows])
    is_mxfp4 = "quantization_config" in checkpoint.config
    yield TensorMapping(
        f"ffn_{name}_exps.weight",
        f"mlp.experts.{{}}.{source}",
        (experts, rows, columns),
        transform=lambda values: values[own_rows] if is_mxfp4 else values.T[own_rows],
        stored_shape=(all_rows, columns) if is_mxfp4 else (columns, all_rows),
        fixed_type="MXFP4" if is_mxfp4 else "",
    )
    yield TensorMapping(
        f"ffn_{name}_exps.bias",
        f"mlp.experts.{source}_bias",
        (experts, rows),
        transform=lambda values: values[:, own_rows],
        stored_shape=(experts, all_rows),
        fixed_type="F32",
    )
