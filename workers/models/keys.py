"""Reads the GGUF metadata under an architecture's prefix, such as `llama.block_count`, and checks its range."""

from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError


@dataclass(frozen=True, slots=True)
class ArchitectureKeys:
    """A file's keys, by their names without the prefix. A missing or bad value raises ModelError."""

    file: ModelFile
    architecture: str
    layer: int | None = None  # whose value to take from an array that has one for each layer

    def full_name(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.file.metadata

    def integer(self, name: str, *, default: int | None = None, minimum: int = 1, maximum: int = 1 << 20) -> int:
        """Read an integer, which is required unless it has a default.

        From an array it takes the layer's value, or with no layer the largest.
        """
        key = self.full_name(name)
        stored = self.file.metadata.get(key)
        if isinstance(stored, np.ndarray) and stored.size and stored.dtype.kind in "iu":
            value = int(stored.max() if self.layer is None else self._layer_value(key, stored))
        elif default is None:
            value = self.file.integer(key)
        else:
            value = self.file.integer(key, default)
        if not minimum <= value <= maximum:
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be from {minimum} to {maximum}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self.file.flag(self.full_name(name), default)

    def layer_flag(self, name: str) -> bool:
        """Read the layer's value from a required array of flags."""
        key = self.full_name(name)
        stored = self.file.metadata.get(key)
        if not isinstance(stored, np.ndarray):
            raise ModelError(f"{self.file.path}: {key} must be an array, with a value for each layer")
        return bool(self._layer_value(key, stored))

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

    def _layer_value(self, key: str, stored: NDArray[Any]) -> Any:
        """An array may also cover the blocks that only draft, or leave them to be like the last layer."""
        blocks = self.file.integer(self.full_name("block_count"))
        layers = blocks - self.file.integer(self.full_name("nextn_predict_layers"), 0)
        if len(stored) not in (layers, blocks):
            raise ModelError(f"{self.file.path}: {key} has {len(stored)} values for {layers} layers")
        return stored[min(self.layer or 0, len(stored) - 1)]

    def _checked(self, key: str, value: float) -> float:
        if not (isfinite(value) and value >= 0):
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be above 0")
        return value
