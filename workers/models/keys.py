"""The metadata under an architecture's prefix, read within bounds."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError


@dataclass(frozen=True, slots=True)
class Keys:
    file: ModelFile
    prefix: str

    def has(self, name: str) -> bool:
        return f"{self.prefix}.{name}" in self.file.metadata

    def count(self, name: str, default: int | None = None, most: int = 1 << 20, least: int = 1) -> int:
        key = f"{self.prefix}.{name}"
        each_layer = self.file.metadata.get(key)
        if isinstance(each_layer, np.ndarray) and each_layer.size and each_layer.dtype.kind in "iu":
            if each_layer.min() != each_layer.max():
                raise ModelError(f"{self.file.path}: {key} differs between layers, which is not supported")
            value = int(each_layer[0])
        else:
            value = self.file.integer(key) if default is None else self.file.integer(key, default)
        if not least <= value <= most:
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be from {least} to {most}")
        return value

    def positive(self, name: str) -> float:
        if not (value := self.unless_zero(name, self.file.number(f"{self.prefix}.{name}"))):
            raise ModelError(f"{self.file.path}: {self.prefix}.{name} is 0, but must be above 0")
        return value

    def unless_zero(self, name: str, default: float = 0.0) -> float:
        """A number that is positive, or 0 for off."""
        key = f"{self.prefix}.{name}"
        value = self.file.number(key, default)
        if not (isfinite(value) and value >= 0):
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be above 0")
        return value
