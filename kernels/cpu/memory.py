"""Memory for the kernels: zeroed, aligned, and resident only once it is written."""

import contextlib
import mmap
import os

import numpy as np
from numpy.typing import NDArray

_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_ARENA_BYTES = 256 << 20


def untouched(size: int) -> NDArray[np.uint8]:
    """`size` bytes, in huge pages if there are enough of them: streaming through small ones is slowed by the TLB."""
    if _is_sanitized():
        return np.zeros(size, np.uint8)
    slack = _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES else 0
    memory = mmap.mmap(-1, max(1, size + slack), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if slack:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % slack if slack else 0
    return array[start : start + size]


class Arena:
    """Lays arrays end to end, so that small matrices share huge pages and a step reads them as one stream."""

    def __init__(self) -> None:
        self._left: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if _is_sanitized():
            return untouched(size)
        if size > len(self._left):
            self._left = untouched(max(size, _ARENA_BYTES))
        taken, self._left = self._left[:size], self._left[size + -size % _LINE_BYTES :]
        return taken


def _is_sanitized() -> bool:
    """AddressSanitizer knows the bounds only of what came from malloc."""
    return "ASAN_OPTIONS" in os.environ
