"""Which backend a worker gets."""

from treadle.kernels.backend import Backend
from treadle.kernels.cpu.backend import CpuBackend, instruction_sets


def available_kernels() -> list[str]:
    """The kernels that this machine can run, best first."""
    return [*instruction_sets(), "reference"]


def open_backend(kernels: str, threads: int) -> Backend:
    if kernels == "reference":
        from treadle.kernels.reference import ReferenceBackend  # gguf is slow to import

        return ReferenceBackend()
    return CpuBackend(threads, instruction_sets()[0] if kernels == "auto" else kernels)
