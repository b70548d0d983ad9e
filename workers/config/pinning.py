"""Pins a worker to its CPUs and NUMA nodes.

Linux keeps an affinity and a memory policy for each thread, and a new thread inherits both. So the engine's thread pins
itself before it starts the kernels' threads or writes any weights, and the rest of its process is left alone.
"""

import ctypes
import errno
import os
import platform
import sys
from dataclasses import dataclass
from typing import Literal

MemoryPolicy = Literal["inherited", "preferred", "interleaved"]

_POLICY_MODES = {"preferred": 1, "interleaved": 3}  # MPOL_PREFERRED and MPOL_INTERLEAVE
_SET_MEMPOLICY_NUMBERS = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}  # libc has no wrapper
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)


@dataclass(frozen=True, slots=True)
class Pinning:
    """Where a worker's threads run and its memory lies. The default changes neither."""

    cpus: tuple[int, ...] = ()
    memory_policy: MemoryPolicy = "inherited"
    memory_nodes: tuple[int, ...] = ()  # the preferred NUMA node, or the nodes to interleave across


def pin_this_thread(pinning: Pinning) -> list[str]:
    """Apply `pinning`, and return a warning for each part that the system refused. A refusal is not fatal."""
    warnings = []
    if pinning.cpus and sys.platform == "linux":
        try:
            os.sched_setaffinity(0, pinning.cpus)
        except OSError as error:
            warnings.append(f"it could not be pinned to its CPUs ({error.strerror}): have they left the cpuset?")
    if pinning.memory_policy != "inherited":
        try:
            _set_memory_policy(_POLICY_MODES[pinning.memory_policy], pinning.memory_nodes)
        except OSError as error:
            # A pinned thread's pages come from its own node anyway, so only interleaving is missed.
            if pinning.memory_policy == "interleaved":
                warnings.append(
                    f"its memory could not be interleaved ({error.strerror}): a container may need CAP_SYS_NICE"
                )
    return warnings


def _set_memory_policy(mode: int, nodes: tuple[int, ...]) -> None:
    """Call set_mempolicy(2) for this thread. Raises OSError if the system lacks it or refuses."""
    syscall_number = _SET_MEMPOLICY_NUMBERS.get(platform.machine())
    if syscall_number is None or sys.platform != "linux":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    mask_words = max(nodes) // _WORD_BITS + 1
    mask = (ctypes.c_ulong * mask_words)()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << (node % _WORD_BITS)
    mask_bits = mask_words * _WORD_BITS + 1  # the kernel reads one bit fewer than it is told
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(ctypes.c_long(syscall_number), ctypes.c_long(mode), mask, ctypes.c_ulong(mask_bits)):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
