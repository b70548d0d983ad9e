"""Reads a LoRA adapter in llama.cpp's GGUF form."""

from functools import partial
from pathlib import Path

import gguf
import numpy as np

from treadle.kernels.lora import LoraPair
from treadle.kernels.tensors import Floats
from treadle.workers.adapters.pairs import EMBEDDING_TENSORS, StoredPair
from treadle.workers.files.gguf.header import TensorInfo, read_header
from treadle.workers.files.gguf.model_file import ModelFile, map_bytes
from treadle.workers.models.tensors import is_loadable_matrix_type
from treadle.workers.protocol.errors import ModelError


def read_gguf_adapter(path: Path, architecture: str) -> list[StoredPair]:
    """List the pairs of an adapter for a model of this architecture. Raises ModelError."""
    header = read_header(path)
    file = ModelFile(path, header.file_bytes, header.metadata, {tensor.name: tensor for tensor in header.tensors})
    _check_metadata(file, architecture)
    alpha = file.number("adapter.lora.alpha", 0.0)
    pairs = []
    for name, tensor in file.tensors.items():
        base_name, _, suffix = name.rpartition(".")
        if suffix not in ("lora_a", "lora_b"):
            raise ModelError(f"the tensor {name!r} is not part of a LoRA pair, and saved modules are not supported")
        if not is_loadable_matrix_type(tensor.type):
            raise ModelError(f"the tensor {name!r} is {tensor.type}, a type that is not supported")
        a, b = (file.tensors.get(f"{base_name}.lora_{letter}") for letter in "ab")
        if a is None or b is None:
            raise ModelError(f"{base_name!r} needs both lora_a and lora_b")
        if tensor is a:
            is_embedding = base_name in EMBEDDING_TENSORS  # Its A has a row for each token.
            a_shape = a.shape[::-1] if is_embedding else a.shape
            read = partial(_read_pair, a, b, alpha, is_embedding)
            pairs.append(StoredPair(base_name, repr(base_name), a_shape, b.shape, read))
    return pairs


def _check_metadata(file: ModelFile, architecture: str) -> None:
    if file.text("general.type", "model") != "adapter" or file.text("adapter.type", "") != "lora":
        raise ModelError("it is not a LoRA adapter: its general.type and adapter.type should be adapter and lora")
    own_architecture = file.text("general.architecture", "")
    if own_architecture != architecture:
        raise ModelError(f"it is for the architecture {own_architecture[:80]!r}, and the model is {architecture!r}")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise ModelError("activated LoRA (adapter.alora.invocation_tokens) is not supported")


def _read_pair(a: TensorInfo, b: TensorInfo, alpha: float, is_embedding: bool) -> LoraPair:
    rank = b.shape[1]
    return LoraPair(_read(a).T if is_embedding else _read(a), _read(b), alpha / rank if alpha else 1.0)


def _read(tensor: TensorInfo) -> Floats:
    stored = map_bytes(tensor.path, tensor.offset_bytes, tensor.size_bytes)
    values = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[tensor.type])
    return np.asarray(values, np.float32).reshape(tensor.shape)
