"""How the settings share out this machine's GPUs among workers."""

import logging
from dataclasses import dataclass

from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.gpus import count_gpus_in_child, expects_gpus
from treadle.kernels.choose import GpuError
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class GpuAllotment:
    """How many workers there are, and how many GPUs each one gets."""

    workers: int
    gpus_per_worker: int = 0
    visible_gpus: int = 0  # including any that no worker gets


def allot_gpus(settings: ServeSettings) -> GpuAllotment:
    """Share out the GPUs, or raise `TreadleError` if there are too few. It blocks while they are counted."""
    return share_gpus(settings, count_usable_gpus(settings))


def share_gpus(settings: ServeSettings, gpus: int) -> GpuAllotment:
    """Share out this many usable GPUs, or raise `TreadleError` if they are too few."""
    if not gpus:
        return GpuAllotment(settings.workers or 1)
    gpus_per_worker = requested_gpus_per_worker(settings)
    workers = settings.workers or max(1, gpus // gpus_per_worker)
    needed_gpus = workers * gpus_per_worker
    if needed_gpus <= gpus:
        return GpuAllotment(workers, gpus_per_worker, gpus)

    if gpus_per_worker > gpus:
        flag = "--gpus-per-worker" if settings.gpus_per_worker else "--tensor-split"
        demand = f"{flag} asks for {gpus_per_worker}"
    else:
        demand = f"--workers {workers} needs {needed_gpus}"
    raise TreadleError(
        f"{demand} GPUs, and CUDA sees {gpus}: ask for fewer, check CUDA_VISIBLE_DEVICES, or use --device cpu"
    )


def requested_gpus_per_worker(settings: ServeSettings) -> int:
    """How many GPUs a worker takes where there are any: 0 if the settings rule them out."""
    if settings.device == "cpu" or settings.gpu_layers == 0:
        return 0
    return settings.gpus_per_worker or len(settings.tensor_split) or 1


def count_usable_gpus(settings: ServeSettings) -> int:
    """How many GPUs may be used. Under `cuda`, none is an error. Under `auto`, it warns if a GPU was expected."""
    if not requested_gpus_per_worker(settings):
        return 0
    if settings.device == "auto" and not expects_gpus():
        if flags := settings.gpu_flags:
            log.warning("WARNING: there is no NVIDIA GPU for %s, so serving on the CPU", " and ".join(flags))
        return 0
    try:
        return count_gpus_in_child()
    except GpuError as error:
        if settings.device == "cuda":
            raise TreadleError(f"--device cuda: {error}") from None
        log.warning("WARNING: serving on the CPU, not the GPU: %s", error)
        return 0
