"""What a block may declare that it needs on its device. Equal declarations on one device are one allocation."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, Literal, TypeVar

from treadle.kernels.rope import Rope
from treadle.kernels.tensors import DeviceBuffer, LayerKvCache, RecurrentState, RmsNorm, WeightMatrix, WeightVector
from treadle.workers.models.tensors import ModelTensor

Loaded = TypeVar("Loaded")
# Which operation reads a matrix: `project` or `project_gated`, `embed`, `mix_experts` or `project_heads`.
MatrixUse = Literal["matmul", "lookup", "experts", "heads"]


class Declaration(Generic[Loaded]):
    """Something that a block needs. `Loaded` is what it becomes on a device."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Matrix(Declaration[WeightMatrix]):
    """Weights [rows, columns], or a stack of them, such as a layer's experts."""

    tensor: ModelTensor
    use: MatrixUse = field(default="matmul", compare=False)  # Tied embeddings are one matrix with two uses.

    @property
    def rows(self) -> int:
        return self.tensor.matrix_shape[0]

    @property
    def columns(self) -> int:
        return self.tensor.matrix_shape[1]

    def split(self, *rows: int) -> tuple["Matrix", ...]:
        """Split it into parts of this many rows. If it has more rows, the pattern repeats, as for each head."""
        starts = accumulate(rows, initial=0)
        tensors = (self.tensor.take_rows(start, count, sum(rows)) for start, count in zip(starts, rows, strict=False))
        return tuple(Matrix(tensor, self.use) for tensor in tensors)


@dataclass(frozen=True, slots=True)
class Vector(Declaration[WeightVector]):
    """Tensors as float32, end to end. A number among the `parts` stands for that many zeros."""

    parts: tuple[ModelTensor | int, ...]

    @property
    def length(self) -> int:
        return sum(part if isinstance(part, int) else part.size for part in self.parts)


@dataclass(frozen=True, slots=True)
class Norm(Declaration[RmsNorm]):
    """An RMS norm, whose weights are `factor` times the `tensor`'s, or times 1 if it has none."""

    tensor: ModelTensor | None
    width: int
    epsilon: float
    factor: float = 1.0


@dataclass(frozen=True, slots=True)
class Table(Declaration[DeviceBuffer]):
    """Weights [rows, width] as float32, from which `gather` takes rows, such as the embeddings of positions."""

    tensor: ModelTensor


@dataclass(frozen=True, slots=True)
class Scalar(Declaration[float]):
    """A tensor of one value, which stays on the host."""

    tensor: ModelTensor


@dataclass(frozen=True, slots=True)
class Buffer(Declaration[DeviceBuffer]):
    """Activations [rows, width]. Layers that give the same name and width share it."""

    name: str
    width: int
    holds_outputs: bool = False  # It has only the rows that need logits, and not all of a step's.


@dataclass(frozen=True, slots=True)
class LayerRope(Declaration[Rope]):
    """A layer's RoPE, as far as it differs from the model's settings."""

    dims: int  # how many of a head's values rotate
    own_base: float = 0.0  # If it is not 0, the layer uses this base, and ignores the model's settings and factors.
    is_off: bool = False
    # YaRN's amplitude is divided by 1 + 0.1 · amplitude_divisor_slope · ln(factor).
    amplitude_divisor_slope: float = 0.0
    rounds_yarn_ramp: bool = True  # to whole pairs
    # Q is multiplied by 1 + query_temperature · ln(1 + position // query_temperature_tokens).
    query_temperature: float = 0.0
    query_temperature_tokens: int = 0

    def query_scale_count(self, positions: int) -> int:
        """How many different factors Q has over this many positions, or 0 if it has none."""
        return -(-positions // self.query_temperature_tokens) if self.query_temperature else 0


@dataclass(frozen=True, slots=True)
class KvCache(Declaration[LayerKvCache]):
    """The pages of one layer, with what a context shift needs to move them. Later layers may read them too."""

    layer: int
    heads: int  # of Q
    kv_heads: int
    head_dim: int
    rope: LayerRope
    window_tokens: int = 0  # 0 is full attention
    is_latent: bool = False
    holds_hidden_states: bool = False  # for an MTP head, as mtp.py says. Nothing attends over them

    @property
    def qkv(self) -> Buffer:
        """The buffer from which the pages are written: Q, K and V, or only Q and K for a latent cache."""
        stored_heads = self.kv_heads if self.is_latent else 2 * self.kv_heads
        return Buffer("qkv", (self.heads + stored_heads) * self.head_dim)


@dataclass(frozen=True, slots=True)
class State(Declaration[RecurrentState]):
    """The state slots of one recurrent operation of one layer."""

    layer: int
    name: str
    width: int  # float32 values in each slot
