"""How the settings share out this machine's GPUs among workers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.gpus import GpuMemory, count_gpus_in_child, expects_gpus, measure_gpus_in_child
from treadle.kernels.choose import GpuError
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

T = TypeVar("T")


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
    if not settings.may_use_gpus:
        return 0
    return settings.gpus_per_worker or len(settings.tensor_split) or 1


def count_usable_gpus(settings: ServeSettings) -> int:
    """How many GPUs may be used. Under `cuda`, none is an error. Under `auto`, it warns if a GPU was expected."""
    return _ask_driver(settings, count_gpus_in_child) or 0


def measure_usable_gpus(models: Sequence[ServeSettings]) -> tuple[GpuMemory, ...]:
    """The GPUs that these models may share. None is no error, since only a model that needs one must fail for it."""
    for settings in sorted(models, key=lambda settings: not settings.gpu_flags):
        if requested_gpus_per_worker(settings):
            return _ask_driver(replace(settings, device="auto"), measure_gpus_in_child) or ()
    return ()


def _ask_driver(settings: ServeSettings, ask: Callable[[], T]) -> T | None:
    """The answer to a question about the GPUs, or None if the CPU is to serve."""
    if not requested_gpus_per_worker(settings):
        return None
    if settings.device == "auto" and not expects_gpus():
        if flags := settings.gpu_flags:
            log.warning("WARNING: there is no NVIDIA GPU for %s, so serving on the CPU", " and ".join(flags))
        return None
    try:
        return ask()
    except GpuError as error:
        if settings.device == "cuda":
            raise TreadleError(f"--device cuda: {error}") from None
        log.warning("WARNING: serving on the CPU, not the GPU: %s", error)
        return None
