"""Handles to what lies on a device: activations, weights, the KV cache and recurrent state.

A backend makes them, and only that backend may look into their `data`.
"""

from dataclasses import dataclass
from typing import Any, Literal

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
MAX_HEAD_DIM = 576
MAX_EXPERTS = 512
MAX_EXPERTS_PER_TOKEN = 16
EXPERT_ALIGNMENT = 16  # each of an expert's matrices must have a multiple of this many rows
LATENT_ALIGNMENT = 16  # a latent cache's head, and each head's rows in `project_heads`, are a multiple of this
DELTA_HEAD_ALIGNMENT = 32  # a delta net's head has a multiple of this many values
MAX_DELTA_HEAD_DIM = 256
MAX_CONVOLUTION_TAPS = 8

# "gelu" is the tanh approximation, "exact_gelu" uses erf, and "quick_gelu" is x · sigmoid(1.702 x).
Activation = Literal["identity", "silu", "gelu", "exact_gelu", "quick_gelu", "sigmoid", "tanh"]
# How a gated block joins its two products: activation(gate) · up. The exception is gpt-oss's "clamped_swiglu", which is
# quick_gelu(min(gate, 7)) · (clamp(up, -7, 7) + 1).
Gating = Literal["identity", "silu", "gelu", "clamped_swiglu"]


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

    def columns(self, start: int = 0, width: int | None = None) -> "Columns":
        """One run of `width` columns from `start`. By default it reaches the end of the row."""
        width = self.width - start if width is None else width
        return Columns(self, start, width, count=1, stride=width)

    def heads(self, head_dim: int, count: int | None = None) -> "Columns":
        """The first `count` heads of each row. By default they fill the row."""
        return Columns(self, 0, head_dim, self.width // head_dim if count is None else count, stride=head_dim)


@dataclass(frozen=True, slots=True)
class Columns:
    """A view [rows, count, width] of a buffer: in each row, `count` runs of columns, such as heads.

    Run i is the `width` columns from `start + i * stride`.
    """

    buffer: DeviceBuffer
    start: int
    width: int
    count: int
    stride: int

    def __post_init__(self) -> None:
        end = self.start + (self.count - 1) * self.stride + self.width
        if self.start < 0 or self.count < 1 or not 0 < self.width <= self.stride or end > self.buffer.width:
            raise ValueError(f"columns {self.start} to {end} are not within a row of {self.buffer.width}")

    def part(self, start: int, width: int) -> "Columns":
        """The `width` columns from `start` within each run."""
        return Columns(self.buffer, self.start + start, width, self.count, self.stride)


@dataclass(frozen=True, slots=True, eq=False)
class WeightMatrix:
    """Weights [rows, columns], still in one of `WEIGHT_FORMATS`."""

    format: str
    rows: int
    columns: int
    data: Any
    # Whether `project` may round these weights and its activations to 16-bit integers, if they are F16 or BF16. That is
    # for a matrix that always meets many rows, and changes a result about as much as rounding activations to F16 would.
    allows_int16: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class WeightVector:
    """Float32 weights that no matmul reads, such as a bias or a convolution's taps."""

    data: Any


# What is added to a matmul's products: one vector for every row, or the first columns of each row's own in a buffer.
Bias = WeightVector | DeviceBuffer


@dataclass(frozen=True, slots=True, eq=False)
class RmsNorm:
    """An RMS norm: x / sqrt(mean(x²) + epsilon) times the weights."""

    epsilon: float
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class LayerNorm:
    """A layer norm: (x - mean(x)) / sqrt(variance(x) + epsilon) times the weights, plus the bias."""

    epsilon: float
    weights: WeightVector
    bias: WeightVector


@dataclass(frozen=True, slots=True, eq=False)
class LayerKvCache:
    """One layer's KV cache, in pages of `PAGE_TOKENS`. Keys and values are each in one of `KV_CACHE_TYPES`.

    A latent cache stores no values. Its keys serve as its values too, and so a row of `qkv` has only Q and K.
    """

    kv_heads: int
    head_dim: int
    key_type: str
    value_type: str | None  # None for a latent cache
    data: Any
    group: int = 0  # its cache group: which of `ForwardBatch.page_tables` lists its pages

    @property
    def is_latent(self) -> bool:
        return self.value_type is None

    @property
    def stored_heads(self) -> int:
        """How many heads of K and V a token has, which follow Q's in a row of `qkv`."""
        return self.kv_heads if self.is_latent else 2 * self.kv_heads


@dataclass(frozen=True, slots=True, eq=False)
class RecurrentState:
    """What one recurrent operation keeps between steps: float32 [slots, width], in an order of the backend's own."""

    slots: int
    width: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class DeltaNetWeights:
    """The shape and the small weights of a gated delta net. `Backend.delta_net` gives the formulas."""

    key_heads: int
    value_heads: int  # a multiple of `key_heads`
    head_dim: int
    # Value head j reads key head j mod key_heads if this is set, and otherwise key head j // (value_heads / key_heads).
    tiles_key_heads: bool
    decay_rates: WeightVector  # [value_heads], all negative
    decay_biases: WeightVector  # [value_heads]

    def __post_init__(self) -> None:
        if self.head_dim % DELTA_HEAD_ALIGNMENT or self.head_dim > MAX_DELTA_HEAD_DIM:
            raise ValueError(f"a delta net cannot have heads of {self.head_dim} values")


@dataclass(frozen=True, slots=True)
class RoutingRule:
    """How a row chooses its experts from the router's logits, and how it weighs them.

    1. An expert's probability is the softmax of all the logits, or the sigmoid of its own.
    2. Its rank comes from that probability plus its `choice_bias`. The lower index wins a tie, and NaN counts as -inf.
    3. With several `groups` of neighbouring experts, only the best `used_groups` take part. A group's worth is its best
       rank value under softmax, and the sum of its best two under sigmoid.
    4. The best `experts_per_token` are chosen. Their weights are their probabilities, divided by the sum of those if
       `renormalises`, and then multiplied by `scale` and by their own `expert_scales`.
    """

    experts_per_token: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalises: bool = True
    scale: float = 1.0
    groups: int = 1
    used_groups: int = 1
    choice_bias: WeightVector | None = None  # [experts]
    expert_scales: WeightVector | None = None  # [experts]

    def __post_init__(self) -> None:
        if not 1 <= self.experts_per_token <= MAX_EXPERTS_PER_TOKEN:
            raise ValueError(f"cannot choose {self.experts_per_token} experts")


@dataclass(frozen=True, slots=True, eq=False)
class ExpertWeights:
    """The weights of a mixture of experts: gated feed-forward blocks, of which each token uses a few.

    The experts are stacked: a matrix has the first expert's rows, then the second expert's, and so on.
    """

    gate: WeightMatrix  # [experts * intermediate size, hidden size]
    up: WeightMatrix  # likewise
    down: WeightMatrix  # [experts * hidden size, intermediate size]
    gating: Gating = "silu"
    biases: tuple[WeightVector, WeightVector, WeightVector] | None = None  # a value for each row of gate, up and down

    def __post_init__(self) -> None:
        if self.count > MAX_EXPERTS:
            raise ValueError(f"{self.count} experts are more than {MAX_EXPERTS}")
        if self.gate.columns % EXPERT_ALIGNMENT or self.down.columns % EXPERT_ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {EXPERT_ALIGNMENT}")

    @property
    def count(self) -> int:
        """How many experts there are."""
        return self.gate.rows // self.down.columns
