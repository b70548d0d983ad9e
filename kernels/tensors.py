"""Handles to what lies on a device: activations, weights and the KV cache.

A backend makes them, and only that backend may look into their `data`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Arrays on the host.
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

# The formats of weights that every backend computes with, by their names in GGUF.
FORMATS = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"),
)
# The types of the KV cache, each with the bytes that 32 values of one head take. In q8_0 those share a scale.
CACHE_TYPES = {"f16": 64, "q8_0": 34}
MAX_HEAD_DIM = 256
MAX_EXPERTS = 512
MAX_USED_EXPERTS = 16  # by one token
EXPERT_ALIGNMENT = 16  # of the rows of each of an expert's matrices


class Rows:
    """How many rows of some buffers are in use. Operations read it when they run, not when they are recorded."""

    def __init__(self, capacity: int, cell: Ints | None = None) -> None:
        """`cell` [1] is where the count is kept. Without one, the count has its own and starts at `capacity`."""
        self.capacity = capacity
        self.cell = np.full(1, capacity, np.int32) if cell is None else cell

    @property
    def count(self) -> int:
        return int(self.cell[0])

    @count.setter
    def count(self, count: int) -> None:
        if not 0 <= count <= self.capacity:
            raise ValueError(f"{count} rows do not fit in {self.capacity}")
        self.cell[0] = count


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """Activations or logits: float32 [rows, width]."""

    rows: Rows
    width: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Weights [rows, columns], still in one of `WEIGHT_FORMATS`."""

    format: str
    rows: int
    columns: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Bias:
    """A vector that is added to each row of a product."""

    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """An RMS norm: x / sqrt(mean(x²) + epsilon) times the weights."""

    epsilon: float
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Cache:
    """One layer's KV cache, in pages of `PAGE_TOKENS`. Keys and values are each in one of `KV_CACHE_TYPES`."""

    kv_heads: int
    head_dim: int
    key_type: str
    value_type: str
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """The weights of a mixture of experts: gated feed-forward blocks, of which each token uses a few.

    The experts are stacked: a matrix has the first one's rows, then the next one's.
    """

    router: Matrix  # [experts, hidden size]
    gate: Matrix  # [experts * intermediate size, hidden size]
    up: Matrix  # likewise
    down: Matrix  # [experts * hidden size, intermediate size]
    used: int  # how many experts each token uses

    def __post_init__(self) -> None:
        num_experts = self.router.rows
        if num_experts > MAX_EXPERTS or not 1 <= self.used <= min(num_experts, MAX_USED_EXPERTS):
            raise ValueError(f"cannot choose {self.used} of {num_experts} experts")
        if self.gate.columns % EXPERT_ALIGNMENT or self.down.columns % EXPERT_ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {EXPERT_ALIGNMENT}")
