"""What only tests and benchmarks ask of the CUDA backend."""

from itertools import product
from unittest.mock import patch

from treadle.kernels.cuda.backend import CudaBackend
from treadle.kernels.cuda.layouts import HEAD_DIMS, WEIGHT_LAYOUTS
from treadle.kernels.cuda.runtime import variants
from treadle.kernels.cuda.runtime.memory import DeviceArena
from treadle.kernels.tensors import DELTA_HEAD_ALIGNMENT, KV_CACHE_TYPES, MAX_DELTA_HEAD_DIM

_PLANNED_BYTES = 128 << 20  # more than nearly any test takes; the arena allocates singly beyond it


class BoundedArena(DeviceArena):
    """The product's arena, which also tells the emulator the bounds of each array that it cuts from its block."""

    def zeros(self, size, dtype):
        array = super().zeros(size, dtype)
        self._device.declare_array(array.address, max(1, size * array.dtype.itemsize))
        return array


def open_cuda_backend(device):
    """Open a backend whose every array has its bounds checked.

    On the emulator its arrays lie end to end in one planned block, as a worker's do. On a real GPU they are allocated
    singly, since compute-sanitizer sees only the bounds of the driver's allocations.
    """
    if not hasattr(device, "declare_array"):
        return CudaBackend(device)
    with patch("treadle.kernels.cuda.sampling.logits.DeviceArena", BoundedArena):
        return CudaBackend(device, _PLANNED_BYTES)


class WithoutGraphs:
    """Wraps a device so that it captures no graph: each replay makes the launches again, one at a time."""

    def __init__(self, device):
        self._device = device

    def capture(self, launches):
        return launches

    def __getattr__(self, name):
        return getattr(self._device, name)


def every_variant():
    """Yield each variant of the kernels that the backend can ask for."""
    yield variants.ROW_KERNELS
    yield variants.LOGIT_KERNELS
    yield variants.EXPERT_KERNELS
    for format in WEIGHT_LAYOUTS:
        yield variants.matmul_variant(format)
    for head_dim, key_type, value_type in product(HEAD_DIMS, KV_CACHE_TYPES, [*KV_CACHE_TYPES, None]):
        yield variants.attention_variant(head_dim, key_type, value_type)
    yield variants.LOGIT_EDIT_KERNELS
    yield variants.CHAIN_KERNELS
    yield variants.UNPAGED_KERNELS
    yield variants.CONVOLUTION_KERNELS
    for head_dim in range(DELTA_HEAD_ALIGNMENT, MAX_DELTA_HEAD_DIM + 1, DELTA_HEAD_ALIGNMENT):
        yield variants.delta_net_variant(head_dim)
    yield variants.LORA_KERNELS
