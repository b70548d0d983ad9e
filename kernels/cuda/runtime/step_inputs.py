"""The integers that change with each step, such as the batch, and their copies on the device.

A CUDA graph freezes its kernels' arguments. So these lie at fixed addresses, and are uploaded before each replay.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.cuda.layouts import TABLES_HEADER_INTS, WORD_BYTES
from treadle.kernels.cuda.runtime.device import CudaDevice, WaitForMark
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.device_sampling import STEPS_IN_FLIGHT
from treadle.kernels.tensors import Ints, RowCount

# Writes a step's integers to the start of an array, and returns how many it wrote.
FillInput = Callable[[Ints], int]


class PinnedUploads:
    """An array of `size` integers on the device, which the host can fill for a step while the last is still queued.

    The device takes each upload in its turn, so one array there is enough. The host takes turns with pinned buffers.
    """

    def __init__(self, device: CudaDevice, arena: DeviceArena, size: int) -> None:
        self.array = arena.zeros(size, np.int32)
        self._device = device
        self._arena = arena
        # The buffer to fill next comes first. Each has the means to wait for its last upload.
        self._buffers: deque[tuple[Ints, WaitForMark]] = deque(
            (device.pinned(WORD_BYTES * size).view(np.int32), lambda: None) for _ in range(STEPS_IN_FLIGHT)
        )

    def next_buffer(self) -> Ints:
        """Return the buffer [size] for the next upload, once no earlier upload can still be reading it."""
        buffer, wait_for_upload = self._buffers[0]
        wait_for_upload()
        return buffer

    def upload(self, count: int) -> None:
        """Queue the copy of that buffer's first `count` integers."""
        buffer, _ = self._buffers.popleft()
        self._arena.write(self.array, buffer[:count])
        self._buffers.append((buffer, self._device.mark()))


class StepInput:
    """Up to `size` integers on the device, which `fill` works out anew for each step."""

    def __init__(self, device: CudaDevice, arena: DeviceArena, size: int, fill: FillInput) -> None:
        self._uploads = PinnedUploads(device, arena, size)
        self._fill = fill
        self.array = self._uploads.array

    def upload(self) -> None:
        self._uploads.upload(self._fill(self._uploads.next_buffer()))


def write_row_count(rows: RowCount, out: Ints) -> int:
    """Write how many rows are in use."""
    out[0] = rows.count
    return 1


def write_batch(batch: ForwardBatch, out: Ints) -> int:
    """Write `batch.data`, with its page tables cut to the longest in use and laid out as cache.cuh says."""
    tables_start = batch.data.size - batch.page_tables.size
    out[:tables_start] = batch.data[:tables_start]

    sequences = batch.sequences.count
    last_position = int(batch.positions[: batch.rows.count].max(initial=0))
    table_pages = pages_for(last_position + 1)
    tables = batch.page_tables[:, :sequences, :table_pages].swapaxes(0, 1)
    start = tables_start + TABLES_HEADER_INTS
    end = start + tables.size
    out[tables_start:start] = table_pages, len(batch.page_tables)
    out[start:end].reshape(tables.shape)[:] = tables
    return end


def locate_batch_field(device_batch: DeviceArray, batch: ForwardBatch, field: Ints) -> DeviceArray:
    """Find one of a batch's arrays, such as `batch.positions`, in what `write_batch` wrote."""
    offset_bytes = field.ctypes.data - batch.data.ctypes.data
    return device_batch.after(offset_bytes // WORD_BYTES)
