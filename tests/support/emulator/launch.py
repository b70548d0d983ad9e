"""Hands one launch to runtime.cpp, and turns its faults into exceptions."""

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.emulator.build import build_kernels, build_runtime, source_lines
from treadle.kernels.cuda.device import Argument, Dimensions

ORDERS = "forward", "reversed", "shuffled"
_ONE_AT_A_TIME = threading.Lock()  # The runtime has one set of fibers, and a module one shared memory.


class DeviceFault(RuntimeError):
    """Something that a GPU would refuse, or might get wrong without a word."""


class _Launch(ctypes.Structure):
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
    name: str
    library: Path
    checked: bool

    def run(
        self,
        grid: Dimensions,
        threads: int,
        arguments: tuple[Argument, ...],
        allocations: list[tuple[int, int, int]],
        order: str,
        seed: int,
    ) -> None:
        """It may touch only `allocations`, each an address, a size and the address of its history."""
        module = _load(self.library)
        launch = _Launch(
            ctypes.cast(getattr(module, f"run_{self.name}"), ctypes.c_void_p),
            ctypes.addressof(ctypes.c_void_p.in_dll(module, "module_bounds")),
            b"".join(each.tobytes().ljust(8, b"\xff") for each in arguments),
            (ctypes.c_uint64 * (3 * len(allocations)))(*(number for each in allocations for number in each)),
            *(len(allocations), grid, threads, ORDERS.index(order), seed, self.checked),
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
