"""The flags for what a worker computes on."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError, one_of
from treadle.daemon.settings.flags.memory import ALL_LAYERS, WORKER_PANEL, count_flag, gpu_flag, unless_automatic

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

NUMA_MODES = ("auto", "distribute", "isolate", "numactl")
DEVICES = ("auto", "cpu", "cuda")

_worker_flag = partial(FlagInfo, panel=WORKER_PANEL)

ThreadsFlag = Annotated[
    int, count_flag("-t --threads", max=1024, help="Threads for arithmetic.", show_default="a share of the cores")
]
NumaFlag = Annotated[
    str,
    _worker_flag(
        metavar="MODE",
        help="How to use NUMA nodes: auto, distribute, isolate or numactl.",
        show_default="a worker on each, if the model fits",
    ),
]
DeviceFlag = Annotated[
    str, gpu_flag("-dev --device", metavar="NAME", help="auto, cpu or cuda.", show_default="a GPU if one works")
]


@dataclass(frozen=True)
class DeviceFlags:
    """Threads, kernels and GPUs."""

    threads: ThreadsFlag = 0
    numa: NumaFlag = "auto"
    kernels: Annotated[str, _worker_flag(metavar="NAME", help="For the CPU: an instruction set, or reference.")] = (
        "auto"
    )
    device: DeviceFlag = "auto"
    gpus_per_worker: Annotated[
        int | None, gpu_flag(metavar="N", min=1, help="GPUs for each copy of the model.", show_default="1")
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        return replace(
            settings,
            threads=unless_automatic(self.threads),
            numa=parse_numa_mode(self.numa),
            kernels=self.kernels,
            device=parse_device(self.device),
            gpus_per_worker=self.gpus_per_worker,
        )


def parse_device(name: str) -> str:
    if name == "none":  # llama-server's word
        return "cpu"
    if name not in DEVICES:
        complaint = f"it is {one_of(DEVICES)}, not {name}. CUDA_VISIBLE_DEVICES picks the cards"
        raise InvalidSettingError(complaint, "--device")
    return name


def parse_numa_mode(mode: str) -> str:
    if mode not in NUMA_MODES:
        raise InvalidSettingError(f"it is {one_of(NUMA_MODES)}, not {mode[:40]!r}", "--numa")
    return mode


def check_kernels_available(settings: "ServeSettings") -> None:
    """Refuse CPU kernels that this machine cannot run. On a cluster, each node says what it runs."""
    if settings.kernels == "auto" or settings.ray_address:
        return
    from treadle.kernels.choose import available_kernels

    available = available_kernels()
    if settings.kernels not in available:
        raise InvalidSettingError(f"this machine runs {', '.join(available)}, not {settings.kernels}", "--kernels")


def check_gpu_flags(settings: "ServeSettings") -> None:
    """Refuse GPU flags that contradict each other."""
    if not settings.may_use_gpus:
        needing_gpu = settings.gpu_flags
        if settings.device == "cuda":
            needing_gpu.append("--device cuda")
        if needing_gpu:
            cause = "--device cpu" if settings.device == "cpu" else "-ngl 0"
            raise InvalidSettingError(f"{needing_gpu[0]} needs a GPU, which {cause} rules out")
    elif settings.tensor_split and settings.gpus_per_worker not in (None, len(settings.tensor_split)):
        complaint = f"it needs a share for each of --gpus-per-worker {settings.gpus_per_worker}"
        raise InvalidSettingError(complaint, "--tensor-split")


def bound_to_gpus(settings: "ServeSettings") -> "ServeSettings":
    """The settings with nothing left for the planner to move to the CPU, if this machine has a GPU to use.

    A daemon that loads beside another finds that one's memory taken, and must not settle for less.
    """
    from treadle.daemon.system.gpus import expects_gpus

    if not (settings.may_use_gpus and expects_gpus()):
        return settings
    cpu_experts = replace(settings.cpu_experts, first_layers=settings.cpu_experts.first_layers or 0)
    return replace(settings, device="cuda", gpu_layers=settings.gpu_layers or ALL_LAYERS, cpu_experts=cpu_experts)
