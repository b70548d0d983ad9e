"""Finding this machine's GPUs. The daemon itself never loads the driver: a child process runs this module to look."""

import json
import os
import subprocess
import sys
from contextlib import closing
from typing import Any, Literal, NamedTuple

from treadle.daemon.system.machine import has_nvidia_hardware
from treadle.kernels.choose import GpuError, as_gpu_error, count_gpus, open_gpu

COUNT_TIMEOUT_SECONDS = 60


class GpuMemory(NamedTuple):
    """What one GPU has to offer."""

    free_bytes: int
    is_unified: bool = False  # it comes out of the RAM


def expects_gpus() -> bool:
    """Whether an NVIDIA card is fitted and not hidden. It imports no CUDA, so a machine without one starts quickly."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_nvidia_hardware()


def count_gpus_in_child() -> int:
    """How many GPUs CUDA sees. Raises `GpuError`, with the child's own complaint if it printed one."""
    return len(_ask_child("count"))


def measure_gpus_in_child() -> tuple[GpuMemory, ...]:
    """The memory of each GPU that CUDA sees. It takes longer than counting, since it opens them."""
    return tuple(GpuMemory(*figures) for figures in _ask_child("measure"))


def _ask_child(question: Literal["count", "measure"]) -> list[Any]:
    """The child's answer, which has an item for each GPU."""
    command = [sys.executable, "-P", "-m", __name__, question]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=COUNT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise GpuError(
            f"the NVIDIA driver gave no answer in {COUNT_TIMEOUT_SECONDS} seconds: check nvidia-smi"
        ) from None
    last_line = child.stdout.strip().rpartition("\n")[2]
    try:
        return list(json.loads(last_line))
    except ValueError:
        fallback = f"counting the GPUs ended with status {child.returncode}: run `treadle doctor`"
        raise GpuError(last_line or fallback) from None


def _measure(index: int) -> GpuMemory:
    """A GPU that cannot be used, because it is full or too old, has no memory to offer."""
    try:
        with as_gpu_error("the GPU failed"), closing(open_gpu(index)) as device:
            return GpuMemory(device.free_bytes(), device.has_unified_memory)
    except (GpuError, MemoryError):
        return GpuMemory(0)


if __name__ == "__main__":
    try:
        indices = range(count_gpus())
        print(json.dumps(list(map(_measure, indices) if sys.argv[1] == "measure" else indices)))
    except GpuError as failure:
        print(failure)
