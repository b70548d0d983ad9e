"""A recorded step: what to upload before it, its launches, and a CUDA graph of them for each size of batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from treadle.kernels.backend import Batch, Ints, Rows, pages_for
from treadle.kernels.cuda.device import Device
from treadle.kernels.cuda.memory import Array, Memory

MAX_GRAPH_ROWS = 256  # a larger step takes so long that its launches hide behind it
# The fewest rows that `bucket` gives to each graph: 1, 9, 17, 33 and so on.
FEWEST_GRAPH_ROWS: tuple[int, ...] = (1, *(1 + (8 << power) for power in range(16) if (8 << power) < MAX_GRAPH_ROWS))


def bucket(rows: Rows) -> int:
    """How many rows a grid must cover, rounded up so that few graphs serve every count."""
    count = rows.count
    if count == 0 or count > MAX_GRAPH_ROWS:
        return count
    return min(rows.capacity, max(8, 1 << (count - 1).bit_length()))


class Mirror:
    """Integers that change with each step. `fill` writes them to pinned memory, and says how many there are."""

    def __init__(self, device: Device, memory: Memory, size: int, fill: Callable[[Ints], int]) -> None:
        self.array = memory.zeros(size, np.int32)
        self._host, self._memory, self._fill = device.pinned(4 * size).view(np.int32), memory, fill

    def upload(self) -> None:
        self._memory.write(self.array, self._host[: self._fill(self._host)])


def copy_batch(out: Ints, batch: Batch) -> int:
    """The batch as it is, but for its page tables, which are cut to the longest in use and led by that length."""
    head, sequences = batch.data.size - batch.pages.size, batch.sequences.count
    length = pages_for(int(batch.positions[: batch.rows.count].max(initial=0)) + 1)
    end = head + 1 + sequences * length
    out[:head], out[head] = batch.data[:head], length
    out[head + 1 : end].reshape(sequences, length)[:] = batch.pages[:sequences, :length]
    return end


def within(twin: Array, batch: Batch, part: Ints) -> Array:
    """Where a part of a batch is in its twin."""
    return twin.after((part.ctypes.data - batch.data.ctypes.data) // 4)


@dataclass(eq=False)
class Program:
    """A launch runs for the bucket of its `Rows`, and not at all for none."""

    device: Device
    use_graphs: bool
    mirrors: list[Mirror] = field(default_factory=list)
    launches: list[tuple[Rows, Callable[[int], None]]] = field(default_factory=list)
    _rows: dict[Rows, None] = field(default_factory=dict)
    _graphs: dict[tuple[int, ...], Callable[[], None]] = field(default_factory=dict)

    def add(self, rows: Rows, launch: Callable[[int], None]) -> None:
        self.launches.append((rows, launch))
        self._rows[rows] = None

    def __call__(self) -> None:
        self.device.synchronize()  # The last step's uploads may still be reading the pinned memory.
        for mirror in self.mirrors:
            mirror.upload()
        buckets = tuple(map(bucket, self._rows))
        if not any(buckets):
            return
        if not self.use_graphs or max(buckets) > MAX_GRAPH_ROWS:
            self._launch()
            return
        if buckets not in self._graphs:
            self._graphs[buckets] = self.device.capture(self._launch)
        self._graphs[buckets]()

    def _launch(self) -> None:
        buckets = {rows: bucket(rows) for rows in self._rows}
        for rows, launch in self.launches:
            if buckets[rows]:
                launch(buckets[rows])
