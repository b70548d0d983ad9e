"""Reads a checkpoint's weights from its safetensors files, and matches them to the GGUF file's tensors.

A safetensors file is the length of a JSON header in 8 bytes, that header, and then the tensors' data.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import weight_file_names
from treadle.workers.files.convert.families.standard import TensorMapping
from treadle.workers.files.convert.layout import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT, GgufLayout
from treadle.workers.files.convert.model_types import HfModelType
from treadle.workers.files.gguf.model_file import map_bytes
from treadle.workers.protocol.errors import ModelError

if TYPE_CHECKING:
    from gguf.utility import LocalTensor

# NumPy has no bfloat16, so that is read as integers.
_STORED_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
    "U8": np.dtype("u1"),
}
_MXFP4_SUFFIXES = ("_blocks", "_scales")  # of the two weights that hold a matrix in MXFP4. Only they may be U8
_INDEX_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")  # integers that old encoders were saved with
_MXFP4_BLOCK_VALUES = 32
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 << 20
_MAX_EXPERTS = 4096
_COMPARED_ROWS = 256  # at a time

# Published checkpoints and transformers 5 name some weights differently. These rules give layout.py's names.
_RENAMES = (
    (r"^(model\.)?language_model\.(?=lm_head)", ""),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
    (r"^model\.text_model\.", "model."),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # a model that was saved without its head
    (r"^model\.(?=mtp\.)", ""),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)
_VISION_PREFIX = (
    r"(model\.)?(visual|(vision|audio)_tower|vision_(model|embedder)|multi_modal_projector|connector"
    r"|embed_(vision|audio))\."
)
# The weights in which transformers 5 can stack a layer's experts, with the matrices that each expert has in them.
_STACKED_EXPERT_MATRICES = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


@dataclass(frozen=True, slots=True)
class CheckpointWeight:
    """Where one of a checkpoint's tensors lies. Its values are read a few rows at a time."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int
    scales_offset_bytes: int = 0  # for the dtype MXFP4: where its blocks' scales lie, in the file `scales_path`
    scales_path: Path | None = None

    def read_mxfp4(self) -> NDArray[np.uint8]:
        """A matrix's blocks as a GGUF file has them, [rows, bytes].

        A checkpoint's byte holds two neighbouring values. In GGUF, byte j holds values j and j + 16, after the scale.
        """
        assert self.scales_path
        blocks = math.prod(self.shape) // _MXFP4_BLOCK_VALUES
        pairs = map_bytes(self.path, self.offset_bytes, 16 * blocks).reshape(blocks, 16)
        values = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(blocks, _MXFP4_BLOCK_VALUES)
        scales = map_bytes(self.scales_path, self.scales_offset_bytes, blocks)
        return np.column_stack([scales, values[:, :16] | values[:, 16:] << 4]).reshape(self.shape[0], -1)

    def read_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """The rows from `start` to `stop`, as [stop - start, *shape[1:]]. Only those rows of the file are mapped."""
        dtype = _STORED_DTYPES[self.dtype]
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        stored = map_bytes(self.path, self.offset_bytes + start * row_bytes, (stop - start) * row_bytes).view(dtype)
        if self.dtype == "BF16":  # the upper half of a float32
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(stop - start, *self.shape[1:])

    def equals(self, other: "CheckpointWeight") -> bool:
        """Whether the two have the same values."""
        if self.shape != other.shape:
            return False
        for start in range(0, self.shape[0], _COMPARED_ROWS):
            stop = min(start + _COMPARED_ROWS, self.shape[0])
            if not np.array_equal(self.read_rows(start, stop), other.read_rows(start, stop)):
                return False
        return True

    def split(self, shape: tuple[int, ...], count: int) -> list["CheckpointWeight"]:
        """The same bytes as `count` consecutive weights of one shape."""
        size_bytes = math.prod(shape) * _STORED_DTYPES[self.dtype].itemsize
        return [
            replace(self, shape=shape, offset_bytes=self.offset_bytes + index * size_bytes) for index in range(count)
        ]


def native_precision(folder: Path) -> str:
    """The smallest of F16, BF16 and F32 that holds all of the checkpoint's matrices exactly."""
    # Vectors and experts' routers are stored as F32 whatever is chosen.
    dtypes = {
        weight.dtype
        for name, weight in read_weights(folder).items()
        if len(weight.shape) > 1 and not name.endswith((".gate.weight", *_MXFP4_SUFFIXES))
    }
    return dtypes.pop() if len(dtypes) == 1 else "F32"


def holds_safetensors_header(start: bytes) -> bool:
    """Whether a file's first bytes are enough to parse its header, or to see that it has none that can be parsed."""
    header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
    return header_bytes > _MAX_HEADER_BYTES or len(start) >= _LENGTH_BYTES + header_bytes


def match_weights(
    folder: Path, layout: GgufLayout, is_embedding_model: bool, has_values: bool = True
) -> tuple[GgufLayout, dict[str, CheckpointWeight]]:
    """Return the layout with the heads that the weights call for, and the weights by the layout's names.

    The checkpoint must have just the weights that the layout needs, in the shapes that it expects. Without
    `has_values`, its files hold only their headers, and a head that config.json calls tied is taken to be so.
    """
    layout, weights = _settle_mtp_head(layout, _text_model_weights(folder, layout))
    is_head_tied = all(tensor.source != LM_HEAD_WEIGHT for tensor in layout.tensors)
    if is_head_tied and LM_HEAD_WEIGHT in weights:
        if EMBEDDING_WEIGHT not in weights:  # Either name may be the one that was saved.
            weights[EMBEDDING_WEIGHT] = weights.pop(LM_HEAD_WEIGHT)
        elif not has_values or weights[LM_HEAD_WEIGHT].equals(weights[EMBEDDING_WEIGHT]):
            del weights[LM_HEAD_WEIGHT]
        else:  # The head was trained apart, and transformers uses it.
            embedding = layout.tensors[0]
            head = TensorMapping("output.weight", LM_HEAD_WEIGHT, embedding.shape)
            layout = replace(layout, tensors=[*layout.tensors, head])
    elif not is_head_tied and is_embedding_model and LM_HEAD_WEIGHT not in weights:
        without_head = [tensor for tensor in layout.tensors if tensor.source != LM_HEAD_WEIGHT]
        layout = replace(layout, tensors=without_head, has_output_head=False)
    _check_weights(folder, layout, weights)
    return layout, weights


def standard_weight_name(name: str, model_type: HfModelType, may_have_towers: bool) -> str | None:
    """The name that layout.py has for a checkpoint's weight, or None if that is in a tower for images or sound."""
    if may_have_towers and re.match(_VISION_PREFIX, name):
        return None
    for pattern, replacement in (*_RENAMES, *model_type.renames):
        name = re.sub(pattern, replacement, name)
    return name


def _settle_mtp_head(
    layout: GgufLayout, weights: dict[str, CheckpointWeight]
) -> tuple[GgufLayout, dict[str, CheckpointWeight]]:
    """Add the MTP head to the layout if the checkpoint has all of it, and drop the weights that are then to spare."""
    head = layout.mtp_head
    shapes = {source: tensor.source_shape for tensor in head.tensors for source in tensor.sources} if head else {}
    if head and all(source in weights and weights[source].shape == shape for source, shape in shapes.items()):
        layout = replace(layout, metadata={**layout.metadata, **head.metadata}, tensors=layout.tensors + head.tensors)
    else:
        shapes = {}
    return layout, {
        name: weight for name, weight in weights.items() if name in shapes or not name.startswith(layout.unused_weights)
    }


def _text_model_weights(folder: Path, layout: GgufLayout) -> dict[str, CheckpointWeight]:
    """The language model's weights, under the layout's names, and with one weight for each of an expert's matrices."""
    model_type = layout.model_type
    weights: dict[str, CheckpointWeight] = {}
    for stored_name, weight in read_weights(folder).items():
        name = standard_weight_name(stored_name, model_type, model_type.is_multimodal)
        if name is not None:
            weights[name] = weight
    num_experts = layout.metadata.get("expert_count")
    unstacked: dict[str, CheckpointWeight] = {}
    for name, weight in weights.items():
        if model_type.has_fused_experts:
            unstacked |= _unstack_fused_experts(name, weights)
        else:
            unstacked |= _unstack_experts(name, weight, num_experts)
    return unstacked


def _unstack_fused_experts(name: str, weights: Mapping[str, CheckpointWeight]) -> dict[str, CheckpointWeight]:
    """Split a stack into each expert's matrix, with its scales if it is MXFP4. Others are returned as they are."""
    weight = weights[name]
    match = re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)(_blocks|_scales)?", name)
    if not match or len(weight.shape) < 3 or weight.shape[0] > _MAX_EXPERTS:
        return {name: weight}
    prefix, matrix, suffix = match.groups()
    names = [f"{prefix}.{expert}.{matrix}" for expert in range(weight.shape[0])]
    if not suffix:
        return dict(zip(names, weight.split(weight.shape[1:], len(names)), strict=True))
    blocks, scales = (weights.get(f"{prefix}.{matrix}{ending}") for ending in _MXFP4_SUFFIXES)
    if not (blocks and scales and blocks.dtype == scales.dtype == "U8" and blocks.shape == (*scales.shape[:3], 16)):
        return {name: weight}
    shape = scales.shape[1], scales.shape[2] * _MXFP4_BLOCK_VALUES
    parts = zip(names, *(stack.split(stack.shape[1:], len(names)) for stack in (blocks, scales)), strict=True)
    return {
        own_name: CheckpointWeight(own.path, "MXFP4", shape, own.offset_bytes, own_scales.offset_bytes, own_scales.path)
        for own_name, own, own_scales in parts
    }


def _unstack_experts(name: str, weight: CheckpointWeight, num_experts: int | None) -> dict[str, CheckpointWeight]:
    """Split a weight of stacked experts, [experts, matrices * rows, columns]. Any other is returned as it is."""
    prefix, _, last_word = name.rpartition(".")
    matrices = _STACKED_EXPERT_MATRICES.get(last_word)
    if not matrices or len(weight.shape) != 3:
        return {name: weight}
    stacked_experts, stacked_rows, columns = weight.shape
    if stacked_experts != num_experts or stacked_rows % len(matrices) != 0:
        return {name: weight}
    names = [f"{prefix}.{expert}.{matrix}_proj.weight" for expert in range(stacked_experts) for matrix in matrices]
    shape = (stacked_rows // len(matrices), columns)
    return dict(zip(names, weight.split(shape, len(names)), strict=True))


def _check_weights(folder: Path, layout: GgufLayout, weights: Mapping[str, CheckpointWeight]) -> None:
    unused = set(weights)
    for tensor in layout.tensors:
        implied_shape = tensor.source_shape
        for source in tensor.sources:
            if source not in weights:
                raise ModelError(f"{folder} lacks the weight {source}")
            shape = weights[source].shape
            if shape != implied_shape:
                raise ModelError(f"{folder}: {source} has the shape {shape}, and config.json implies {implied_shape}")
            if (weights[source].dtype == "MXFP4") != (tensor.fixed_type == "MXFP4"):
                raise ModelError(f"{folder}: {source} is {weights[source].dtype}, which config.json does not imply")
            unused.discard(source)
    # Dropping a weight would change the model. The exception is RoPE's table, `inv_freq`, which old checkpoints hold.
    if extra := sorted(name for name in unused if not name.endswith("inv_freq")):
        architecture = layout.model_type.architecture
        raise ModelError(f"{folder} has the weight {extra[0]!r}, which {architecture} models have no place for")


def read_weights(folder: Path) -> dict[str, CheckpointWeight]:
    """The weights of all the checkpoint's files, under their own names. Only the headers are read."""
    weights: dict[str, CheckpointWeight] = {}
    for file_name in weight_file_names(folder):
        weights |= read_safetensors(folder / file_name)
    return weights


def read_safetensors(path: Path) -> dict[str, CheckpointWeight]:
    """One file's weights, under their own names. Only the header is read."""
    try:
        return _read_safetensors(path)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{path} is malformed: {type(error).__name__}: {error}") from error


def _read_safetensors(path: Path) -> dict[str, CheckpointWeight]:
    """One file's weights. The gguf package's reader trusts the header, so the header's claims are checked here."""
    data_start = _check_header_length(path)
    weights = {}
    needed_bytes = 0
    for name, tensor in _parse_header(path).items():
        if name.endswith(_INDEX_BUFFERS):
            continue
        if tensor.dtype not in _STORED_DTYPES or (tensor.dtype == "U8" and not name.endswith(_MXFP4_SUFFIXES)):
            raise ModelError(f"{path} stores {name!r} as {tensor.dtype!r}; only F32, F16 and BF16 can be converted")
        offset_bytes = tensor.data_range.offset
        size_bytes = math.prod(tensor.shape) * _STORED_DTYPES[tensor.dtype].itemsize
        if offset_bytes < data_start or tensor.data_range.size != size_bytes:
            raise ModelError(f"{path} is damaged: the size of {name!r} does not match its shape")
        weights[name] = CheckpointWeight(path, tensor.dtype, tensor.shape, offset_bytes)
        needed_bytes = max(needed_bytes, offset_bytes + size_bytes)
    file_bytes = path.stat().st_size
    if needed_bytes > file_bytes:
        raise ModelError(f"{path} is cut short: it should have {needed_bytes:,} bytes and has {file_bytes:,}")
    return weights


def _check_header_length(path: Path) -> int:
    """Refuse a file whose header cannot be as long as it claims. Returns the offset at which the header ends."""
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    with path.open("rb") as stream:
        first_bytes = stream.read(_LENGTH_BYTES)
    if first_bytes == b"version ":
        raise ModelError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    header_bytes = int.from_bytes(first_bytes, "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise _not_safetensors_error(path)
    return _LENGTH_BYTES + header_bytes


def _parse_header(path: Path) -> dict[str, "LocalTensor"]:
    from gguf.utility import SafetensorsLocal  # the gguf package is slow to import, and a GGUF model does not need it

    try:
        return SafetensorsLocal(path).tensors
    except (ValueError, RecursionError):
        raise _not_safetensors_error(path) from None


def _not_safetensors_error(path: Path) -> ModelError:
    return ModelError(f"{path} is cut short or is not a safetensors file")
