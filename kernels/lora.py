"""The operands of the LoRA operations: how an adapter is packed, and which adapters each sequence of a step uses.

An adapter adds B · (A · x) to the product of some of a model's matrices, which are its targets. The model numbers them.
All backends read one packed form, which is counted in lines of `LINE_BYTES`:

    table   a `PAIR_ENTRY` for each target of the model, padded to a whole line
    A       float16 [rank / 16, columns, 16], for each target that the adapter has
    B       float16 [rows / 16, rank, 16], likewise

So a matrix lies in strips of 16 rows, the last padded with zeros, and a line is one column of a strip. Each output's
sum then has a lane of its own, and takes its terms in one order.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.tensors import Floats

STRIP_ROWS = 16
LINE_BYTES = 2 * STRIP_ROWS
MAX_ADAPTERS = 8  # that one sequence uses at once
MAX_TOTAL_RANK = 512  # of those adapters together, each rank rounded up to whole strips
MAX_TARGETS = 3  # in one operation
LOW_RANK_WIDTH = MAX_TARGETS * MAX_TOTAL_RANK  # of the buffer between `lora_shrink` and `lora_expand`
NO_ADAPTER = -1

# A rank of 0 means that the adapter leaves the target alone. The lines are counted from the adapter's first.
PAIR_ENTRY = np.dtype([("rank", "<i4"), ("a_line", "<i4"), ("b_line", "<i4"), ("factor", "<f4")])
_USE_ENTRY = np.dtype([("first_line", "<i4"), ("scale", "<f4")])


class LoraPair(NamedTuple):
    """What an adapter adds to one matrix: factor · b · a"""

    a: Floats  # [rank, columns]
    b: Floats  # [rows, rank]
    factor: float


class LoraUse(NamedTuple):
    """An adapter that a sequence uses: where it lies in the pool, and what its products are multiplied by."""

    first_line: int
    scale: float


class LoraTarget(NamedTuple):
    """A matrix that adapters may add to."""

    number: int
    rows: int


class LoraBatch:
    """The adapters of each sequence in `batch`. Like that, it stays in place from step to step."""

    def __init__(self, batch: ForwardBatch) -> None:
        self.batch = batch
        # [sequences, MAX_ADAPTERS] as `LoraUse`. A sequence's list ends at the first `NO_ADAPTER`.
        self.uses = np.zeros((batch.sequences.capacity, MAX_ADAPTERS), _USE_ENTRY)
        self.uses["first_line"] = NO_ADAPTER
        self.data = self.uses.view(np.int32).ravel()

    def fill(self, uses_by_sequence: Sequence[Sequence[LoraUse]]) -> None:
        """Give each of the batch's sequences its adapters. Their products are added in the order given."""
        self.uses[: len(uses_by_sequence)] = NO_ADAPTER, 0
        for sequence, uses in enumerate(uses_by_sequence):
            for index, use in enumerate(uses):
                self.uses[sequence, index] = use


@dataclass(frozen=True, slots=True, eq=False)
class LoraPool:
    """A device's memory for packed adapters, and the record of which of them a step uses."""

    batch: LoraBatch
    data: Any


def padded_to_strips(rows: int) -> int:
    return -(-rows // STRIP_ROWS) * STRIP_ROWS


def packed_bytes(target_count: int, shapes: Iterable[tuple[int, int, int]]) -> int:
    """The size of a packed adapter whose pairs have these `shapes`, each (rows, columns, rank)."""
    values = sum(padded_to_strips(rank) * columns + padded_to_strips(rows) * rank for rows, columns, rank in shapes)
    return -(-target_count * PAIR_ENTRY.itemsize // LINE_BYTES) * LINE_BYTES + 2 * values


def pack_adapter(target_count: int, pairs: Mapping[int, LoraPair]) -> NDArray[np.uint8]:
    """Pack `pairs`, which go by their targets' numbers and must be finite."""
    shapes = [(len(pair.b), pair.a.shape[1], len(pair.a)) for pair in pairs.values()]
    packed = np.zeros(packed_bytes(target_count, shapes), np.uint8)
    table = packed[: target_count * PAIR_ENTRY.itemsize].view(PAIR_ENTRY)
    lines = packed.view(np.float16).reshape(-1, STRIP_ROWS)
    next_line = packed_bytes(target_count, []) // LINE_BYTES
    for number, pair in sorted(pairs.items()):
        factor = pair.factor
        first_lines = []
        for matrix in (pair.a, pair.b):
            strips, divisor = _to_strips(matrix)
            lines[next_line : next_line + len(strips)] = strips
            first_lines.append(next_line)
            next_line += len(strips)
            factor *= divisor
        table[number] = len(pair.a), *first_lines, factor
    return packed


def unpack_pair(packed: NDArray[np.uint8], number: int, rows: int, columns: int) -> LoraPair:
    """Read back one target's pair from the bytes that start with a packed adapter. Its rank may be 0."""
    rank, a_line, b_line, factor = np.frombuffer(packed, PAIR_ENTRY, 1, number * PAIR_ENTRY.itemsize)[0].tolist()

    def matrix(line: int, height: int, width: int) -> Floats:
        padded_height = padded_to_strips(height)
        halves = np.frombuffer(packed, np.float16, padded_height * width, line * LINE_BYTES)
        strips = halves.reshape(padded_height // STRIP_ROWS, width, STRIP_ROWS)
        return strips.swapaxes(1, 2).reshape(padded_height, width)[:height].astype(np.float32)

    return LoraPair(matrix(a_line, rank, columns), matrix(b_line, rows, rank), factor)


def _to_strips(matrix: Floats) -> tuple[Floats, float]:
    """Return a matrix's lines [n, 16], and the power of two that they were divided by.

    That brings the largest value near 2^14, so that float16 neither overflows nor loses the small values of a young B.
    """
    rows, columns = matrix.shape
    _, exponent = np.frexp(np.abs(matrix).max())
    divisor = 2.0 ** max(int(exponent) - 14, -40)
    padded = np.zeros((padded_to_strips(rows), columns), np.float32)
    np.multiply(matrix, np.float32(1 / divisor), out=padded[:rows])
    return padded.reshape(-1, STRIP_ROWS, columns).swapaxes(1, 2).reshape(-1, STRIP_ROWS), divisor
