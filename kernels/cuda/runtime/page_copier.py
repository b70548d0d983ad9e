"""The `PageCopier` of layers on a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.page_copier import PageData, PagedMemory, byte_ranges
from treadle.kernels.tensors import RecurrentState


class CudaPageCopier:
    """Queues one copy for each layer and each run of consecutive pages, on the stream that the steps run on.

    Reads land in pinned buffers, so that the caller does not wait. The buffers are kept for later reads.
    """

    def __init__(self, device: CudaDevice, layers: Sequence[PagedMemory]) -> None:
        self._device = device
        self._addresses = [layer.data.address for layer in layers]
        self._layer_bytes = [_page_bytes(layer) for layer in layers]
        self.page_bytes = sum(self._layer_bytes)
        self._spare_buffers: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by their room in pages

    def read(self, pages: Sequence[int]) -> Callable[[], PageData]:
        room_pages = 1 << (len(pages) - 1).bit_length()
        spare = self._spare_buffers[room_pages]
        buffer = spare.pop() if spare else self._device.pinned(room_pages * self.page_bytes)
        parts = byte_ranges([len(pages) * size_bytes for size_bytes in self._layer_bytes])
        layers = [buffer[part].reshape(len(pages), -1) for part in parts]
        for host, address in self._copies(pages, layers):
            self._device.queue_download(host, address)
        wait_for_copies = self._device.mark()

        def collect() -> PageData:
            wait_for_copies()
            data = np.concatenate(layers, axis=1)
            spare.append(buffer)
            return data

        return collect

    def write(self, pages: Sequence[int], data: PageData) -> None:
        layers = [np.ascontiguousarray(data[:, columns]) for columns in byte_ranges(self._layer_bytes)]
        for host, address in self._copies(pages, layers):
            self._device.upload(address, host)

    def _copies(self, pages: Sequence[int], layers: list[PageData]) -> Iterator[tuple[PageData, int]]:
        """Pair the rows of each layer's array on the host with their address on the device, a run at a time."""
        for _, run in groupby(range(len(pages)), key=lambda row: pages[row] - row):
            rows = list(run)
            for layer, address in zip(layers, self._addresses, strict=True):
                yield layer[rows[0] : rows[-1] + 1], address + pages[rows[0]] * layer.shape[1]


def _page_bytes(layer: PagedMemory) -> int:
    if isinstance(layer, RecurrentState):
        return layer.width * np.float32().itemsize
    return layouts.page_bytes(layer.kv_heads, layer.head_dim, layer.key_type, layer.value_type)
