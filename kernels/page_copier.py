"""Copies whole pages of the KV cache, and slots of recurrent state, between a device and the host."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.tensors import LayerKvCache, RecurrentState

PagedMemory = LayerKvCache | RecurrentState  # A state slot counts as a page.
PageData = NDArray[np.uint8]  # [pages, page_bytes], in an order that only the same kernels can read


class PageCopier(Protocol):
    """The pages of some layers that share their page numbers. A page's bytes are those of each layer, end to end.

    The thread that launches steps calls it. A copy comes after the steps that were launched before it, and before any
    that is launched later.
    """

    page_bytes: int

    def read(self, pages: Sequence[int]) -> Callable[[], PageData]:
        """Start copying pages to the host. Return a function that waits for them, which any thread may call, once."""

    def write(self, pages: Sequence[int], data: PageData) -> None:
        """Replace pages by what `read` gave. `data` need not be contiguous."""


class HostPageCopier:
    """The `PageCopier` of layers in the host's memory. Each of `layers` is [pages, bytes]."""

    def __init__(self, layers: Sequence[PageData]) -> None:
        self._layers = list(zip(layers, byte_ranges([layer.shape[1] for layer in layers]), strict=True))
        self.page_bytes = sum(layer.shape[1] for layer in layers)

    def read(self, pages: Sequence[int]) -> Callable[[], PageData]:
        data = np.empty((len(pages), self.page_bytes), np.uint8)
        indices = _as_index(pages)
        for layer, columns in self._layers:
            data[:, columns] = layer[indices]
        return lambda: data

    def write(self, pages: Sequence[int], data: PageData) -> None:
        indices = _as_index(pages)
        for layer, columns in self._layers:
            layer[indices] = data[:, columns]


class JoinedPageCopier:
    """The `PageCopier` of layers that lie in several places, each of which has a copier of its own."""

    def __init__(self, parts: Sequence[PageCopier]) -> None:
        self._parts = list(zip(parts, byte_ranges([part.page_bytes for part in parts]), strict=True))
        self.page_bytes = sum(part.page_bytes for part in parts)

    def read(self, pages: Sequence[int]) -> Callable[[], PageData]:
        waits = [part.read(pages) for part, _ in self._parts]
        if len(waits) == 1:
            return waits[0]
        return lambda: np.concatenate([wait() for wait in waits], axis=1)

    def write(self, pages: Sequence[int], data: PageData) -> None:
        for part, columns in self._parts:
            part.write(pages, data[:, columns])


def byte_ranges(sizes: Sequence[int]) -> list[slice]:
    """Return where parts of these sizes lie, when they are put end to end."""
    return [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _as_index(pages: Sequence[int]) -> slice | NDArray[np.intp]:
    """Return a slice if the pages are consecutive, since NumPy then copies them once and not twice."""
    run = range(pages[0], pages[0] + len(pages))
    return slice(run.start, run.stop) if list(pages) == list(run) else np.array(pages, np.intp)
