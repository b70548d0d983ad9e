"""The sampling half of `Backend` on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.cuda.layouts import STAGING_BYTES, divide_up
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArena, StagingBuffer
from treadle.kernels.cuda.runtime.sources import KernelVariant
from treadle.kernels.cuda.runtime.variants import LOGIT_EDIT_KERNELS, LOGIT_KERNELS
from treadle.kernels.sampling import MAX_CANDIDATES
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints

# A launch's arrays fill at most half of the staging buffer: an edit takes 16 bytes, and a candidate 8.
_EDITS_PER_LAUNCH = STAGING_BYTES // 32
_TOP_K_ROWS_PER_LAUNCH = STAGING_BYTES // (16 * MAX_CANDIDATES)


class CudaLogits:
    """The operations on logits that `SamplingBackend` describes. Only those with a result wait for the device.

    `CudaBackend` adds the forward pass, and shares the device, arena, kernels and staging buffer that are set up here.
    """

    def __init__(self, gpu: CudaDevice, planned_bytes: int) -> None:
        self.gpu = gpu
        self.memory = DeviceArena(gpu, planned_bytes)
        self._kernels = KernelCache(gpu)
        self._staging = StagingBuffer(gpu, self.memory)

    def copy_rows(self, out: DeviceBuffer, logits: DeviceBuffer, rows: Ints) -> None:
        grid = len(rows), divide_up(out.width, ELEMENTWISE_THREADS)
        self._launch(LOGIT_EDIT_KERNELS, "copy_rows", grid, out.data, logits.data, out.width, rows)

    def read_row(self, logits: DeviceBuffer, row: int) -> Floats:
        values = np.empty(logits.width, np.float32)
        self.memory.read(values, logits.data.after(row * logits.width))
        return values

    def guide(self, logits: DeviceBuffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        self._launch_per_row("guide", logits, rows, negative_rows, scales)

    def mask(self, logits: DeviceBuffer, rows: Ints, allowed: Ints) -> None:
        rows_per_launch = max(1, STAGING_BYTES // logits.width)
        for first in range(0, len(rows), rows_per_launch):
            chunk = slice(first, first + rows_per_launch)
            self._launch_per_logit("mask_tokens", logits, rows[chunk], allowed[chunk])

    def divide(self, logits: DeviceBuffer, rows: Ints, divisors: Floats) -> None:
        self._launch_per_logit("divide", logits, rows, divisors)

    def edit(self, logits: DeviceBuffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        for first in range(0, len(rows), _EDITS_PER_LAUNCH):
            edits = [column[first : first + _EDITS_PER_LAUNCH] for column in (rows, tokens, divisors, biases)]
            count = len(edits[0])
            grid = (divide_up(count, ELEMENTWISE_THREADS),)
            self._launch(LOGIT_EDIT_KERNELS, "edit", grid, logits.data, logits.width, count, *edits)

    def pick(self, logits: DeviceBuffer, rows: Ints, tokens: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        grid = (divide_up(len(rows), ELEMENTWISE_THREADS),)
        self._launch(
            LOGIT_EDIT_KERNELS, "pick", grid, logits.data, logits.width, len(rows), rows, tokens, results=[out]
        )
        return out

    def log_sum_exp(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._launch_per_row("log_sum_exp", logits, rows, results=[out])
        return out

    def deviation(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._launch_per_row("deviation", logits, rows, results=[out])
        return out

    def top_k(self, logits: DeviceBuffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        if not 1 <= k <= MAX_CANDIDATES:
            raise ValueError(f"k is {k}, but must be from 1 to {MAX_CANDIDATES}")
        tokens = np.empty((len(rows), k), np.int32)
        values = np.empty((len(rows), k), np.float32)
        for first in range(0, len(rows), _TOP_K_ROWS_PER_LAUNCH):
            chunk = slice(first, first + _TOP_K_ROWS_PER_LAUNCH)
            self._launch_per_row("top_k", logits, rows[chunk], k, results=[tokens[chunk], values[chunk]])
        return tokens, values

    def cut(self, logits: DeviceBuffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        self._launch_per_row("cut", logits, rows, top_k, top_p, depths, min_keep)

    def draw(self, logits: DeviceBuffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.empty(len(rows), np.int32)
        self._launch_per_row("draw", logits, rows, uniforms, results=[tokens])
        return tokens

    def _launch_per_logit(self, name: str, logits: DeviceBuffer, rows: Ints, values: NDArray[Any]) -> None:
        """Launch a kernel of edits.cu with a thread for each logit of `rows`. `values` has an entry for each row."""
        grid = len(rows), divide_up(logits.width, ELEMENTWISE_THREADS)
        self._launch(LOGIT_EDIT_KERNELS, name, grid, logits.data, logits.width, rows, values)

    def _launch_per_row(
        self, name: str, logits: DeviceBuffer, rows: Ints, *arguments: object, results: list[NDArray[Any]] | None = None
    ) -> None:
        """Launch a kernel of logits.cu with a block for each of `rows`."""
        self._launch(LOGIT_KERNELS, name, (len(rows),), logits.data, logits.width, rows, *arguments, results=results)

    def _launch(
        self,
        variant: KernelVariant,
        name: str,
        grid: tuple[int, ...],
        *arguments: object,
        results: list[NDArray[Any]] | None = None,
    ) -> None:
        """Launch a kernel, staging each NumPy array among `arguments` on the device.

        The kernel's last parameters are its outputs, which are downloaded to `results`.
        """
        if grid[0] == 0:
            return
        host_inputs = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        staged = iter(self._staging.upload(host_inputs, results or []))
        inputs = [next(staged) if isinstance(argument, np.ndarray) else argument for argument in arguments]
        outputs = list(staged)
        self._kernels[variant][name](grid, *inputs, *outputs)
        if results:
            self._staging.download(results, outputs)
