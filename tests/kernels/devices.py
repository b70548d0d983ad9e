"""Where the kernels' tests run. TREADLE_TEST_DEVICES limits it to some of cpu, emulator and gpu."""

import os
from functools import cache

import pytest

from tests.support.cuda import open_cuda_backend
from tests.support.emulator import ORDERS, EmulatedDevice

HALF_ERROR = 2.0**-11  # the most that rounding to float16 changes a value by, relative to it


@cache
def wanted_devices():
    """The kinds of device that this run tests."""
    named = os.environ.get("TREADLE_TEST_DEVICES")
    if named:
        return named.split(",")
    if "TREADLE_CPU_LIBRARY" in os.environ:  # A particular build of the CPU's kernels is what is being tested.
        return ["cpu"]
    return ["cpu", "emulator", "gpu"] if _has_gpu() else ["cpu", "emulator"]


def _has_gpu():
    try:
        from treadle.kernels.cuda.runtime.cupy_device import gpu_count

        return gpu_count() > 0
    except (ImportError, RuntimeError):
        return False


def cuda_names(orders=ORDERS):
    """Parameters for the emulator in each of `orders`, and for a real GPU. Only the shuffled order is in tier 1."""
    names = []
    if "emulator" in wanted_devices():
        for order in orders:
            names.append(pytest.param(order, marks=[] if order == "shuffled" else [pytest.mark.tier2]))
    if "gpu" in wanted_devices():
        names.append("gpu")
    return names


def cpu_names():
    """The instruction sets that this processor runs."""
    if "cpu" not in wanted_devices():
        return []
    from treadle.kernels.choose import available_kernels  # The C library need not be built for the others.

    return [name for name in available_kernels() if name != "reference"]


def backend_names():
    return cpu_names() + cuda_names()


def open_device(name):
    """Open the first real GPU for "gpu", and else the emulator with that order of threads."""
    if name != "gpu":
        return EmulatedDevice(order=name)
    from treadle.kernels.cuda.runtime.cupy_device import CupyDevice

    return CupyDevice(0)


def open_named(name, threads=3):
    """Open the backend for one of `backend_names`."""
    if name in (*ORDERS, "gpu"):
        return open_cuda_backend(open_device(name))
    from treadle.kernels.choose import open_backend

    return open_backend(name, threads)


def rounds_to_half(backend):
    """Tensor cores take attention's operands, and the activations that meet float weights, as float16."""
    return backend.device == "cuda"
