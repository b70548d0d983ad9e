"""An MTP (multi-token prediction) head, which a GGUF file has as one more block after the model's layers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight


@dataclass(frozen=True, slots=True)
class MtpNames:
    """What a family's checkpoints call the parts of the head. `{}` stands for the number of the model's layers."""

    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    output_norm: str


QWEN_NAMES = MtpNames("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
# These checkpoints also repeat the model's embedding and output matrix in the head. The copies are left out.
DEEPSEEK_NAMES = MtpNames(
    "model.layers.{}", *(f"model.layers.{{}}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
)


@dataclass(frozen=True, slots=True)
class MtpLayout:
    """What a head adds to a converted file."""

    metadata: Mapping[str, Any]
    tensors: list[TensorMapping]


def plan_mtp_head(
    checkpoint: Checkpoint, names: MtpNames, layer_tensors: Callable[[Checkpoint, int], Iterable[TensorMapping]]
) -> MtpLayout:
    """Plan the first head. Whether a checkpoint has one shows only in its weights, since fine-tunes often drop it."""
    layer = checkpoint.keys["block_count"]
    hidden_size = checkpoint.hidden_size
    metadata = {"block_count": layer + 1, "nextn_predict_layers": 1}
    if recurrent_layers := checkpoint.keys.get("attention.recurrent_layers"):
        metadata["attention.recurrent_layers"] = [*recurrent_layers, False]
    block = layer_tensors(replace(checkpoint, keys={**checkpoint.keys, **metadata}), layer)
    tensors = [
        *(replace(tensor, source=f"{names.layer.format(layer)}.{tensor.source}") for tensor in block),
        weight("nextn.eh_proj", names.projection.format(layer), hidden_size, 2 * hidden_size),
        checkpoint.norm("nextn.enorm", names.embedding_norm.format(layer)),
        checkpoint.norm("nextn.hnorm", names.hidden_norm.format(layer)),
        checkpoint.norm("nextn.shared_head_norm", names.output_norm.format(layer)),
    ]
    return MtpLayout(metadata, [replace(tensor, name=f"blk.{layer}.{tensor.name}") for tensor in tensors])
