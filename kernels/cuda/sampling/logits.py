"""The sampling half of `Backend` on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import MAX_CANDIDATES, Buffer, Floats, Ints
from treadle.kernels.cuda.device import Device
from treadle.kernels.cuda.launcher import Kernels
from treadle.kernels.cuda.layouts import LOGITS, ROWS, STAGING_BYTES, divide_up
from treadle.kernels.cuda.memory import Memory, Staging
from treadle.kernels.cuda.sources import Variant

_EDITS_AT_ONCE = STAGING_BYTES // 32
_ROWS_AT_ONCE = STAGING_BYTES // (16 * MAX_CANDIDATES)


class CudaLogits:
    """Only operations with a result wait for the device."""

    def __init__(self, gpu: Device, planned_bytes: int) -> None:
        self.gpu, self.memory = gpu, Memory(gpu, planned_bytes)
        self._kernels, self._staging = Kernels(gpu), Staging(gpu, self.memory)

    def copy_rows(self, out: Buffer, logits: Buffer, rows: Ints) -> None:
        self._call(ROWS, "copy_rows", (len(rows), divide_up(out.width, 256)), out.data, logits.data, out.width, rows)

    def read_row(self, logits: Buffer, row: int) -> Floats:
        values = np.empty(logits.width, np.float32)
        self.memory.read(values, logits.data.after(row * logits.width))
        return values

    def guide(self, logits: Buffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        self._for_rows("guide", logits, rows, negative_rows, scales)

    def mask(self, logits: Buffer, rows: Ints, allowed: Ints) -> None:
        step = max(1, STAGING_BYTES // logits.width)
        for first in range(0, len(rows), step):
            self._for_values("mask_tokens", logits, rows[first : first + step], allowed[first : first + step])

    def divide(self, logits: Buffer, rows: Ints, divisors: Floats) -> None:
        self._for_values("divide", logits, rows, divisors)

    def edit(self, logits: Buffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        for first in range(0, len(rows), _EDITS_AT_ONCE):
            some = [each[first : first + _EDITS_AT_ONCE] for each in (rows, tokens, divisors, biases)]
            self._call(ROWS, "edit", (divide_up(len(some[0]), 256),), logits.data, logits.width, len(some[0]), *some)

    def pick(self, logits: Buffer, rows: Ints, tokens: Ints) -> Floats:
        out, grid = np.empty(len(rows), np.float32), (divide_up(len(rows), 256),)
        self._call(ROWS, "pick", grid, logits.data, logits.width, len(rows), rows, tokens, results=[out])
        return out

    def log_sum_exp(self, logits: Buffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._for_rows("log_sum_exp", logits, rows, results=[out])
        return out

    def deviation(self, logits: Buffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._for_rows("deviation", logits, rows, results=[out])
        return out

    def top_k(self, logits: Buffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        if not 1 <= k <= MAX_CANDIDATES:
            raise ValueError(f"k is {k}, but must be from 1 to {MAX_CANDIDATES}")
        tokens, values = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            self._for_rows("top_k", logits, rows[some], k, results=[tokens[some], values[some]])
        return tokens, values

    def cut(self, logits: Buffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        self._for_rows("cut", logits, rows, top_k, top_p, depths, min_keep)

    def draw(self, logits: Buffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.empty(len(rows), np.int32)
        self._for_rows("draw", logits, rows, uniforms, results=[tokens])
        return tokens

    def _for_values(self, name: str, logits: Buffer, rows: Ints, values: NDArray[Any]) -> None:
        self._call(ROWS, name, (len(rows), divide_up(logits.width, 256)), logits.data, logits.width, rows, values)

    def _for_rows(
        self, name: str, logits: Buffer, rows: Ints, *arguments: object, results: list[NDArray[Any]] | None = None
    ) -> None:
        self._call(LOGITS, name, (len(rows),), logits.data, logits.width, rows, *arguments, results=results)

    def _call(
        self,
        variant: Variant,
        name: str,
        grid: tuple[int, ...],
        *arguments: object,
        results: list[NDArray[Any]] | None = None,
    ) -> None:
        """Launch with a twin in place of each NumPy array, and then those of `results`, which are brought back."""
        if not grid[0]:
            return
        twins = iter(self._staging.place([each for each in arguments if isinstance(each, np.ndarray)], results or []))
        placed = [next(twins) if isinstance(each, np.ndarray) else each for each in arguments]
        outputs = list(twins)
        self._kernels[variant][name](grid, *placed, *outputs)
        if results:
            self._staging.fetch(results, outputs)
