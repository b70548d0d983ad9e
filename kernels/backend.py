"""The interface between the one forward pass and the devices that run it.

Every backend but the reference keeps the seed's promise: a row's result depends, bit for bit, on that row's
inputs alone, and never on the other rows, their number or the number of threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.rope import STREAMS, Rope

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu"]  # the second by its tanh approximation

PAGE_TOKENS = 16
MAX_HEAD_DIM = 256
MAX_CANDIDATES = 1024  # the largest k of `Backend.top_k`; a wider row stays on the device, for `cut` and `draw`
FORMATS = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"),
)
MAX_EXPERTS, MAX_USED_EXPERTS = 512, 16
EXPERT_ALIGNMENT = 16  # of the rows of each of an expert's matrices
CACHE_TYPES = {"f16": 64, "q8_0": 34}  # the bytes of 32 values of one head, which in q8_0 share a scale
MAX_LOGIT = 1e37  # where an edit stops a finite logit, so that the difference of two stays finite


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Rows:
    """How many rows of some buffers are in use. Operations read it when they run, not when they are recorded."""

    def __init__(self, capacity: int, cell: Ints | None = None) -> None:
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


class Batch:
    """One step's tokens, flat, in arrays that stay in place so that a recorded step finds them again."""

    def __init__(self, max_tokens: int, max_sequences: int, max_pages: int, max_outputs: int) -> None:
        sizes = [
            1,
            1,
            1,
            *[max_tokens] * 3,
            STREAMS * max_tokens,
            max_outputs,
            max_sequences + 1,
            max_sequences * max_pages,
        ]
        self.data = np.zeros(sum(sizes), np.int32)  # one block, which a device can take in one copy
        parts = iter(np.split(self.data, np.cumsum(sizes)))
        self.rows = Rows(max_tokens, next(parts))
        self.sequences = Rows(max_sequences, next(parts))
        self.outputs = Rows(max_outputs, next(parts))
        self.tokens = next(parts)  # [rows]
        self.positions = next(parts)  # [rows]
        self.owners = next(parts)  # [rows] each row's sequence
        self.streams = next(parts).reshape(STREAMS, max_tokens)  # for a `Rope` with streams; `add` leaves them
        self.output_rows = next(parts)  # [outputs] the rows that need logits
        self.starts = next(parts)  # [sequences + 1] each sequence's first row
        self.pages = next(parts).reshape(max_sequences, max_pages)  # [sequences, pages]

    def clear(self) -> None:
        self.data[:3] = 0

    def add(self, tokens: Sequence[int], position: int, pages: Sequence[int], outputs: int) -> None:
        """Append a sequence's `tokens`, the first at `position`, and ask for logits after its last `outputs`."""
        start, sequence, output = self.data[:3].tolist()
        end = start + len(tokens)
        if len(pages) < pages_for(position + len(tokens)):
            raise ValueError(f"{len(pages)} pages do not hold {position + len(tokens)} tokens")
        self.rows.count, self.sequences.count, self.outputs.count = end, sequence + 1, output + outputs
        self.tokens[start:end] = tokens
        self.positions[start:end] = range(position, position + len(tokens))
        self.owners[start:end] = sequence
        self.output_rows[output : output + outputs] = range(end - outputs, end)
        self.starts[sequence + 1] = end
        self.pages[sequence, : len(pages)] = pages


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """float32 [rows, width] on a device. In this and the next four, `data` is the backend's own business."""

    rows: Rows
    width: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Weights [rows, columns], still in one of `FORMATS`."""

    format: str
    rows: int
    columns: int
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Bias:
    """What is added to each row of a product."""

    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """An RMS norm: x / sqrt(mean(x²) + epsilon) times the weights."""

    epsilon: float
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Cache:
    """One layer's K and V, in pages of `PAGE_TOKENS`, each in one of `CACHE_TYPES`."""

    kv_heads: int
    head_dim: int
    key_type: str
    value_type: str
    data: Any


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """Gated feed-forward blocks, of which each row uses a few. A matrix has the first one's rows, then the next's."""

    router: Matrix  # [experts, width]
    gate: Matrix  # [experts * inner width, width]
    up: Matrix  # likewise
    down: Matrix  # [experts * width, inner width]
    used: int

    def __post_init__(self) -> None:
        if not 1 <= self.used <= min(self.router.rows, MAX_USED_EXPERTS) or self.router.rows > MAX_EXPERTS:
            raise ValueError(f"cannot choose {self.used} of {self.router.rows} experts")
        if self.gate.columns % EXPERT_ALIGNMENT or self.down.columns % EXPERT_ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {EXPERT_ALIGNMENT}")


class Backend(Protocol):
    """One device's operations. They write into buffers that the caller owns. One thread uses a backend at a time."""

    device: str
    kernels: str
    free_rows: int  # rows whose arithmetic takes as long as reading the weights once: what drafts can spend
    slowest_flops: float  # far below any such device that is still working: a slower step has hung
    warm_up_rows: tuple[int, ...]  # the fewest rows that use each graph; empty if the backend needs no warm-up

    def close(self) -> None: ...

    # Memory.

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> Matrix:
        """Load weights from their bytes in a GGUF file. The result does not refer to `blocks`."""

    def norm(self, weights: Floats, epsilon: float) -> Norm: ...

    def bias(self, values: Floats) -> Bias: ...

    def cache(
        self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16"
    ) -> Cache: ...

    def buffer(self, rows: Rows, width: int) -> Buffer: ...

    def write(self, buffer: Buffer, values: Floats) -> None:
        """Replace the buffer's first rows."""

    def read(self, buffer: Buffer) -> Floats:
        """Copy out the rows in use."""

    # The forward pass. Each of these runs at once, unless it is being recorded.

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats `operations` on what the buffers, `Rows` and `Batch` then hold."""

    def embed(self, out: Buffer, table: Matrix, batch: Batch, scale: float = 1.0) -> None:
        """out[row] = scale · table[batch.tokens[row]]"""

    def project(
        self,
        out: Buffer,
        x: Buffer,
        matrices: Sequence[Matrix],
        norm: Norm | None = None,
        add: bool = False,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        """Multiply norm(x) by up to three matrices, and write or add the products to `out`, side by side.

        A product first gets the `bias`, which is as wide as `out`, and then becomes cap · tanh(product / cap).
        A `cap` of 0 is off.
        """

    def project_gated(
        self,
        out: Buffer,
        x: Buffer,
        gate: Matrix,
        up: Matrix,
        norm: Norm | None = None,
        activation: Activation = "silu",
    ) -> None:
        """out = activation(gate · norm(x)) * (up · norm(x))"""

    def add_normed(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        """out += norm(x)"""

    def add_experts(self, x: Buffer, experts: Experts, norm: Norm) -> None:
        """With n = norm(x), add to x each chosen expert's down · (silu(gate · n) * (up · n)), times its share.

        A row chooses the `used` best of router · n, where the lower index wins a tie and NaN counts as -inf. Their
        shares are the softmax of those scores alone. The backend finds its own room for what lies between.
        """

    def rope_store(
        self, qkv: Buffer, cache: Cache, rope: Rope, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> None:
        """Rotate Q in place, and write the rotated K, and V, to their pages. A row of `qkv` is Q, K, V by head.

        `norms` are first applied to each head of Q and of K. They have one epsilon.
        """

    def fetch(self, qkv: Buffer, cache: Cache, source: Batch) -> None:
        """Read back into `qkv` the K and V at each row's position in `source`, which has as many rows. Q stays."""

    def attend(
        self, out: Buffer, qkv: Buffer, cache: Cache, scale: float, batch: Batch, window: int = 0, cap: float = 0.0
    ) -> None:
        """Causal attention of each row's Q over its sequence's pages. Neighbouring heads share a KV head.

        A row sees the last `window` positions, its own among them. Scaled scores are capped as in `project`.
        For both, 0 is off.
        """

    def gather(self, out: Buffer, x: Buffer, batch: Batch) -> None:
        """out[i] = x[batch.output_rows[i]]"""

    # Sampling. `rows` [n] names distinct rows of `logits`, and every other array has one value for each of them.
    # Tokens are ranked by logit, and the lower id wins a tie. NaN counts as -inf.

    def copy_rows(self, out: Buffer, logits: Buffer, rows: Ints) -> None:
        """out[rows] = logits[rows]"""

    def read_row(self, logits: Buffer, row: int) -> Floats: ...

    def guide(self, logits: Buffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        """With both rows through log-softmax: row = negative + scale · (row - negative)."""

    def mask(self, logits: Buffer, rows: Ints, allowed: Ints) -> None:
        """Set to -inf each token t whose bit, allowed[i, t // 32] >> t % 32, is 0."""

    def edit(self, logits: Buffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        """Divide single logits (multiply, if negative), then add a bias. Rows may repeat, but no (row, token)."""

    def divide(self, logits: Buffer, rows: Ints, divisors: Floats) -> None: ...

    def cut(self, logits: Buffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        """Set to -inf what top-k (off at 0) drops, then what top-p (off at 1) drops or lies more than `depths` below
        the best (off at inf). The last two spare the best `min_keep`.
        """

    def pick(self, logits: Buffer, rows: Ints, tokens: Ints) -> Floats:
        """Return logits[rows, tokens]."""

    def log_sum_exp(self, logits: Buffer, rows: Ints) -> Floats: ...

    def deviation(self, logits: Buffer, rows: Ints) -> Floats:
        """Return the population standard deviation of each row's finite logits, or 0 if it has none."""

    def top_k(self, logits: Buffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        """Return the best tokens [n, k] in order, and their logits. Where finite ones run out: token 0 and -inf."""

    def draw(self, logits: Buffer, rows: Ints, uniforms: Floats) -> Ints:
        """Return the first token, by id, at which the softmax's running sum passes the uniform; -1 if none can."""
