"""Moves a file's tensors to a backend."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend, Bias, Floats, Matrix, Norm
from treadle.workers.files.gguf.model_file import ModelFile, map_bytes
from treadle.workers.models.tensors import Tensor, arrange

_CONVERSION_THREADS = 8
_WEIGHTS_A_TASK = 1 << 19


class WeightLoader:
    """Reads one tensor at a time, so that the file is never resident beside its copy. `progress` gets 0 to 1."""

    def __init__(self, file: ModelFile, norm_epsilon: float, progress: Callable[[float], None]) -> None:
        self._tensors = arrange(file.tensors)
        self._norm_epsilon = norm_epsilon
        self._progress = progress
        self._total_bytes = sum(tensor.size_bytes for tensor in file.tensors.values())
        self._loaded_bytes = 0

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

    def matrix(self, backend: Backend, name: str) -> Matrix:
        tensor = self._tensors[f"{name}.weight"]
        blocks = _read(tensor) if tensor.format == tensor.type else _converted(tensor)
        matrix = backend.matrix(tensor.format, tensor.matrix_shape, blocks)
        self._loaded_bytes += tensor.file_bytes
        self._progress(min(1.0, self._loaded_bytes / self._total_bytes))
        return matrix

    def norm(self, backend: Backend, name: str) -> Norm:
        return backend.norm(self.vector(name), self._norm_epsilon)

    def bias(self, backend: Backend, names: list[str]) -> Bias:
        """Those of the named matrices, side by side, with zeros for one that has none."""
        parts = [
            _floats(bias)
            if (bias := self._tensors.get(f"{name}.bias"))
            else np.zeros(self._tensors[f"{name}.weight"].shape[0], np.float32)
            for name in names
        ]
        return backend.bias(np.concatenate(parts))

    def vector(self, name: str) -> Floats:
        return _floats(self._tensors[f"{name}.weight"])


def _read(tensor: Tensor) -> NDArray[np.uint8]:
    pieces = [map_bytes(piece.path, piece.offset_bytes, piece.size_bytes) for piece in tensor.pieces]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _floats(tensor: Tensor) -> Floats:
    return np.array(gguf.quants.dequantize(_read(tensor), gguf.GGMLQuantizationType[tensor.type]), np.float32)


def _converted(tensor: Tensor) -> NDArray[np.uint8]:
    (rows, columns), kinds = tensor.matrix_shape, gguf.GGMLQuantizationType
    blocks, out = _read(tensor).reshape(rows, -1), np.empty((rows, tensor.format_bytes // rows), np.uint8)
    step = max(1, _WEIGHTS_A_TASK // columns)

    def convert(first: int) -> None:
        with np.errstate(all="ignore"):  # Scales that are not finite stay so, as they do in any other format.
            weights = gguf.quants.dequantize(blocks[first : first + step], kinds[tensor.type])
            out[first : first + step] = gguf.quants.quantize(weights, kinds[tensor.format])

    convert(0)  # alone, since a format builds its tables on first use
    with ThreadPoolExecutor(_CONVERSION_THREADS) as threads:
        list(threads.map(convert, range(step, rows, step)))
    return out.ravel()
