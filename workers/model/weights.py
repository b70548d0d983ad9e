"""Moves a file's tensors to a backend."""

from collections.abc import Callable

import numpy as np

from treadle.kernels.backend import Backend, Floats, Matrix, Norm
from treadle.workers.model.gguf_file import ModelFile


class WeightLoader:
    """Reads one tensor at a time, so that the file is never resident beside its copy. `progress` gets 0 to 1."""

    def __init__(self, file: ModelFile, norm_epsilon: float, progress: Callable[[float], None]) -> None:
        self._file = file
        self._norm_epsilon = norm_epsilon
        self._progress = progress
        self._total_bytes = sum(tensor.size_bytes for tensor in file.tensors.values())
        self._loaded_bytes = 0

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._file.tensors

    def matrix(self, backend: Backend, name: str) -> Matrix:
        tensor = self._file.tensors[f"{name}.weight"]
        rows, columns = tensor.shape
        matrix = backend.matrix(tensor.type, (rows, columns), self._file.read(tensor.name))
        self._loaded_bytes += tensor.size_bytes
        self._progress(min(1.0, self._loaded_bytes / self._total_bytes))
        return matrix

    def norm(self, backend: Backend, name: str) -> Norm:
        return backend.norm(self.vector(name), self._norm_epsilon)

    def vector(self, name: str) -> Floats:
        tensor = self._file.tensors[f"{name}.weight"]
        raw = self._file.read(tensor.name)
        if tensor.type == "BF16":
            return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return raw.view("<f2" if tensor.type == "F16" else "<f4").astype(np.float32)
