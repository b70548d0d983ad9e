"""Reads the GGUF metadata under an architecture's prefix, such as `llama.block_count`, and checks its range."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError


@dataclass(frozen=True, slots=True)
class ArchitectureKeys:
    """A file's keys, by their names without the prefix. A missing or bad value raises ModelError."""

    file: ModelFile
    architecture: str

    def full_name(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.file.metadata

    def integer(self, name: str, *, default: int | None = None, minimum: int = 1, maximum: int = 1 << 20) -> int:
        """Read an integer, which is required unless it has a default. A per-layer array must hold one value."""
        key = self.full_name(name)
        stored = self.file.metadata.get(key)
        if isinstance(stored, np.ndarray) and stored.size and stored.dtype.kind in "iu":
            if stored.min() != stored.max():
                raise ModelError(f"{self.file.path}: {key} differs between layers, which is not supported")
            value = int(stored[0])
        elif default is None:
            value = self.file.integer(key)
        else:
            value = self.file.integer(key, default)
        if not minimum <= value <= maximum:
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be from {minimum} to {maximum}")
        return value

    def positive(self, name: str) -> float:
        """Read a required number that is above 0."""
        key = self.full_name(name)
        value = self._checked(key, self.file.number(key))
        if not value:
            raise ModelError(f"{self.file.path}: {key} is 0, but must be above 0")
        return value

    def non_negative(self, name: str, default: float = 0.0) -> float:
        """Read an optional number that is above 0, or is 0 for off."""
        key = self.full_name(name)
        return self._checked(key, self.file.number(key, default))

    def _checked(self, key: str, value: float) -> float:
        if not (isfinite(value) and value >= 0):
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be above 0")
        return value
