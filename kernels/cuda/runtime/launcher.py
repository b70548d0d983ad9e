"""The one way that a kernel is launched. CuPy checks nothing, and would pass 1.0 as a float's worth of zeros."""

import re
from dataclasses import dataclass

import numpy as np

from treadle.kernels.cuda.device import Argument, Device
from treadle.kernels.cuda.memory import Array
from treadle.kernels.cuda.sources import Variant

_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\((\d+)(?:, \d+)?\)\s+(\w+)\(([^)]*)\)')
_PARAMETER = re.compile(r"\s*(?:const )?(\w+) (\*?)(\w+)\s*")
_POINTERS = {
    "float": (np.float32, 4),
    "int": (np.int32, 4),
    "u8": (np.uint8, 1),
    "u32": (np.uint32, 4),
    "uint4": (np.uint8, 16),
}
_MAX_GRID = 2**31 - 1, 65535, 65535


@dataclass(frozen=True, slots=True)
class Parameter:
    type: str
    is_pointer: bool
    name: str

    def pack(self, value: object) -> Argument:
        if self.is_pointer:
            dtype, alignment = _POINTERS[self.type]
            if value is None:
                return np.uint64(0)
            if isinstance(value, Array) and value.dtype == dtype and value.address % alignment == 0:
                return np.uint64(value.address)
        elif self.type == "int" and isinstance(value, int) and -(2**31) <= value < 2**31:
            return np.int32(value)
        elif self.type == "float" and isinstance(value, float):
            return np.float32(value)
        raise TypeError(f"{self.type} {'*' * self.is_pointer}{self.name} cannot take {value!r}")


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    max_threads: int
    parameters: tuple[Parameter, ...]


def signatures(source: str) -> dict[str, Signature]:
    """What each kernel takes, read from its own text."""
    found = {}
    for threads, name, text in _KERNEL.findall(source):
        matches = [_PARAMETER.fullmatch(each) for each in text.split(",")]
        parameters = tuple(Parameter(match[1], bool(match[2]), match[3]) for match in matches if match)
        if len(parameters) != len(matches):
            raise ValueError(f"cannot read the parameters of {name}: {text}")
        found[name] = Signature(name, int(threads), parameters)
    return found


@dataclass(frozen=True, slots=True)
class Kernel:
    device: Device
    signature: Signature
    handle: object

    def __call__(self, grid: tuple[int, ...], *arguments: object, threads: int | None = None) -> None:
        """Blocks have as many threads as the kernel's launch bound, unless `threads` is given."""
        name, max_threads, parameters = self.signature.name, self.signature.max_threads, self.signature.parameters
        threads = max_threads if threads is None else threads
        x, y, z, *rest = *grid, *(1,) * (3 - len(grid))
        if rest or not all(1 <= size <= most for size, most in zip((x, y, z), _MAX_GRID, strict=True)):
            raise ValueError(f"{name} cannot have a grid of {grid}")
        if not 0 < threads <= max_threads or threads % 32:
            raise ValueError(f"{name} cannot have {threads} threads")
        if len(arguments) != len(parameters):
            raise TypeError(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
        self.device.launch(self.handle, (x, y, z), threads, tuple(map(Parameter.pack, parameters, arguments)))


def load_kernels(device: Device, source: str) -> dict[str, Kernel]:
    find = device.compile(source)
    return {name: Kernel(device, signature, find(name)) for name, signature in signatures(source).items()}


class Kernels(dict[Variant, dict[str, Kernel]]):
    """Compiles each variant when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __missing__(self, variant: Variant) -> dict[str, Kernel]:
        self[variant] = load_kernels(self._device, variant.source())
        return self[variant]
