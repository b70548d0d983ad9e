"""Hands one launch to runtime.cpp, and turns its faults into exceptions."""

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.support.emulator.build import build_kernels, build_runtime, source_lines
from treadle.kernels.cuda.runtime.device import GridSize, KernelArgument

ORDERS = "forward", "reversed", "shuffled"
_ONE_AT_A_TIME = threading.Lock()  # The runtime has one set of fibers, and a module one shared memory.


class DeviceFault(RuntimeError):
    """Something that a GPU would refuse, or might get wrong without a word."""


class MemoryRegion(NamedTuple):
    """Memory that a kernel may touch. It is `Allocation` in runtime.cpp."""

    address: int
    size_bytes: int
    history: int  # the address at which memory_checks.h keeps what last happened to it


class _Launch(ctypes.Structure):
    """`Launch` in runtime.cpp."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("module", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("allocations", ctypes.POINTER(ctypes.c_uint64)),
        ("allocation_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        *((name, ctypes.c_int) for name in ("threads", "order", "seed", "is_checked")),
        ("fault_offset", ctypes.c_size_t),
        ("fault", ctypes.c_char * 200),
    )


@dataclass(frozen=True, slots=True)
class EmulatedKernel:
    """One kernel of a library that build.py made."""

    name: str
    library: Path
    checked: bool

    def run(
        self,
        grid: GridSize,
        threads: int,
        arguments: tuple[KernelArgument, ...],
        regions: list[MemoryRegion],
        order: str,
        seed: int,
    ) -> None:
        """Run the whole grid, which may touch only `regions`. `seed` decides a shuffled order."""
        module = _load(self.library)
        launch = _Launch(
            ctypes.cast(getattr(module, f"run_{self.name}"), ctypes.c_void_p),
            ctypes.addressof(ctypes.c_void_p.in_dll(module, "module_bounds")),
            b"".join(argument.tobytes().ljust(8, b"\xff") for argument in arguments),
            (ctypes.c_uint64 * (3 * len(regions)))(*(number for region in regions for number in region)),
            len(regions),
            grid,
            threads,
            ORDERS.index(order),
            seed,
            self.checked,
        )
        with _ONE_AT_A_TIME:
            _load(build_runtime()).run_launch(ctypes.byref(launch))
        if launch.fault:
            where = ", from ".join(source_lines(self.library, launch.fault_offset))
            raise DeviceFault(f"{self.name}: {launch.fault.decode()}, at {where}")


library_for = cache(build_kernels)


@cache
def _load(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library))
