"""Where the kernels' tests run. TREADLE_TEST_DEVICES narrows it to some of cpu, emulator and gpu."""

import os
from functools import cache

import pytest

from tests.support.emulator import ORDERS, EmulatedDevice
from treadle.kernels.cuda.backend import CudaBackend

HALF_ERROR = 2.0**-11  # the most that rounding to float16 changes a value by, relative to it


@cache
def wanted_devices():
    if named := os.environ.get("TREADLE_TEST_DEVICES"):
        return named.split(",")
    if "TREADLE_CPU_LIBRARY" in os.environ:  # A particular build of the CPU's kernels is what is being tested.
        return ["cpu"]
    return ["cpu", "emulator", *["gpu"] * _has_gpu()]


def _has_gpu():
    try:
        from treadle.kernels.cuda.cupy_device import gpu_count

        return gpu_count() > 0
    except (ImportError, RuntimeError):
        return False


def cuda_names(orders=ORDERS):
    """Shuffled threads are in the first tier of tests, and the other orders in the second."""
    emulated = [pytest.param(order, marks=[pytest.mark.tier2] * (order != "shuffled")) for order in orders]
    return emulated * ("emulator" in wanted_devices()) + ["gpu"] * ("gpu" in wanted_devices())


def cpu_names():
    if "cpu" not in wanted_devices():
        return []
    from treadle.kernels.choose import available_kernels  # The C library need not be built for the others.

    return [name for name in available_kernels() if name != "reference"]


def backend_names():
    return cpu_names() + cuda_names()


def open_device(name):
    if name != "gpu":
        return EmulatedDevice(order=name)
    from treadle.kernels.cuda.cupy_device import CupyDevice

    return CupyDevice(0)


def open_named(name, threads=3):
    if name in (*ORDERS, "gpu"):
        return CudaBackend(open_device(name))
    from treadle.kernels.choose import open_backend

    return open_backend(name, threads)


def rounds_to_half(backend):
    """Tensor cores take attention's operands, and the activations that meet float weights, as float16."""
    return backend.device == "cuda"
