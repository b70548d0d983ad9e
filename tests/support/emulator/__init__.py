"""A GPU for tests: it runs the kernels' unchanged text on the CPU, and watches for what a real one would let slip.

device.py        memory, copies and graphs
build.py         g++, and a cache of what it made
cuda.h           CUDA's keywords and intrinsics, and its own versions of what is in ptx.cuh
launch.py        the call into runtime.cpp, which schedules threads on the fibers of fibers.h
memory_checks.h  bounds, alignment, races and asynchronous copies
tensor_cores.h   mma.sync
"""

from tests.support.emulator.device import EmulatedDevice
from tests.support.emulator.launch import ORDERS, DeviceFault

__all__ = ["ORDERS", "DeviceFault", "EmulatedDevice"]
