"""Memory for the kernels: zeroed, aligned, and resident only once it is written.

Streaming through small pages is slowed by the TLB, so arrays go in transparent huge pages. But one written byte makes
a whole huge page resident. That costs little at the usual 2 MiB, and a lot at the 32 or 512 MiB of Arm kernels with
16 or 64 KiB pages. Huge pages that large are used only for weights, and only once a model has filled many of them.
"""

import contextlib
import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_SIZE_FILE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
_USUAL_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64
_ARENA_BLOCK_BYTES = 256 << 20
_FULL_PAGES_PER_PARTIAL_PAGE = 16  # so that larger huge pages add at most a sixteenth to the weights


def huge_page_bytes() -> int:
    """The size of this kernel's transparent huge pages, or the usual size if it does not say."""
    try:
        return int(_HUGE_PAGE_SIZE_FILE.read_text()) or _USUAL_HUGE_PAGE_BYTES
    except (OSError, ValueError):
        return _USUAL_HUGE_PAGE_BYTES


def allocate_lazily(size_bytes: int) -> NDArray[np.uint8]:
    """Allocate bytes that may be written only in part, as a KV cache or a buffer of activations is."""
    page_bytes = huge_page_bytes()
    if page_bytes > _USUAL_HUGE_PAGE_BYTES:
        return _in_small_pages(size_bytes)
    if size_bytes >= page_bytes:
        return _in_huge_pages(size_bytes, page_bytes)
    return _mapped(size_bytes, "MADV_NORMAL")


class WeightArena:
    """Allocates a model's weights end to end, so that small matrices share huge pages and are read as one stream."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)  # the rest of the newest block
        self._allocated_bytes = 0

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """Allocate bytes, all of which the caller will write."""
        if size_bytes > len(self._free):
            self._free = self._new_block(max(size_bytes, _ARENA_BLOCK_BYTES))
        array = self._free[:size_bytes]
        padding_bytes = -size_bytes % _CACHE_LINE_BYTES
        self._free = self._free[size_bytes + padding_bytes :]
        self._allocated_bytes += size_bytes
        return array

    def _new_block(self, min_bytes: int) -> NDArray[np.uint8]:
        """Map at least `min_bytes`, in huge pages if the unwritten part of the last one would be a small waste."""
        page_bytes = huge_page_bytes()
        worthwhile_bytes = _FULL_PAGES_PER_PARTIAL_PAGE * page_bytes
        if page_bytes <= _USUAL_HUGE_PAGE_BYTES or self._allocated_bytes >= worthwhile_bytes:
            return _in_huge_pages(max(min_bytes, worthwhile_bytes), page_bytes)
        return _in_small_pages(min_bytes)


def _in_huge_pages(size_bytes: int, page_bytes: int) -> NDArray[np.uint8]:
    """Map an array that starts on a huge page."""
    array = _mapped(size_bytes + page_bytes, "MADV_HUGEPAGE")
    start = -array.ctypes.data % page_bytes
    return array[start : start + size_bytes]


def _in_small_pages(size_bytes: int) -> NDArray[np.uint8]:
    """Map an array that gets no huge pages, even from a kernel that is set to use them always."""
    return _mapped(size_bytes, "MADV_NOHUGEPAGE")


def _mapped(size_bytes: int, advice: str) -> NDArray[np.uint8]:
    """Map anonymous memory. `advice` is the name of one of `mmap`'s constants for madvise."""
    memory = mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)[:size_bytes]
