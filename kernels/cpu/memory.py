"""Memory for the kernels: zeroed, aligned, and resident only once it is written.

Streaming through small pages is slowed by the TLB, so arrays go in transparent huge pages. But one written byte makes
a whole huge page resident. That costs little at the usual 2 MiB, and a lot at the 32 or 512 MiB of Arm kernels with
16 or 64 KiB pages. Huge pages of those sizes hold only the weights of a model that fills many of them.
"""

import contextlib
import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_SIZE_FILE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
_USUAL_HUGE_PAGE_BYTES = 2 << 20
_LINE_BYTES = 64
_ARENA_BLOCK_BYTES = 256 << 20
_FULL_PAGES_PER_PARTIAL_PAGE = 16  # so that larger huge pages add at most a sixteenth to the weights


def huge_page_bytes() -> int:
    """The size of this kernel's transparent huge pages, or the usual size if it does not say."""
    try:
        return int(_HUGE_PAGE_SIZE_FILE.read_text()) or _USUAL_HUGE_PAGE_BYTES
    except (OSError, ValueError):
        return _USUAL_HUGE_PAGE_BYTES


def untouched(size: int) -> NDArray[np.uint8]:
    """An array of `size` bytes that may be written only in part, as a KV cache or a buffer of activations is."""
    if _is_sanitized():
        return np.zeros(size, np.uint8)
    page_bytes = huge_page_bytes()
    if page_bytes > _USUAL_HUGE_PAGE_BYTES:
        return _in_small_pages(size)
    return _in_huge_pages(size, page_bytes) if size >= page_bytes else _mapped(size, "MADV_NORMAL")


class Arena:
    """Lays arrays end to end, so that small matrices share huge pages and a step reads them as one stream."""

    def __init__(self) -> None:
        self._left: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._taken_bytes = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        """An array of `size` bytes, all of which the caller will write."""
        if _is_sanitized():
            return untouched(size)
        if size > len(self._left):
            self._left = self._new_block(max(size, _ARENA_BLOCK_BYTES))
        taken, self._left = self._left[:size], self._left[size + -size % _LINE_BYTES :]
        self._taken_bytes += size
        return taken

    def _new_block(self, least_bytes: int) -> NDArray[np.uint8]:
        """A block wastes the unwritten part of the last page that is used in it."""
        page_bytes = huge_page_bytes()
        worthwhile_bytes = _FULL_PAGES_PER_PARTIAL_PAGE * page_bytes
        if page_bytes <= _USUAL_HUGE_PAGE_BYTES or self._taken_bytes >= worthwhile_bytes:
            return _in_huge_pages(max(least_bytes, worthwhile_bytes), page_bytes)
        return _in_small_pages(least_bytes)


def _in_huge_pages(size: int, page_bytes: int) -> NDArray[np.uint8]:
    array = _mapped(size + page_bytes, "MADV_HUGEPAGE")
    start = -array.ctypes.data % page_bytes
    return array[start : start + size]


def _in_small_pages(size: int) -> NDArray[np.uint8]:
    """The advice is for a kernel that is set to use huge pages always."""
    return _mapped(size, "MADV_NOHUGEPAGE")


def _mapped(size: int, advice: str) -> NDArray[np.uint8]:
    memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)[:size]


def _is_sanitized() -> bool:
    """AddressSanitizer knows the bounds only of what came from malloc."""
    return "ASAN_OPTIONS" in os.environ
