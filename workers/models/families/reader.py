"""Declares a file's tensors for the blocks that use them, and checks each one's shape and type on the way."""

from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

from treadle.workers.models.blocks.declarations import Buffer, Matrix, MatrixUse, Norm, Vector
from treadle.workers.models.families.architecture import Architecture
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.models.rope import RopeSettings
from treadle.workers.models.tensors import ModelTensor, is_loadable_matrix_type
from treadle.workers.protocol.errors import ModelError

VECTOR_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class ModelReader:
    """One file's keys and tensors, or those of one of its layers. Whatever is missing or wrong raises ModelError.

    A tensor's name is given without the layer's prefix, and without `.weight` unless the method says otherwise.
    """

    keys: ArchitectureKeys
    family: Architecture
    tensors: dict[str, ModelTensor]
    num_layers: int
    hidden_size: int
    norm_epsilon: float
    rope_dims: int
    rope: RopeSettings
    layer: int = 0
    prefix: str = ""
    known_names: set[str] = field(default_factory=set)  # of the tensors that were asked for, by any layer

    def for_layer(self, layer: int) -> Self:
        return replace(self, keys=replace(self.keys, layer=layer), layer=layer, prefix=f"blk.{layer}.")

    @property
    def residual(self) -> Buffer:
        return Buffer("residual", self.hidden_size)

    def scale(self, name: str) -> float:
        """Read a key such as `residual_scale`, which is 1 unless the architecture has such keys."""
        return (self.keys.non_negative(name) or 1.0) if self.family.has_scale_keys else 1.0

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.keys.file.path}: {reason}")

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return f"{self.prefix}{name}{suffix}" in self.tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape in the file, or () if it is not there."""
        tensor = self.tensors.get(f"{self.prefix}{name}.weight")
        return tensor.shape if tensor else ()

    def ignore(self, *names: str) -> None:
        """Let the file have these weights, though nothing uses them."""
        self.known_names.update(f"{self.prefix}{name}.weight" for name in names)

    def matrix(self, name: str, *shape: int, use: MatrixUse = "matmul") -> Matrix:
        tensor = self._tensor(f"{name}.weight", shape)
        if not is_loadable_matrix_type(tensor.type):
            self.refuse(f"the tensor {tensor.name} is {tensor.type}, a type that is not supported")
        return Matrix(tensor, use)

    def floats(self, full_name: str, *shape: int) -> ModelTensor:
        """Return a tensor that is not quantised. Its name is given with its suffix."""
        tensor = self._tensor(full_name, shape)
        if tensor.type not in VECTOR_FORMATS:
            self.refuse(f"the tensor {tensor.name} is {tensor.type}, a type that is not supported")
        return tensor

    def vector(self, full_name: str, *shape: int) -> Vector:
        """Its name is given with its suffix."""
        return Vector((self.floats(full_name, *shape),))

    def norm(self, name: str, width: int = 0) -> Norm:
        """Its width is the hidden size, unless it is given."""
        width = width or self.hidden_size
        return Norm(self.floats(f"{name}.weight", width), width, self.norm_epsilon)

    def bias(self, **rows_by_name: int) -> Vector | None:
        """Return the biases of some matrices side by side, with zeros for one that has none, or None if all do."""
        parts = [
            self.floats(f"{name}.bias", rows) if self.has(name, ".bias") else rows
            for name, rows in rows_by_name.items()
        ]
        return None if all(isinstance(part, int) for part in parts) else Vector(tuple(parts))

    def check_all_known(self) -> None:
        """Refuse any tensor that no block asked for. Ignoring it would silently give wrong answers."""
        for name in self.tensors:
            if name not in self.known_names:
                self.refuse(f"the tensor {name!r} is not supported in a {self.keys.architecture} model")

    def _tensor(self, full_name: str, shape: tuple[int, ...]) -> ModelTensor:
        name = self.prefix + full_name
        if name not in self.tensors:
            self.refuse(f"the tensor {name} is missing")
        tensor = self.tensors[name]
        if tensor.shape != shape:
            self.refuse(f"the tensor {name} has shape {tensor.shape}, not {shape}")
        self.known_names.add(name)
        return tensor
