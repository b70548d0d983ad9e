"""Which backend a worker gets, and why a GPU cannot be had."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.kernels.backend import Backend
from treadle.kernels.cpu.backend import CpuBackend, instruction_sets
from treadle.kernels.cuda.device import Device

OLDEST_ARCHITECTURE = 75
_INSTALL = "install Treadle's cuda12 or cuda13 extra, whichever matches the CUDA version that nvidia-smi shows"
_USUAL_FIX = "run `treadle doctor` and report what it says; --device cpu does without the GPU"
_NO_GPU = "CUDA sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all"
# Words in CuPy's errors, and what to do about each.
_REMEDIES = {
    "InsufficientDriver": "the NVIDIA driver is missing, or older than CuPy's CUDA: install or update it, "
    "and give a container --gpus all",
    "SystemDriverMismatch": "the NVIDIA driver's library and kernel module differ, as they do after an update: reboot",
    "NoDevice": _NO_GPU,
    "libnvrtc": f"NVRTC, which compiles the kernels, is missing: {_INSTALL}",
}


class GpuError(Exception):
    """A GPU cannot be used. The message is one line, with the cause and the fix."""


def available_kernels() -> list[str]:
    """The kernels that this machine can run, best first."""
    return [*instruction_sets(), "reference"]


def open_backend(kernels: str, threads: int) -> Backend:
    if kernels == "reference":
        from treadle.kernels.reference import ReferenceBackend  # gguf is slow to import

        return ReferenceBackend()
    return CpuBackend(threads, instruction_sets()[0] if kernels == "auto" else kernels)


def count_gpus() -> int:
    """How many this process sees, which is at least one. It loads the driver, so the daemon asks a child."""
    with as_gpu_error("CUDA did not start"):
        from treadle.kernels.cuda.cupy_device import gpu_count

        if not (count := gpu_count()):
            raise GpuError(_NO_GPU)
    return count


def open_gpu(index: int) -> Device:
    with as_gpu_error(f"GPU {index} cannot be opened"):
        from treadle.kernels.cuda.cupy_device import CupyDevice

        device = CupyDevice(index)
    if device.architecture < OLDEST_ARCHITECTURE:
        device.close()
        raise GpuError(
            f"{device.name} is sm_{device.architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} (Turing) or "
            "later: choose another GPU with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    return device


@contextmanager
def as_gpu_error(what: str, fix: str = _USUAL_FIX, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """CuPy's errors are of many types and many lines. They leave the block as `GpuError`, or as `MemoryError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (GpuError, MemoryError, *passing)):
            raise
        text = " ".join(str(error).split()) or type(error).__name__
        if "out of memory" in text:  # in loading a module or making a graph, which the driver allocates for
            raise MemoryError(text) from error
        if remedy := next((remedy for word, remedy in _REMEDIES.items() if word in text), None):
            raise GpuError(remedy) from error
        if isinstance(error, ImportError):
            cause = "is not installed" if error.name == "cupy" else f"cannot be imported ({text[:200]})"
            raise GpuError(f"CuPy {cause}: {_INSTALL}") from error
        raise GpuError(f"{what} ({text[:300]}): {fix}") from error
