"""The little that the backend asks of a GPU. CuPy provides it, and so does the emulator that the tests run on."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Dimensions = tuple[int, int, int]
Argument = np.uint64 | np.int32 | np.float32  # an address, an int or a float


class Device(Protocol):
    """One GPU with one queue. Work runs in the order given, and only `download` and `synchronize` wait for it."""

    name: str

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> int:
        """The address of zeroed memory, aligned to 256 bytes, which lasts until `close`. Raises MemoryError."""

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        """Host memory that the device can copy by itself."""

    def upload(self, address: int, host: NDArray[Any]) -> None:
        """A pinned array must not change until the next wait. Any other is free again on return."""

    def download(self, host: NDArray[Any], address: int) -> None: ...

    def synchronize(self) -> None: ...

    def compile(self, source: str) -> Callable[[str], object]:
        """Returns a way to find the source's kernels by name."""

    def launch(self, kernel: object, grid: Dimensions, threads: int, arguments: tuple[Argument, ...]) -> None: ...

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Returns a graph of the launches, without running them. Their grids and arguments are frozen in it."""

    def close(self) -> None: ...
