"""Arrays in a GPU's memory, the arena that they come from, and the staging buffer that small ones pass through."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treadle.kernels.cuda.layouts import STAGING_BYTES, aligned
from treadle.kernels.cuda.runtime.device import CudaDevice


@dataclass(frozen=True, slots=True)
class DeviceArray:
    """An array of `size` elements in a GPU's memory. It is flat, so it cannot have strides for a kernel to ignore."""

    address: int
    dtype: np.dtype[Any]
    size: int

    def after(self, count: int) -> "DeviceArray":
        """Return a view without the first `count` elements, like array[count:]."""
        if not 0 <= count <= self.size:
            raise IndexError(f"an array of {self.size} has nothing after {count}")
        return DeviceArray(self.address + count * self.dtype.itemsize, self.dtype, self.size - count)

    def viewed_as(self, dtype: DTypeLike) -> "DeviceArray":
        """Return a view of the same bytes as another type."""
        new_dtype = np.dtype(dtype)
        return DeviceArray(self.address, new_dtype, self.size * self.dtype.itemsize // new_dtype.itemsize)


class DeviceArena:
    """Allocates a backend's arrays end to end from one block of `planned_bytes`, and copies to and from them.

    The driver rounds each allocation up to 2 MiB, which over hundreds of tensors would spoil a plan. An array that
    does not fit in the block gets an allocation of its own. Nothing is freed until the device closes.
    """

    def __init__(self, device: CudaDevice, planned_bytes: int) -> None:
        self.used_bytes = 0
        self._device = device
        self._next_address = device.allocate(planned_bytes) if planned_bytes else 0
        self._free_bytes = planned_bytes

    def zeros(self, size: int, dtype: DTypeLike) -> DeviceArray:
        """Allocate an array of `size` zeros."""
        size_bytes = max(1, size * np.dtype(dtype).itemsize)
        aligned_bytes = aligned(size_bytes)
        self.used_bytes += aligned_bytes
        if aligned_bytes > self._free_bytes:
            address = self._device.allocate(size_bytes)
        else:
            address = self._next_address
            self._next_address += aligned_bytes
            self._free_bytes -= aligned_bytes
        return DeviceArray(address, np.dtype(dtype), size)

    def copy_of(self, values: NDArray[Any]) -> DeviceArray:
        """Allocate an array, and upload `values` to it."""
        array = self.zeros(values.size, values.dtype)
        self.write(array, values)
        return array

    def write(self, array: DeviceArray, values: NDArray[Any]) -> None:
        """Upload `values` to the start of `array`."""
        _check_copy(array, values)
        if values.size:
            self._device.upload(array.address, values)

    def read(self, values: NDArray[Any], array: DeviceArray) -> None:
        """Wait for the device, and fill `values` from the start of `array`."""
        _check_copy(array, values)
        if values.size:
            self._device.download(values, array.address)


def _check_copy(array: DeviceArray, values: NDArray[Any]) -> None:
    if values.dtype != array.dtype or values.size > array.size:
        raise TypeError(f"{values.size} of {values.dtype} do not match room for {array.size} of {array.dtype}")
    if not values.flags.c_contiguous:
        raise TypeError("only a contiguous array can be copied to or from a GPU")


class StagingBuffer:
    """A pinned host buffer, and a device buffer of the same size.

    A launch's inputs go to the device in one copy, and its results come back in one copy.
    """

    def __init__(self, device: CudaDevice, arena: DeviceArena) -> None:
        self._device = device
        self._arena = arena
        self._host_buffer = device.pinned(STAGING_BYTES)
        self._device_buffer = arena.zeros(STAGING_BYTES, np.uint8)
        self._used_bytes = 0  # by copies that may still be in flight

    def upload(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> list[DeviceArray]:
        """Upload `inputs`, and reserve room for `results`.

        Returns a device array for each input and then for each result. They last until the next call.
        """
        size_bytes = sum(aligned(values.nbytes) for values in inputs + results)
        if size_bytes > STAGING_BYTES:
            raise ValueError(f"{size_bytes} bytes are more than can be staged at once")
        if self._used_bytes + size_bytes > STAGING_BYTES:
            self._device.synchronize()
            self._used_bytes = 0
        inputs_start = inputs_end = self._used_bytes
        staged = []
        for index, values in enumerate(inputs + results):
            staged.append(DeviceArray(self._device_buffer.address + self._used_bytes, values.dtype, values.size))
            if index < len(inputs):
                inputs_end = self._used_bytes + values.nbytes
                self._host_buffer[self._used_bytes : inputs_end].view(values.dtype)[:] = values.reshape(-1)
            self._used_bytes += aligned(values.nbytes)
        self._arena.write(self._device_buffer.after(inputs_start), self._host_buffer[inputs_start:inputs_end])
        return staged

    def download(self, results: list[NDArray[Any]], staged: list[DeviceArray]) -> None:
        """Wait for the device, and fill `results` from the device arrays that the last `upload` gave for them."""
        start = staged[0].address - self._device_buffer.address
        self._arena.read(self._host_buffer[start : self._used_bytes], self._device_buffer.after(start))
        for values, array in zip(results, staged, strict=True):
            offset = array.address - self._device_buffer.address
            values[...] = np.ndarray(values.shape, values.dtype, self._host_buffer, offset)
        self._used_bytes = 0
