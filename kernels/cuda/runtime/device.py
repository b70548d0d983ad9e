"""The interface to a GPU. CuPy implements it, and so does the emulator that the tests run on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

GridSize = tuple[int, int, int]
KernelArgument = np.uint64 | np.int32 | np.float32  # an address, an int or a float
WaitForMark = Callable[[], None]


class CudaDevice(Protocol):
    """One GPU. Work runs in the order given, and only `download`, `synchronize` and a mark wait for it."""

    name: str
    multiprocessors: int
    has_unified_memory: bool  # the host counts the GPU's memory as its own RAM, as on a GB10, a Jetson or a GH200

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> int:
        """Return the address of zeroed memory, aligned to 256 bytes, that lasts until `close`. Raises MemoryError."""

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        """Allocate page-locked host memory, which the device can copy while the host goes on."""

    def upload(self, address: int, host: NDArray[Any]) -> None:
        """Queue a copy to the device. If `host` is pinned, it must not change until the copy is waited for."""

    def download(self, host: NDArray[Any], address: int) -> None:
        """Copy from the device, and wait for the copy."""

    def queue_download(self, host: NDArray[Any], address: int) -> None:
        """Queue a copy from the device to pinned memory, which must not be read until the copy is waited for."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def mark(self) -> WaitForMark:
        """Return a function that waits for the work that is queued now, and for none that is queued later."""

    def side_stream(self) -> AbstractContextManager[None]:
        """Give the block a stream of its own, which does not wait for the work queued before. Leaving waits for it."""

    def compile(self, source: str) -> Callable[[str], object]:
        """Compile a CUDA text, and return a function that finds its kernels by name."""

    def launch(self, kernel: object, grid: GridSize, threads: int, arguments: tuple[KernelArgument, ...]) -> None:
        """Queue a kernel, with `threads` in each block. Nothing is checked here: launcher.py does that."""

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches as a CUDA graph, and return its replay. Their grids and arguments are frozen in it."""

    def close(self) -> None:
        """Wait for queued work, and free every allocation."""
