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
WEIGHT_FORMATS = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"),
)
# The types of the KV cache, each with the bytes that 32 values of one head take. In q8_0 those share a scale.
KV_CACHE_TYPES = {"f16": 64, "q8_0": 34}
MAX_HEAD_DIM = 256
MAX_EXPERTS = 512
MAX_EXPERTS_PER_TOKEN = 16
EXPERT_ALIGNMENT = 16  # each of an expert's matrices must have a multiple of this many rows


class RowCount:
    """How many rows of some buffers are in use. Operations read it when they run, not when they are recorded."""

    def __init__(self, capacity: int, cell: Ints | None = None) -> None:
        """`cell` [1] is where the count is kept. By default it is a new array, and the count starts at `capacity`."""
        self.capacity = capacity
        self.storage = np.full(1, capacity, np.int32) if cell is None else cell

    @property
    def count(self) -> int:
        return int(self.storage[0])

    @count.setter
    def count(self, count: int) -> None:
        if not 0 <= count <= self.capacity:
            raise ValueError(f"{count} rows do not fit in {self.capacity}")
        self.storage[0] = count


@dataclass(frozen=True, slots=True, eq=False)
class DeviceBuffer:
    """Activations or logits: float32 [rows, width]."""

    rows: RowCount
    width: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class WeightMatrix:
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
class RmsNorm:
    """An RMS norm: x / sqrt(mean(x²) + epsilon) times the weights."""

    epsilon: float
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class LayerKvCache:
    """One layer's KV cache, in pages of `PAGE_TOKENS`. Keys and values are each in one of `KV_CACHE_TYPES`."""

    kv_heads: int
    head_dim: int
    key_type: str
    value_type: str
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class ExpertWeights:
    """The weights of a mixture of experts: gated feed-forward blocks, of which each token uses a few.

    The experts are stacked: a matrix has the first expert's rows, then the second expert's, and so on.
    """

    router: WeightMatrix  # [experts, hidden size]
    gate: WeightMatrix  # [experts * intermediate size, hidden size]
    up: WeightMatrix  # likewise
    down: WeightMatrix  # [experts * hidden size, intermediate size]
    experts_per_token: int  # how many experts each token uses

    def __post_init__(self) -> None:
        num_experts = self.router.rows
        if num_experts > MAX_EXPERTS or not 1 <= self.experts_per_token <= min(num_experts, MAX_EXPERTS_PER_TOKEN):
            raise ValueError(f"cannot choose {self.experts_per_token} of {num_experts} experts")
        if self.gate.columns % EXPERT_ALIGNMENT or self.down.columns % EXPERT_ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {EXPERT_ALIGNMENT}")
