"""Finding this machine's GPUs. The daemon itself never loads the driver: a child process runs this module to count."""

import os
import subprocess
import sys

from treadle.daemon.system.machine import has_nvidia_hardware
from treadle.kernels.choose import GpuError, count_gpus

COUNT_TIMEOUT_SECONDS = 60


def expects_gpus() -> bool:
    """Whether an NVIDIA card is fitted and not hidden. It imports no CUDA, so a machine without one starts quickly."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_nvidia_hardware()


def count_gpus_in_child() -> int:
    """How many GPUs CUDA sees. Raises `GpuError`, with the child's own complaint if it printed one."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], capture_output=True, text=True, timeout=COUNT_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise GpuError(
            f"the NVIDIA driver gave no answer in {COUNT_TIMEOUT_SECONDS} seconds: check nvidia-smi"
        ) from None
    last_line = child.stdout.strip().rpartition("\n")[2]
    if not last_line.isdigit():
        raise GpuError(last_line or f"counting the GPUs ended with status {child.returncode}: run `treadle doctor`")
    return int(last_line)


if __name__ == "__main__":
    try:
        print(count_gpus())
    except GpuError as failure:
        print(failure)
