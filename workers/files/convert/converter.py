"""Converts a transformers checkpoint to a standard GGUF file, without torch and a few rows at a time."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from treadle.workers.files.convert.families.standard import TensorMapping, interleave_heads
from treadle.workers.files.convert.generation_config import generation_metadata
from treadle.workers.files.convert.layout import GgufLayout, read_layout
from treadle.workers.files.convert.pooling import sentence_keys
from treadle.workers.files.convert.tokenizer import tokenizer_metadata
from treadle.workers.files.convert.weights import CheckpointWeight, match_weights
from treadle.workers.files.gguf import own_keys
from treadle.workers.files.private_files import FILE_MODE
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.vocabulary import SEPARATOR_KEY

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0")

_CHUNK_VALUES = 1 << 20  # about how many of a tensor's values are in memory at once


class _Conversion(NamedTuple):
    """All that a conversion decides before it converts a weight."""

    layout: GgufLayout
    weights: dict[str, CheckpointWeight]
    tensor_types: dict[str, GGMLQuantizationType]
    metadata: dict[str, Any]


def check_quant(quant: str) -> str:
    """Refuse a type that a checkpoint cannot be converted to, and return its name in capitals."""
    if quant.upper() not in QUANTS:
        raise ModelError(f"safetensors cannot be converted to {quant!r}, only to {', '.join(QUANTS)}")
    return quant.upper()


def convert(folder: Path, target: Path, quant: str, progress: ProgressCallback, name: str = "") -> None:
    """Convert the checkpoint in `folder`, and write `target` whole or not at all.

    `name` is the model's name, which by default is the folder's.
    """
    quant = check_quant(quant)
    layout = read_layout(folder)
    name = name or folder.resolve().name
    partial_file = target.with_name(f"{target.name}.{os.urandom(4).hex()}.partial")
    try:
        layout, weights, tensor_types, metadata = _plan_conversion(folder, layout, quant, name, has_values=True)
        total_bytes = sum(_size_bytes(tensor.shape, tensor_types[tensor.name]) for tensor in layout.tensors)

        partial_file.touch(FILE_MODE)  # The checkpoint may be private.
        with _as_malformed_checkpoint(folder):
            _write_header(partial_file, layout, tensor_types, metadata)
        with partial_file.open("ab") as stream:
            for done_bytes in _write_tensors(stream, layout, weights, tensor_types):
                progress(f"Converting {name} to {quant}", done_bytes, total_bytes)
            stream.flush()
            os.fsync(stream.fileno())  # or a power cut could leave the name without the data
        partial_file.replace(target)
    except OSError as error:
        raise ModelError(f"{folder} cannot be converted to {target}: {error}") from None
    finally:
        partial_file.unlink(missing_ok=True)


def write_stand_in(folder: Path, target: Path, quant: str, name: str, *, has_values: bool) -> None:
    """Write a sparse file with the header and the size that `convert` would give it, and with zeros for weights.

    `has_values` is false if the checkpoint's own files hold only their headers.
    """
    quant = check_quant(quant)
    layout, _, tensor_types, metadata = _plan_conversion(folder, read_layout(folder), quant, name, has_values)
    with _as_malformed_checkpoint(folder):
        _write_header(target, layout, tensor_types, metadata)
    sizes = [target.stat().st_size]
    sizes += [values.nbytes for values in layout.computed_tensors.values()]
    sizes += [_size_bytes(tensor.shape, tensor_types[tensor.name]) for tensor in layout.tensors]
    os.truncate(target, sum(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes))


def _plan_conversion(folder: Path, layout: GgufLayout, quant: str, name: str, has_values: bool) -> _Conversion:
    metadata = _general_metadata(name, quant) | model_metadata(folder, layout)
    is_embedding_model = f"{layout.model_type.architecture}.pooling_type" in metadata
    layout, weights = match_weights(folder, layout, is_embedding_model, has_values)
    if layout.mtp_head and "nextn_predict_layers" in layout.metadata:
        prefix = layout.model_type.architecture
        metadata |= {f"{prefix}.{key}": value for key, value in layout.mtp_head.metadata.items()}
    if not layout.has_output_head:
        metadata[own_keys.HAS_OUTPUT_HEAD] = False
    return _Conversion(layout, weights, _choose_tensor_types(layout, quant), metadata)


def model_metadata(folder: Path, layout: GgufLayout) -> dict[str, Any]:
    """The keys that the checkpoint's settings become. It reads no weights, and refuses what cannot be honoured."""
    with _as_malformed_checkpoint(folder):
        prefix = f"{layout.model_type.architecture}."
        is_encoder = layout.model_type.is_encoder
        tokenizer_keys = tokenizer_metadata(folder, layout.metadata["vocab_size"])
        architecture_keys = layout.metadata | sentence_keys(folder, is_encoder, tokenizer_keys)
        metadata = {
            **{key if key.startswith("treadle.") else prefix + key: value for key, value in architecture_keys.items()},
            **({} if is_encoder else generation_metadata(folder, architecture_keys["context_length"])),
            **tokenizer_keys,
        }
        if is_encoder:
            token_types = next(tensor for tensor in layout.tensors if tensor.name == "token_types.weight")
            metadata["tokenizer.ggml.token_type_count"] = token_types.shape[0]
            if metadata["tokenizer.ggml.model"] != "bert":  # llama.cpp then joins a pair as RoBERTa does.
                metadata[SEPARATOR_KEY] = metadata.get("tokenizer.ggml.eos_token_id", 2)
                metadata["tokenizer.ggml.add_sep_token"] = True
    return {key: value for key, value in metadata.items() if value != []}  # An empty list has no type to write.


@contextmanager
def _as_malformed_checkpoint(folder: Path) -> Iterator[None]:
    """Report an unexpected value as the checkpoint's fault, since its JSON can hold anything anywhere."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise ModelError(f"{folder} holds a malformed checkpoint: {type(error).__name__}: {error}") from error


def _choose_tensor_types(layout: GgufLayout, quant: str) -> dict[str, GGMLQuantizationType]:
    """The type in which to store each tensor: `quant`, except for the tensors that it would harm or cannot hold."""
    wanted_type = GGMLQuantizationType[quant]
    block_values, _ = gguf.GGML_QUANT_SIZES[wanted_type]
    tensor_types = {}
    for tensor in layout.tensors:
        if tensor.fixed_type:
            tensor_types[tensor.name] = GGMLQuantizationType[tensor.fixed_type]
        elif len(tensor.shape) == 1:
            tensor_types[tensor.name] = GGMLQuantizationType.F32
        elif tensor.shape[-1] % block_values != 0:
            tensor_types[tensor.name] = GGMLQuantizationType.F16
        else:
            tensor_types[tensor.name] = wanted_type
    # Rounding in the output head goes straight into the logits.
    output_head = "output.weight" if "output.weight" in tensor_types else "token_embd.weight"
    if tensor_types[output_head] in (GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q5_0):
        tensor_types[output_head] = GGMLQuantizationType.Q8_0
    return tensor_types


def _general_metadata(name: str, quant: str) -> dict[str, Any]:
    return {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _write_header(
    path: Path, layout: GgufLayout, tensor_types: dict[str, GGMLQuantizationType], metadata: dict[str, Any]
) -> None:
    """Write the metadata and the tensor directory."""
    writer = gguf.GGUFWriter(path, layout.model_type.architecture)
    for key, value in metadata.items():
        is_unsigned = type(value) is int and value >= 0
        value_type = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
        if isinstance(value, bytes):
            value_type = gguf.GGUFValueType.ARRAY
        writer.add_key_value(key, value, value_type)
    for name, values in layout.computed_tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for tensor in layout.tensors:
        tensor_type = tensor_types[tensor.name]
        size_bytes = _size_bytes(tensor.shape, tensor_type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size_bytes, tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _write_tensors(
    stream: BinaryIO,
    layout: GgufLayout,
    weights: dict[str, CheckpointWeight],
    tensor_types: dict[str, GGMLQuantizationType],
) -> Iterator[int]:
    """Append the tensors' data. After each chunk of weights, it yields how many bytes of weights it has written."""
    for values in layout.computed_tensors.values():
        _pad_to_alignment(stream)
        stream.write(values.tobytes())
    done_bytes = 0
    for tensor in layout.tensors:
        _pad_to_alignment(stream)
        for rows in _row_chunks(tensor, weights):
            is_packed = rows.dtype == np.uint8
            quantized = rows if is_packed else gguf.quants.quantize(rows, tensor_types[tensor.name])
            done_bytes += stream.write(quantized.tobytes())
            yield done_bytes
    _pad_to_alignment(stream)


def _pad_to_alignment(stream: BinaryIO) -> None:
    stream.write(bytes(-stream.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _row_chunks(tensor: TensorMapping, weights: dict[str, CheckpointWeight]) -> Iterator[NDArray[Any]]:
    """A tensor's values in the GGUF file's order, or its MXFP4 blocks.

    They come a few rows at a time, except that a weight which is rearranged comes whole.
    """
    group_rows = tensor.interleaved_head_dim or 1  # A head that is to be interleaved must lie within one chunk.
    for source in tensor.sources:
        weight = weights[source]
        num_rows = weight.shape[0]
        if tensor.transform:
            whole = weight.read_mxfp4() if weight.dtype == "MXFP4" else weight.read_rows(0, num_rows)
            yield np.ascontiguousarray(tensor.transform(whole))
            continue
        group_values = group_rows * math.prod(weight.shape[1:])
        chunk_rows = max(1, _CHUNK_VALUES // group_values) * group_rows
        for start in range(0, num_rows, chunk_rows):
            rows = weight.read_rows(start, min(start + chunk_rows, num_rows))
            if tensor.interleaved_head_dim:
                rows = interleave_heads(rows, tensor.interleaved_head_dim)
            if tensor.addend:
                rows = rows + np.float32(tensor.addend)
            yield rows


def _size_bytes(shape: tuple[int, ...], tensor_type: GGMLQuantizationType) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    return math.prod(shape) // block_values * block_bytes
