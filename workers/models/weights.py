"""Loads a file's tensors onto a backend, converting those in a format that no kernel reads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.tensors import Floats, WeightMatrix
from treadle.workers.files.gguf.model_file import map_bytes
from treadle.workers.models.blocks.declarations import Matrix, Norm, Scalar, Vector
from treadle.workers.models.tensors import ModelTensor

LoadProgress = Callable[[float], None]  # is called with the share of the weights that is loaded, from 0 to 1

_CONVERSION_THREADS = 8
_WEIGHTS_PER_TASK = 1 << 19


class WeightLoader:
    """Reads tensors one at a time, so that the whole file is never in memory beside the backend's copy.

    `total_bytes` is the size of them all in the file.
    """

    def __init__(self, total_bytes: int, progress: LoadProgress) -> None:
        self._progress = progress
        self._total_bytes = total_bytes
        self._loaded_bytes = 0

    def load(self, backend: Backend, declaration: Matrix | Vector | Norm | Scalar) -> object:
        """Load a declaration of weights, as what its class says that it becomes."""
        match declaration:
            case Matrix():
                return self.matrix(backend, declaration.tensor)
            case Vector():
                return backend.vector(self.vector_values(declaration))
            case Norm():
                return backend.norm(self.norm_weights(declaration), declaration.epsilon)
            case Scalar():
                return float(self.floats(declaration.tensor)[0])

    def matrix(self, backend: Backend, tensor: ModelTensor) -> WeightMatrix:
        if tensor.is_transposed:
            blocks = self.floats(tensor).astype(np.float16).view(np.uint8)
        else:
            blocks = _read_converted(tensor) if tensor.needs_conversion else _read_bytes(tensor)
        matrix = backend.matrix(tensor.format, tensor.matrix_shape, blocks)
        self._loaded_bytes += tensor.file_bytes
        self._progress(min(1.0, self._loaded_bytes / self._total_bytes))  # Tied embeddings may be loaded twice.
        return matrix

    def floats(self, tensor: ModelTensor) -> Floats:
        """Return a tensor's values in the host's memory, flattened."""
        values = gguf.quants.dequantize(_read_bytes(tensor), gguf.GGMLQuantizationType[tensor.type])
        if tensor.is_transposed:
            values = values.reshape(-1, tensor.shape[-1], tensor.shape[-2]).swapaxes(1, 2)
        return np.array(values, np.float32, order="C").ravel()

    def vector_values(self, vector: Vector) -> Floats:
        parts = [np.zeros(part, np.float32) if isinstance(part, int) else self.floats(part) for part in vector.parts]
        return np.concatenate(parts)

    def norm_weights(self, norm: Norm) -> Floats:
        weights = self.floats(norm.tensor) if norm.tensor else np.ones(norm.width, np.float32)
        return weights * np.float32(norm.factor)


def _read_bytes(tensor: ModelTensor) -> NDArray[np.uint8]:
    pieces = [map_bytes(piece.path, piece.offset_bytes, piece.size_bytes) for piece in tensor.pieces]
    stored = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    if not tensor.row_slice:
        return stored
    start, rows, period = tensor.row_slice
    row_bytes = tensor.pieces[0].size_bytes // prod(tensor.pieces[0].shape[:-1])
    return stored.reshape(-1, period, row_bytes)[:, start : start + rows].ravel()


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
