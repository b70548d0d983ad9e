"""Loads a file's tensors onto a backend, converting those in a format that no kernel reads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.tensors import Bias, Floats, RmsNorm, WeightMatrix
from treadle.workers.files.gguf.model_file import ModelFile, map_bytes
from treadle.workers.models.tensors import ModelTensor, arrange_tensors

LoadProgress = Callable[[float], None]  # is called with the share of the weights that is loaded, from 0 to 1

_CONVERSION_THREADS = 8
_WEIGHTS_PER_TASK = 1 << 19


class WeightLoader:
    """Loads tensors by their GGUF names, without the `.weight`.

    It reads one tensor at a time, so that the whole file is never in memory beside the backend's copy.
    """

    def __init__(self, file: ModelFile, norm_epsilon: float, progress: LoadProgress) -> None:
        self._tensors = arrange_tensors(file.tensors)
        self._norm_epsilon = norm_epsilon
        self._progress = progress
        self._total_bytes = sum(tensor.size_bytes for tensor in file.tensors.values())
        self._loaded_bytes = 0

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

    def matrix(self, backend: Backend, name: str) -> WeightMatrix:
        tensor = self._tensors[f"{name}.weight"]
        blocks = _read_converted(tensor) if tensor.needs_conversion else _read_bytes(tensor)
        matrix = backend.matrix(tensor.format, tensor.matrix_shape, blocks)
        self._loaded_bytes += tensor.file_bytes
        self._progress(min(1.0, self._loaded_bytes / self._total_bytes))  # Tied embeddings may be loaded twice.
        return matrix

    def norm(self, backend: Backend, name: str) -> RmsNorm:
        return backend.norm(self.vector(name), self._norm_epsilon)

    def bias(self, backend: Backend, names: list[str]) -> Bias:
        """Load the biases of the named matrices side by side, with zeros for a matrix that has no bias."""
        parts = []
        for name in names:
            if bias := self._tensors.get(f"{name}.bias"):
                parts.append(_read_floats(bias))
            else:
                parts.append(np.zeros(self._tensors[f"{name}.weight"].shape[0], np.float32))
        return backend.bias(np.concatenate(parts))

    def vector(self, name: str) -> Floats:
        """Return a tensor of one dimension, in the host's memory."""
        return _read_floats(self._tensors[f"{name}.weight"])


def _read_bytes(tensor: ModelTensor) -> NDArray[np.uint8]:
    pieces = [map_bytes(piece.path, piece.offset_bytes, piece.size_bytes) for piece in tensor.pieces]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _read_floats(tensor: ModelTensor) -> Floats:
    return np.array(gguf.quants.dequantize(_read_bytes(tensor), gguf.GGMLQuantizationType[tensor.type]), np.float32)


def _read_converted(tensor: ModelTensor) -> NDArray[np.uint8]:
    """Return a matrix's bytes in its format in memory. Several threads convert it, a few rows at a time."""
    rows, columns = tensor.matrix_shape
    file_type = gguf.GGMLQuantizationType[tensor.type]
    memory_type = gguf.GGMLQuantizationType[tensor.format]
    stored = _read_bytes(tensor).reshape(rows, -1)
    converted = np.empty((rows, tensor.memory_bytes // rows), np.uint8)
    task_rows = max(1, _WEIGHTS_PER_TASK // columns)

    def convert(first_row: int) -> None:
        span = slice(first_row, first_row + task_rows)
        with np.errstate(all="ignore"):  # Scales that are not finite stay so, as they do in any other format.
            weights = gguf.quants.dequantize(stored[span], file_type)
            converted[span] = gguf.quants.quantize(weights, memory_type)

    convert(0)  # alone, since a format builds its tables on first use
    with ThreadPoolExecutor(_CONVERSION_THREADS) as threads:
        list(threads.map(convert, range(task_rows, rows, task_rows)))
    return converted.ravel()
