"""Launches kernels, checking each argument against the kernel's own declaration.

Every launch goes through here. CuPy checks nothing: it would pass 1.0 as a double, which a float parameter reads as 0.
"""

import re
from dataclasses import dataclass

import numpy as np

from treadle.kernels.cuda.runtime.device import CudaDevice, KernelArgument
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.sources import KernelVariant

WARP_THREADS = 32
ELEMENTWISE_THREADS = 256  # in a block of each kernel that has a thread for each value

_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\((\d+)(?:, \w+)?\)\s+(\w+)\(([^)]*)\)')
_PARAMETERS_MACRO = re.compile(r"#define (\w+_PARAMETERS) (.*)")  # a list that several kernels share
_PARAMETER = re.compile(r"\s*(?:const )?(?P<type>\w+) (?P<star>\*?)(?P<name>\w+)\s*")
# For each type that a kernel may point to: the dtype that the array must have, and its alignment in bytes.
_POINTER_TYPES = {
    "float": (np.float32, 4),
    "int": (np.int32, 4),
    "u8": (np.uint8, 1),
    "u32": (np.uint32, 4),
    "uint4": (np.uint8, 16),
}
_MAX_GRID = 2**31 - 1, 65535, 65535


@dataclass(frozen=True, slots=True)
class KernelParameter:
    """One parameter, as a kernel declares it."""

    type: str
    is_pointer: bool
    name: str

    def pack(self, value: object) -> KernelArgument:
        """Convert a value to exactly this type, or raise TypeError. None is the null pointer."""
        if self.is_pointer:
            dtype, alignment_bytes = _POINTER_TYPES[self.type]
            if value is None:
                return np.uint64(0)
            if isinstance(value, DeviceArray) and value.dtype == dtype and value.address % alignment_bytes == 0:
                return np.uint64(value.address)
        elif self.type == "int" and isinstance(value, int) and -(2**31) <= value < 2**31:
            return np.int32(value)
        elif self.type == "float" and isinstance(value, float):
            return np.float32(value)
        star = "*" if self.is_pointer else ""
        raise TypeError(f"{self.type} {star}{self.name} cannot take {value!r}")


@dataclass(frozen=True, slots=True)
class KernelSignature:
    """What a kernel takes. `max_threads` is its launch bound."""

    name: str
    max_threads: int
    parameters: tuple[KernelParameter, ...]


def parse_signatures(source: str) -> dict[str, KernelSignature]:
    """Read the signature of each kernel in a CUDA text, by name."""
    signatures = {}
    shared_lists = dict(_PARAMETERS_MACRO.findall(source.replace("\\\n", "")))
    for max_threads, name, parameter_list in _KERNEL.findall(source):
        parameters = []
        for declaration in shared_lists.get(parameter_list, parameter_list).split(","):
            match = _PARAMETER.fullmatch(declaration)
            if not match:
                raise ValueError(f"cannot read the parameters of {name}: {parameter_list}")
            parameters.append(KernelParameter(match["type"], match["star"] == "*", match["name"]))
        signatures[name] = KernelSignature(name, int(max_threads), tuple(parameters))
    return signatures


@dataclass(frozen=True, slots=True)
class CudaKernel:
    """A compiled kernel on one device. Calling it queues a launch."""

    device: CudaDevice
    signature: KernelSignature
    handle: object

    def __call__(self, grid: tuple[int, ...], *arguments: object, threads: int | None = None) -> None:
        """Launch a grid of one to three dimensions. A block has `threads`, or else as many as the launch bound."""
        signature = self.signature
        if threads is None:
            threads = signature.max_threads
        x, y, z, *extra_dimensions = grid + (1,) * (3 - len(grid))
        if extra_dimensions or not all(1 <= size <= limit for size, limit in zip((x, y, z), _MAX_GRID, strict=True)):
            raise ValueError(f"{signature.name} cannot have a grid of {grid}")
        if not 0 < threads <= signature.max_threads or threads % WARP_THREADS != 0:
            raise ValueError(f"{signature.name} cannot have {threads} threads")
        if len(arguments) != len(signature.parameters):
            raise TypeError(f"{signature.name} takes {len(signature.parameters)} arguments, not {len(arguments)}")
        packed = tuple(map(KernelParameter.pack, signature.parameters, arguments))
        self.device.launch(self.handle, (x, y, z), threads, packed)


def load_kernels(device: CudaDevice, source: str) -> dict[str, CudaKernel]:
    """Compile a CUDA text, and return its kernels by name."""
    find_kernel = device.compile(source)
    return {
        name: CudaKernel(device, signature, find_kernel(name)) for name, signature in parse_signatures(source).items()
    }


class KernelCache(dict[KernelVariant, dict[str, CudaKernel]]):
    """A device's kernels, as `cache[variant][name]`. A variant is compiled when it is first asked for."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def __missing__(self, variant: KernelVariant) -> dict[str, CudaKernel]:
        self[variant] = load_kernels(self._device, variant.source())
        return self[variant]
