"""Which GPUs the workers get. The daemon itself never loads the driver: a child of it counts them."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass

from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.machine import has_nvidia_hardware
from treadle.kernels.choose import GpuError, count_gpus
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

COUNT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Allotment:
    workers: int
    gpus_per_worker: int = 0
    gpus: int = 0  # all that are visible


def allot(options: ServeSettings) -> Allotment:
    """Blocks while the GPUs are counted."""
    gpus = find_gpus(options)
    if not gpus:
        return Allotment(options.workers or 1)
    each = gpus_for_each(options)
    workers = options.workers or max(1, gpus // each)
    if workers * each > gpus:
        flag = "--gpus-per-worker" if options.gpus_per_worker else "--tensor-split"
        raise TreadleError(
            f"{f'{flag} asks for {each}' if each > gpus else f'--workers {workers} needs {workers * each}'} GPUs, "
            f"and CUDA sees {gpus}: ask for fewer, check CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    return Allotment(workers, each, gpus)


def gpus_for_each(options: ServeSettings) -> int:
    """What a worker takes where there are GPUs: 0 if they are ruled out."""
    if options.device == "cpu" or options.gpu_layers == 0:
        return 0
    return options.gpus_per_worker or len(options.tensor_split) or 1


def find_gpus(options: ServeSettings) -> int:
    """How many may be used. To find none is an error under `cuda`, and under `auto` a warning if any was expected."""
    if not gpus_for_each(options):
        return 0
    if options.device == "auto" and not expects_gpus():
        if flags := options.gpu_flags:
            log.warning("WARNING: there is no NVIDIA GPU for %s, so serving on the CPU", " and ".join(flags))
        return 0
    try:
        return _count_in_child()
    except GpuError as error:
        if options.device == "cuda":
            raise TreadleError(f"--device cuda: {error}") from None
        log.warning("WARNING: serving on the CPU, not the GPU: %s", error)
        return 0


def expects_gpus() -> bool:
    """It costs no import, so that a machine without one starts as quickly as ever."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_nvidia_hardware()


def _count_in_child() -> int:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], capture_output=True, text=True, timeout=COUNT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise GpuError(f"the NVIDIA driver gave no answer in {COUNT_SECONDS} seconds: check nvidia-smi") from None
    answer = child.stdout.strip().rpartition("\n")[2]
    if not answer.isdigit():
        raise GpuError(answer or f"counting the GPUs ended with status {child.returncode}: run `treadle doctor`")
    return int(answer)


if __name__ == "__main__":
    try:
        print(count_gpus())
    except GpuError as failure:
        print(failure)
