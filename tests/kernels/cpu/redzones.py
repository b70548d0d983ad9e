"""A pytest plugin that shows AddressSanitizer the bounds of each array from the CPU backend's own allocator.

The sanitizer knows the bounds only of what came from malloc, and kernels/cpu/memory.py cuts arrays out of mappings.
So each array is asked of that allocator with a redzone on either side, which is then poisoned.
"""

import ctypes
import sys
import weakref

import pytest

from treadle.kernels.cpu import memory

REDZONE_BYTES = 1024  # a multiple of the cache line, so that arrays keep their alignment


class Redzones:
    """Puts poisoned redzones around arrays, and notes which allocators gave them."""

    def __init__(self):
        runtime = ctypes.CDLL(None)  # The sanitizer is preloaded.
        self._poison = runtime["__asan_poison_memory_region"]
        self._unpoison = runtime["__asan_unpoison_memory_region"]
        self._is_poisoned = runtime["__asan_address_is_poisoned"]
        self._poison.argtypes = self._unpoison.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._is_poisoned.argtypes = (ctypes.c_void_p,)
        self.allocators_used = set()

    def around(self, allocate):
        """Wrap a function or method whose last argument is a size in bytes."""

        def allocate_with_redzones(*arguments):
            *leading, size_bytes = arguments
            block = allocate(*leading, size_bytes + 2 * REDZONE_BYTES)
            start = block.ctypes.data + REDZONE_BYTES
            end = start + size_bytes
            for redzone in (start - REDZONE_BYTES, end):
                self._poison(redzone, REDZONE_BYTES)
                # Poison would outlive the mapping, and something else may be mapped at its address.
                weakref.finalize(block.base, self._unpoison, redzone, REDZONE_BYTES)
            assert self._is_poisoned(start - 1)
            assert self._is_poisoned(end)
            self.allocators_used.add(allocate.__name__)
            return block[REDZONE_BYTES : REDZONE_BYTES + size_bytes]

        return allocate_with_redzones


assert "treadle.kernels.cpu.backend" not in sys.modules, "the backend has already imported the bare allocator"
_redzones = Redzones()
memory.allocate_lazily = _redzones.around(memory.allocate_lazily)
memory.WeightArena.allocate = _redzones.around(memory.WeightArena.allocate)


@pytest.fixture(scope="session", autouse=True)
def both_allocators_are_watched():
    yield
    assert len(_redzones.allocators_used) == 2
