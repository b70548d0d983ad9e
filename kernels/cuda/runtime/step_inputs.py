"""The integers that change with each step, such as the batch, and their copies on the device.

A CUDA graph freezes its kernels' arguments. So these lie at fixed addresses, and are uploaded before each replay.
"""

from collections.abc import Callable

import numpy as np

from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.cuda.layouts import WORD_BYTES
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.tensors import Ints, RowCount

# Writes a step's integers to the start of an array, and returns how many it wrote.
FillInput = Callable[[Ints], int]


class StepInput:
    """Up to `size` integers on the device, which `fill` works out anew for each step."""

    def __init__(self, device: CudaDevice, arena: DeviceArena, size: int, fill: FillInput) -> None:
        self.array = arena.zeros(size, np.int32)
        self._pinned = device.pinned(WORD_BYTES * size).view(np.int32)
        self._arena = arena
        self._fill = fill

    def upload(self) -> None:
        count = self._fill(self._pinned)
        self._arena.write(self.array, self._pinned[:count])


def write_row_count(rows: RowCount, out: Ints) -> int:
    """Write how many rows are in use."""
    out[0] = rows.count
    return 1


def write_batch(batch: ForwardBatch, out: Ints) -> int:
    """Write `batch.data`, with its page tables cut to the longest in use and preceded by that length."""
    tables_start = batch.data.size - batch.page_tables.size
    out[:tables_start] = batch.data[:tables_start]

    sequences = batch.sequences.count
    last_position = int(batch.positions[: batch.rows.count].max(initial=0))
    table_pages = pages_for(last_position + 1)
    end = tables_start + 1 + sequences * table_pages
    out[tables_start] = table_pages
    out[tables_start + 1 : end].reshape(sequences, table_pages)[:] = batch.page_tables[:sequences, :table_pages]
    return end


def locate_batch_field(device_batch: DeviceArray, batch: ForwardBatch, field: Ints) -> DeviceArray:
    """Find one of a batch's arrays, such as `batch.positions`, in what `write_batch` wrote."""
    offset_bytes = field.ctypes.data - batch.data.ctypes.data
    return device_batch.after(offset_bytes // WORD_BYTES)
