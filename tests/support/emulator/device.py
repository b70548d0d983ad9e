"""`CudaDevice` on the CPU. Work runs at once, but what would be wrong if it ran later is a fault."""

import ctypes
import mmap
import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tests.support.emulator.launch import ORDERS, DeviceFault, EmulatedKernel, MemoryRegion, library_for
from treadle.kernels.cuda.runtime.device import GridSize, KernelArgument, WaitForMark

_HISTORY_BYTES = 4  # that memory_checks.h keeps for each byte
_NO_RESERVE = 0x4000  # MAP_NORESERVE: a device may be larger than this machine, so long as little of it is touched
_ADDRESS = attrgetter("address")


class _Allocation:
    """The memory, a page that belongs to nobody, and then the memory's history."""

    def __init__(self, size_bytes: int) -> None:
        span_bytes = (size_bytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        self._map = mmap.mmap(-1, span_bytes * (1 + _HISTORY_BYTES), mmap.MAP_PRIVATE | _NO_RESERVE)
        self.address = np.frombuffer(self._map, np.uint8).ctypes.data
        self.whole = MemoryRegion(self.address, size_bytes, self.address + span_bytes)
        self.arrays: list[MemoryRegion] = []  # by address. Once any is declared, nothing between them may be touched


class _QueuedCopy(NamedTuple):
    """A copy from or to pinned memory that nobody has yet waited for."""

    number: int  # among all the copies
    host: NDArray[Any]
    contents: bytes  # what was uploaded, or what a download will bring
    is_download: bool


def _last_at_or_before(candidates: list[Any], address: int) -> Any:
    """Find, among things sorted by address, the one that could hold `address`, or None."""
    count = bisect_right(candidates, address, key=_ADDRESS)
    return candidates[count - 1] if count else None


class EmulatedDevice:
    """A GPU that runs kernels on the CPU, and raises `DeviceFault` for their bugs.

    `order` is that in which blocks, warps and lanes run. Without `checked`, loads and stores go unwatched, and faster.
    """

    def __init__(self, memory_bytes: int = 8 << 30, order: str = "forward", checked: bool = True) -> None:
        if order not in ORDERS:
            raise ValueError(f"the order is {order!r}, and not one of {ORDERS}")
        self.name = "Emulated GPU"
        self.has_unified_memory = False
        self.multiprocessors = 4  # so few that small tests already give each several pieces of work
        self.allocated_bytes = self.peak_bytes = 0
        self.launches = self.captures = 0
        self._memory_bytes = memory_bytes
        self._order = order
        self._checked = checked
        self._allocations: list[_Allocation] = []  # by address
        self._pinned: list[NDArray[np.uint8]] = []
        self._in_flight: deque[_QueuedCopy] = deque()  # of the current stream
        self._finishing = threading.Lock()
        self._copies = 0
        self._captured: list[Callable[[], None]] | None = None

    def free_bytes(self) -> int:
        return self._memory_bytes - self.allocated_bytes

    def allocate(self, size_bytes: int) -> int:
        self._refuse_while_capturing("an allocation")
        if size_bytes > self.free_bytes():
            raise MemoryError(f"{self.name} has no room for {size_bytes >> 20} MiB more")
        allocation = _Allocation(size_bytes)
        insort(self._allocations, allocation, key=_ADDRESS)
        self.allocated_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return allocation.address

    def declare_array(self, address: int, size_bytes: int) -> None:
        """Give a part of an allocation bounds of its own, so that an overrun into its neighbour is a fault."""
        allocation = _last_at_or_before(self._allocations, address)
        history = allocation.whole.history + _HISTORY_BYTES * (address - allocation.address)
        insort(allocation.arrays, MemoryRegion(address, size_bytes, history), key=_ADDRESS)

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        self._refuse_while_capturing("an allocation")
        self._pinned.append(np.empty(size_bytes, np.uint8))
        return self._pinned[-1]

    def upload(self, address: int, host: NDArray[Any]) -> None:
        self._check_copy(address, host)
        ctypes.memmove(address, host.ctypes.data, host.nbytes)
        if self._is_pinned(host):
            self._queue_copy(host, host.tobytes(), is_download=False)

    def download(self, host: NDArray[Any], address: int) -> None:
        self._check_copy(address, host)
        self.synchronize()
        ctypes.memmove(host.ctypes.data, address, host.nbytes)

    def queue_download(self, host: NDArray[Any], address: int) -> None:
        """The bytes reach `host` only when the copy is waited for, so that reading them too early shows."""
        self._check_copy(address, host)
        if not self._is_pinned(host):
            raise DeviceFault("a download to memory that is not pinned would wait for the device")
        self._queue_copy(host, ctypes.string_at(address, host.nbytes), is_download=True)

    def synchronize(self) -> None:
        self._finish_copies(self._in_flight, self._copies)

    def mark(self) -> WaitForMark:
        self._refuse_while_capturing("a mark")
        return partial(self._finish_copies, self._in_flight, self._copies)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        main_stream, self._in_flight = self._in_flight, deque()
        try:
            yield
            self.synchronize()
        finally:
            self._in_flight = main_stream

    def compile(self, source: str) -> Callable[[str], object]:
        self._refuse_while_capturing("compiling")
        return partial(EmulatedKernel, library=library_for(source, self._checked), checked=self._checked)

    def launch(self, kernel: Any, grid: GridSize, threads: int, arguments: tuple[KernelArgument, ...]) -> None:
        if self._captured is None:
            self._run(kernel, grid, threads, arguments)
        else:
            self._captured.append(partial(self._run, kernel, grid, threads, arguments))

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        self._refuse_while_capturing("another capture")
        graph: list[Callable[[], None]] = []
        self._captured = graph
        try:
            launches()
        finally:
            self._captured = None
        self.captures += 1

        def replay() -> None:
            self._refuse_while_capturing("a replay")
            for launch in graph:
                launch()

        return replay

    def close(self) -> None:
        self.synchronize()
        self._allocations = []
        self._pinned = []
        self.allocated_bytes = 0

    def _is_pinned(self, host: NDArray[Any]) -> bool:
        return any(np.may_share_memory(host, pinned) for pinned in self._pinned)

    def _queue_copy(self, host: NDArray[Any], contents: bytes, is_download: bool) -> None:
        self._copies += 1
        self._in_flight.append(_QueuedCopy(self._copies, host, contents, is_download))

    def _finish_copies(self, stream: deque[_QueuedCopy], last_number: int) -> None:
        self._refuse_while_capturing("a wait")
        with self._finishing:  # Any thread may wait for a mark.
            while stream and stream[0].number <= last_number:
                _, host, contents, is_download = stream.popleft()
                if is_download:
                    ctypes.memmove(host.ctypes.data, contents, host.nbytes)
                elif host.tobytes() != contents:
                    raise DeviceFault("pinned memory was rewritten while an upload might still have been reading it")

    def _run(self, kernel: EmulatedKernel, grid: GridSize, threads: int, arguments: tuple[KernelArgument, ...]) -> None:
        if threads % 32 or not 0 < threads <= 1024:
            raise DeviceFault(f"{kernel.name}: blocks of {threads} threads are not emulated")
        pointers = [int(argument) for argument in arguments if isinstance(argument, np.uint64) and argument != 0]
        regions = [self._region_holding(pointer, 0) for pointer in pointers]
        self.launches += 1
        kernel.run(grid, threads, arguments, regions, self._order, self.launches)

    def _region_holding(self, address: int, size_bytes: int) -> MemoryRegion:
        """Find the declared array, or else the allocation, that holds all of these bytes."""
        allocation = _last_at_or_before(self._allocations, address)
        if allocation:
            region = _last_at_or_before(allocation.arrays or [allocation.whole], address)
            if region and address + size_bytes <= region.address + region.size_bytes:
                return region
        raise DeviceFault(f"{size_bytes} bytes at {address:#x} are not within an allocation of this device")

    def _check_copy(self, address: int, host: NDArray[Any]) -> None:
        self._refuse_while_capturing("a copy")
        self._region_holding(address, host.nbytes)
        if not host.flags.c_contiguous:
            raise DeviceFault("a copy would ignore this array's strides")

    def _refuse_while_capturing(self, what: str) -> None:
        if self._captured is not None:
            raise DeviceFault(f"{what} cannot be part of a graph")
