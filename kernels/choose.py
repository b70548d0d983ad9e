"""Opens a CPU backend or a GPU, and turns the ways in which a GPU can fail into errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exc

from treadle.kernels.backend import Backend
from treadle.kernels.cpu.backend import CpuBackend, instruction_sets
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.kernel_cache import prepare_kernel_cache

MIN_COMPUTE_CAPABILITY = 75  # Turing
_INSTALL_ADVICE = "install Treadle's cuda12 or cuda13 extra, whichever matches the CUDA version that nvidia-smi shows"
_USUAL_FIX = "run `treadle doctor` and report what it says; --device cpu does without the GPU"
_NO_GPU = "CUDA sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all"
# CuPy reports a fault of the device or the driver as a RuntimeError. These come from a mistake in Python code.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
# Words in CuPy's errors, and what to do about each.
_REMEDIES = {
    "InsufficientDriver": "the NVIDIA driver is missing, or older than CuPy's CUDA: install or update it, "
    "and give a container --gpus all",
    "SystemDriverMismatch": "the NVIDIA driver's library and kernel module differ, as they do after an update: reboot",
    "NoDevice": _NO_GPU,
    "libnvrtc": f"NVRTC, which compiles the kernels, is missing: {_INSTALL_ADVICE}",
}


class GpuError(Exception):
    """A GPU cannot be used. The message is one line, with the cause and the fix."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback  # for the log, if the cause is of no known kind


def available_kernels() -> list[str]:
    """The names of the CPU kernels that this machine can run, best first."""
    return [*instruction_sets(), "reference"]


def open_backend(kernels: str, threads: int) -> Backend:
    """A backend on the CPU. `kernels` is one of `available_kernels()`, or "auto" for the best."""
    if kernels == "reference":
        from treadle.kernels.reference import ReferenceBackend  # gguf is slow to import

        return ReferenceBackend()
    return CpuBackend(threads, instruction_sets()[0] if kernels == "auto" else kernels)


def count_gpus() -> int:
    """How many GPUs this process sees. With none it raises `GpuError`.

    It loads the driver, so the daemon calls it in a child process.
    """
    prepare_kernel_cache()
    with as_gpu_error("CUDA did not start"):
        from treadle.kernels.cuda.runtime.cupy_device import gpu_count

        count = gpu_count()
        if not count:
            raise GpuError(_NO_GPU)
    return count


def open_gpu(index: int) -> CudaDevice:
    """The GPU with this index, if the kernels can run on it."""
    prepare_kernel_cache()
    with as_gpu_error(f"GPU {index} cannot be opened"):
        from treadle.kernels.cuda.runtime.cupy_device import CupyDevice

        device = CupyDevice(index)
    if device.architecture < MIN_COMPUTE_CAPABILITY:
        device.close()
        raise GpuError(
            f"{device.name} is sm_{device.architecture}, and the kernels need sm_{MIN_COMPUTE_CAPABILITY} (Turing) or "
            "later: choose another GPU with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    return device


@contextmanager
def as_gpu_error(
    what: str,
    fix: str = _USUAL_FIX,
    passing: tuple[type[Exception], ...] = (),
    explained: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Turn errors in the `with` block into `GpuError` or `MemoryError`, except for the types in `passing`.

    CuPy's errors are of many types and many lines. An error with no known remedy is reported as `what` and `fix`,
    unless it is a bug in Python code. Both bring their traceback, except for the types in `explained`.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (GpuError, MemoryError, *passing)):
            raise
        text = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, _BUGS):
            bug = f"a bug in Treadle, and no fault of the GPU ({type(error).__name__}: {text[:300]})"
            raise GpuError(f"{bug}: please report it; --device cpu does without the GPU", format_exc()) from error
        if "out of memory" in text:  # in loading a module or making a graph, which the driver allocates for
            raise MemoryError(text) from error
        for word, remedy in _REMEDIES.items():
            if word in text:
                raise GpuError(remedy) from error
        if isinstance(error, ImportError):
            cause = "is not installed" if error.name == "cupy" else f"cannot be imported ({text[:200]})"
            raise GpuError(f"CuPy {cause}: {_INSTALL_ADVICE}") from error
        traceback = "" if isinstance(error, explained) else format_exc()
        raise GpuError(f"{what} ({text[:300]}): {fix}", traceback) from error
