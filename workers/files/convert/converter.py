"""Converts a transformers checkpoint to a standard GGUF file, without torch and a few rows at a time."""

import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import Weight
from treadle.workers.files.convert.generation_config import generation_metadata
from treadle.workers.files.convert.layout import Layout, Mapped, match_weights, read_layout
from treadle.workers.files.convert.pooling import pooling_type
from treadle.workers.files.convert.tokenizer import tokenizer_metadata
from treadle.workers.files.gguf import own_keys
from treadle.workers.protocol.errors import ModelError

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0")

_CHUNK_VALUES = 1 << 20
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_Type = gguf.GGMLQuantizationType


def check_quant(quant: str) -> str:
    """The type's name as we spell it."""
    if quant.upper() not in QUANTS:
        raise ModelError(f"safetensors cannot be converted to {quant!r}, only to {', '.join(QUANTS)}")
    return quant.upper()


def convert(folder: Path, target: Path, quant: str, progress: Callable[[str, int, int], None], name: str = "") -> None:
    """Write `target` whole or not at all. Progress is in bytes, and `name` is the model's, by default the folder's."""
    quant, layout = check_quant(quant), read_layout(folder)
    name = name or folder.resolve().name
    partial = target.with_name(f"{target.name}.{os.urandom(4).hex()}.partial")
    try:
        metadata = _general_metadata(name, quant) | model_metadata(folder, layout)
        embeds = f"{layout.kind.architecture}.pooling_type" in metadata
        layout, weights = match_weights(folder, layout, embeds)
        if not layout.has_head:
            metadata[own_keys.HAS_OUTPUT_HEAD] = False
        types = _types(layout, quant)
        partial.touch(0o600)  # The checkpoint may be private.
        with _blaming_checkpoint(folder):
            _write_header(partial, layout, types, metadata)
        done, total = 0, sum(_size_bytes(each.shape, types[each.name]) for each in layout.tensors)
        with partial.open("ab") as out:
            for values in layout.computed.values():
                out.write(bytes(-out.tell() % _ALIGNMENT) + values.tobytes())
            for tensor in layout.tensors:
                out.write(bytes(-out.tell() % _ALIGNMENT))
                for rows in _chunks(tensor, weights):
                    done += out.write(gguf.quants.quantize(rows, types[tensor.name]).tobytes())
                    progress(f"Converting {name} to {quant}", done, total)
            out.write(bytes(-out.tell() % _ALIGNMENT))
            out.flush()
            os.fsync(out.fileno())  # or a power cut could leave the name without the data
        partial.replace(target)
    except OSError as error:
        raise ModelError(f"{folder} cannot be converted to {target}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def model_metadata(folder: Path, layout: Layout) -> dict[str, Any]:
    """The keys that the checkpoint's settings become. It reads no weights, and refuses what cannot be honoured."""
    with _blaming_checkpoint(folder):
        own = dict(layout.metadata)
        if pooling := pooling_type(folder):
            own["pooling_type"] = pooling
        metadata = {
            **{f"{layout.kind.architecture}.{key}": value for key, value in own.items()},
            **generation_metadata(folder, own["context_length"]),
            **tokenizer_metadata(folder, own["vocab_size"]),
        }
    return {key: value for key, value in metadata.items() if value != []}  # An empty list has no type to write.


@contextmanager
def _blaming_checkpoint(folder: Path) -> Iterator[None]:
    """The checkpoint's JSON can hold anything anywhere."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise ModelError(f"{folder} holds a malformed checkpoint: {type(error).__name__}: {error}") from error


def _types(layout: Layout, quant: str) -> dict[str, _Type]:
    types, wanted = {}, gguf.GGMLQuantizationType[quant]
    for tensor in layout.tensors:
        # Rounding in a router would choose other experts.
        if len(tensor.shape) == 1 or tensor.name.endswith("ffn_gate_inp.weight"):
            types[tensor.name] = _Type.F32
        elif tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            types[tensor.name] = _Type.F16
        else:
            types[tensor.name] = wanted
    # Rounding in the last matrix goes straight into the logits.
    last = "output.weight" if "output.weight" in types else "token_embd.weight"
    if types[last] in (_Type.Q4_0, _Type.Q5_0):
        types[last] = _Type.Q8_0
    return types


def _general_metadata(name: str, quant: str) -> dict[str, Any]:
    return {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _write_header(path: Path, layout: Layout, types: dict[str, _Type], metadata: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, layout.kind.architecture)
    for key, value in metadata.items():
        is_count = type(value) is int and value >= 0
        kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, values in layout.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for tensor in layout.tensors:
        stored = types[tensor.name]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), _size_bytes(tensor.shape, stored), stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _chunks(tensor: Mapped, weights: dict[str, Weight]) -> Iterator[NDArray[np.float32]]:
    group = tensor.rotary_head_size or 1
    for weight in map(weights.__getitem__, tensor.sources):
        step = max(1, _CHUNK_VALUES // (group * math.prod(weight.shape[1:]))) * group
        for start in range(0, weight.shape[0], step):
            rows = weight.rows(start, min(start + step, weight.shape[0]))
            if tensor.rotary_head_size:
                rows = rows[np.arange(len(rows)).reshape(-1, 2, group // 2).transpose(0, 2, 1).ravel()]
            yield rows + np.float32(tensor.added) if tensor.added else rows


def _size_bytes(shape: tuple[int, ...], kind: _Type) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block_values * block_bytes
