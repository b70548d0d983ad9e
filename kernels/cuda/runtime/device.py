"""The interface to a GPU. CuPy implements it, and so does the emulator that the tests run on."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

GridSize = tuple[int, int, int]
KernelArgument = np.uint64 | np.int32 | np.float32  # an address, an int or a float


class CudaDevice(Protocol):
    """One GPU with one stream. Work runs in the order given, and only `download` and `synchronize` wait for it."""

    name: str

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> int:
        """Return the address of zeroed memory, aligned to 256 bytes, that lasts until `close`. Raises MemoryError."""

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        """Allocate page-locked host memory, which the device can copy while the host goes on."""

    def upload(self, address: int, host: NDArray[Any]) -> None:
        """Queue a copy to the device. If `host` is pinned, it must not change until the next wait. Otherwise it may."""

    def download(self, host: NDArray[Any], address: int) -> None:
        """Copy from the device, and wait for the copy."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def compile(self, source: str) -> Callable[[str], object]:
        """Compile a CUDA text, and return a function that finds its kernels by name."""

    def launch(self, kernel: object, grid: GridSize, threads: int, arguments: tuple[KernelArgument, ...]) -> None:
        """Queue a kernel, with `threads` in each block. Nothing is checked here: launcher.py does that."""

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches as a CUDA graph, and return its replay. Their grids and arguments are frozen in it."""

    def close(self) -> None:
        """Wait for queued work, and free every allocation."""
