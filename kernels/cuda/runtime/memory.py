"""Arrays in a GPU's memory, and the way that small ones get there and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treadle.kernels.cuda.device import Device
from treadle.kernels.cuda.layouts import STAGING_BYTES, aligned


@dataclass(frozen=True, slots=True)
class Array:
    """Flat, so that it cannot have strides for a kernel to ignore."""

    address: int
    dtype: np.dtype[Any]
    size: int

    def after(self, count: int) -> "Array":
        if not 0 <= count <= self.size:
            raise IndexError(f"an array of {self.size} has nothing after {count}")
        return Array(self.address + count * self.dtype.itemsize, self.dtype, self.size - count)

    def viewed_as(self, dtype: DTypeLike) -> "Array":
        return Array(self.address, np.dtype(dtype), self.size * self.dtype.itemsize // np.dtype(dtype).itemsize)


class Memory:
    """Hands out a block of `planned_bytes`, and then allocates singly.

    The driver rounds each allocation up to 2 MiB, which over hundreds of tensors would spoil a plan. But only single
    allocations let a sanitizer see each array's bounds.
    """

    def __init__(self, device: Device, planned_bytes: int) -> None:
        self.used_bytes = 0
        self._device = device
        self._next, self._left = device.allocate(planned_bytes) if planned_bytes else 0, planned_bytes

    def zeros(self, size: int, dtype: DTypeLike) -> Array:
        size_bytes = max(1, size * np.dtype(dtype).itemsize)
        self.used_bytes += aligned(size_bytes)
        if aligned(size_bytes) > self._left:
            return Array(self._device.allocate(size_bytes), np.dtype(dtype), size)
        address, self._next, self._left = self._next, self._next + aligned(size_bytes), self._left - aligned(size_bytes)
        return Array(address, np.dtype(dtype), size)

    def copy_of(self, values: NDArray[Any]) -> Array:
        array = self.zeros(values.size, values.dtype)
        self.write(array, values)
        return array

    def write(self, array: Array, values: NDArray[Any]) -> None:
        _check_copy(array, values)
        if values.size:
            self._device.upload(array.address, values)

    def read(self, values: NDArray[Any], array: Array) -> None:
        _check_copy(array, values)
        if values.size:
            self._device.download(values, array.address)


def _check_copy(array: Array, values: NDArray[Any]) -> None:
    if values.dtype != array.dtype or values.size > array.size:
        raise TypeError(f"{values.size} of {values.dtype} do not match room for {array.size} of {array.dtype}")
    if not values.flags.c_contiguous:
        raise TypeError("only a contiguous array can be copied to or from a GPU")


class Staging:
    """Pinned memory and its twin on the device. Each call's arrays go in one copy, and its results come in one."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self._device, self._memory = device, memory
        self._host, self._twin = device.pinned(STAGING_BYTES), memory.zeros(STAGING_BYTES, np.uint8)
        self._used = 0  # by copies that may still be in flight

    def place(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> list[Array]:
        """Upload `inputs`, and find room for `results`. Returns the twins of both, which last until the next call."""
        size = sum(aligned(each.nbytes) for each in inputs + results)
        if size > STAGING_BYTES:
            raise ValueError(f"{size} bytes are more than can be staged at once")
        if self._used + size > STAGING_BYTES:
            self._device.synchronize()
            self._used = 0
        start, end, twins = self._used, self._used, []
        for index, values in enumerate(inputs + results):
            twins.append(Array(self._twin.address + self._used, values.dtype, values.size))
            if index < len(inputs):
                end = self._used + values.nbytes
                self._host[self._used : end].view(values.dtype)[:] = values.reshape(-1)
            self._used += aligned(values.nbytes)
        self._memory.write(self._twin.after(start), self._host[start:end])
        return twins

    def fetch(self, results: list[NDArray[Any]], twins: list[Array]) -> None:
        """Wait for the device, and fill the results of the last `place`."""
        start = twins[0].address - self._twin.address
        self._memory.read(self._host[start : self._used], self._twin.after(start))
        for values, twin in zip(results, twins, strict=True):
            values[...] = np.ndarray(values.shape, values.dtype, self._host, twin.address - self._twin.address)
        self._used = 0
