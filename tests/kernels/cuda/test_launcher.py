"""What CuPy would pass to a kernel without a word, and the launcher refuses."""

from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.emulator import EmulatedDevice
from treadle.kernels.cuda.runtime.launcher import CudaKernel, parse_signatures
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray

SOURCE = 'extern "C" __global__ void __launch_bounds__(128) k(float *x, const uint4 *packed, int count, float scale)'
FLOATS, BYTES = DeviceArray(256, np.dtype(np.float32), 8), DeviceArray(512, np.dtype(np.uint8), 64)
GOOD = FLOATS, BYTES, 8, 1.0


@pytest.fixture
def kernel():
    return CudaKernel(Mock(), parse_signatures(SOURCE)["k"], "handle")


def test_arguments_are_packed_as_the_kernel_declares_them(kernel):
    kernel((2, 3), FLOATS.after(1), None, -8, 1e-5)
    _, grid, threads, arguments = kernel.device.launch.call_args.args
    assert (grid, threads) == ((2, 3, 1), 128)
    assert [(type(argument), argument) for argument in arguments] == [
        (np.uint64, 260),
        (np.uint64, 0),
        (np.int32, -8),
        (np.float32, np.float32(1e-5)),
    ]


@pytest.mark.parametrize(
    ("index", "value"),
    [(0, BYTES), (0, np.zeros(8, np.float32)), (0, 256), (1, BYTES.after(8)), (2, 8.0), (2, 2**31), (2, None), (3, 1)],
)
def test_an_argument_of_the_wrong_kind_is_refused(kernel, index, value):
    with pytest.raises(TypeError, match="cannot take"):
        kernel((1,), *GOOD[:index], value, *GOOD[index + 1 :])


@pytest.mark.parametrize("arguments", [GOOD[:3], (*GOOD, 0)])
def test_too_few_or_too_many_arguments_are_refused(kernel, arguments):
    with pytest.raises(TypeError, match="takes 4 arguments"):
        kernel((1,), *arguments)


@pytest.mark.parametrize(
    ("grid", "threads"), [((0,), 32), ((1, 65536), 32), ((1, 1, 1, 1), 32), ((1,), 0), ((1,), 48), ((1,), 160)]
)
def test_an_impossible_grid_or_block_is_refused(kernel, grid, threads):
    with pytest.raises(ValueError, match="cannot have"):
        kernel(grid, *GOOD, threads=threads)


def test_a_parameter_that_cannot_be_read_is_not_skipped():
    with pytest.raises(ValueError, match="cannot read the parameters of k"):
        parse_signatures(SOURCE.replace("int count", "long long count"))


@pytest.mark.parametrize("values", [np.zeros(8), np.zeros(9, np.float32), np.zeros(8, np.float32)[::2]])
def test_a_copy_of_the_wrong_type_size_or_strides_is_refused(values):
    memory = DeviceArena(EmulatedDevice(), 0)
    with pytest.raises(TypeError):
        memory.write(memory.zeros(8, np.float32), values)
