"""Implements `CudaDevice` on a real GPU, through CuPy.

This is the only module that imports CuPy, and it uses no array arithmetic, cuBLAS or memory pool.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray
from psutil import virtual_memory

from treadle.kernels.cuda.runtime.device import GridSize, KernelArgument, WaitForMark
from treadle.kernels.cuda.runtime.sources import COMPILE_OPTIONS

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def gpu_count() -> int:
    """How many GPUs this process can see."""
    return int(runtime.getDeviceCount())


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Keep the garbage collector from running while a CUDA graph is captured.

    Collecting an old backend frees its pinned memory, which waits for the device, and a wait can spoil a capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CupyDevice:
    """A real GPU as a `CudaDevice`. `architecture` is its compute capability: 90 for sm_90."""

    def __init__(self, index: int) -> None:
        self._index = index
        properties = runtime.getDeviceProperties(index)
        self.name = bytes(properties["name"]).decode()
        self.architecture = 10 * int(properties["major"]) + int(properties["minor"])
        self.multiprocessors = int(properties["multiProcessorCount"])
        self._is_integrated = bool(properties["integrated"])
        self.has_unified_memory = self._is_integrated or bool(properties["pageableMemoryAccessUsesHostPageTables"])
        runtime.setDevice(index)
        self._stream = cupy.cuda.Stream(non_blocking=True)  # The default stream cannot be captured.
        # Its blocks start ahead of a forward pass's blocks that are still waiting. The driver clamps the priority.
        self._side_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._allocations: list[int] = []

    def free_bytes(self) -> int:
        if self._is_integrated:  # CUDA counts the file cache as taken, though the system would give it up.
            return int(virtual_memory().available)
        self._make_current()
        return int(runtime.memGetInfo()[0])

    def allocate(self, size_bytes: int) -> int:
        self._make_current()
        try:
            address = int(runtime.malloc(size_bytes))
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"{self.name} has no room for {size_bytes >> 20} MiB more") from None
        self._allocations.append(address)
        runtime.memsetAsync(address, 0, size_bytes, self._stream.ptr)
        return address

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        self._make_current()
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size_bytes), 0)
        return np.frombuffer(memory, np.uint8, size_bytes)

    def upload(self, address: int, host: NDArray[Any]) -> None:
        self._make_current()
        runtime.memcpyAsync(address, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    def download(self, host: NDArray[Any], address: int) -> None:
        self.queue_download(host, address)
        self._stream.synchronize()

    def queue_download(self, host: NDArray[Any], address: int) -> None:
        self._make_current()
        runtime.memcpyAsync(host.ctypes.data, address, host.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr)

    def synchronize(self) -> None:
        self._make_current()
        self._stream.synchronize()

    def mark(self) -> WaitForMark:
        self._make_current()
        event = cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        wait: WaitForMark = event.synchronize
        return wait

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        main_stream = self._stream
        self._stream = self._side_stream
        try:
            yield
            self.synchronize()
        finally:
            self._stream = main_stream

    def compile(self, source: str) -> Callable[[str], object]:
        self._make_current()
        module = cupy.RawModule(code=source, options=COMPILE_OPTIONS)
        module.compile()

        def find_kernel(name: str) -> object:
            self._make_current()
            kernel = module.get_function(name)
            _ = kernel.num_regs  # Loads it now: the driver would wait for its first launch, perhaps within a capture.
            return kernel

        return find_kernel

    def launch(self, kernel: Any, grid: GridSize, threads: int, arguments: tuple[KernelArgument, ...]) -> None:
        self._make_current()
        kernel(grid, (threads,), arguments)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        self._make_current()
        with _garbage_collection_paused():
            self._stream.begin_capture()
            try:
                launches()
            finally:
                graph = self._stream.end_capture()

        def replay() -> None:
            self._make_current()
            graph.launch(self._stream)

        return replay

    def close(self) -> None:
        self.synchronize()
        while self._allocations:
            runtime.free(self._allocations.pop())

    def _make_current(self) -> None:
        """Select this GPU and its stream. CUDA keeps that choice per thread, and a worker may have several GPUs."""
        runtime.setDevice(self._index)
        self._stream.use()
