"""`treadle doctor`: what this machine has, whether the kernels are right on it, and how to mend what is missing."""

import os
import platform
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from itertools import chain
from typing import TYPE_CHECKING

import typer

from treadle import __version__

if TYPE_CHECKING:
    from treadle.kernels.backend import Backend

_PACKAGES = ("numpy", "ray", "cupy-cuda12x", "cupy-cuda13x")


@dataclass(frozen=True, slots=True)
class _Finding:
    """One line of the report."""

    subject: str
    text: str
    is_problem: bool = False


def doctor() -> None:
    """Report this machine, test the kernels on it, and say how to mend what is missing."""
    has_problems = False
    for finding in chain(_machine_findings(), _cpu_findings(), _gpu_findings()):
        marker = "PROBLEM: " if finding.is_problem else ""
        print(f"{finding.subject:<9}{marker}{finding.text}", flush=True)
        has_problems = has_problems or finding.is_problem
    if has_problems:
        raise typer.Exit(1)


def _machine_findings() -> Iterator[_Finding]:
    from treadle.daemon.placement.description import describe_layout, describe_numa_nodes
    from treadle.daemon.placement.policy import PlacementRequest, place_workers
    from treadle.daemon.system.machine import inspect_machine
    from treadle.workers.memory.size_text import format_size

    machine = inspect_machine()
    yield _Finding("treadle", f"{__version__}, Python {platform.python_version()}, {platform.platform(terse=True)}")
    installed = (f"{name} {package.version}" for name in _PACKAGES for package in metadata.distributions(name=name))
    yield _Finding("packages", ", ".join(dict.fromkeys(installed)))
    memory = f"{format_size(machine.free_bytes)} of {format_size(machine.total_bytes)} free"
    yield _Finding("machine", f"cores: {machine.cores}, memory: {memory}")
    for line in describe_numa_nodes(machine.topology):
        yield _Finding("numa", line)
    yield _Finding("workers", "on the CPU, with a small model (`treadle plan` shows them for yours):")
    for line in describe_layout(place_workers(machine, PlacementRequest(worker_ram_bytes=0))):
        yield _Finding("", line)


def _cpu_findings() -> Iterator[_Finding]:
    from treadle.kernels.choose import open_backend
    from treadle.kernels.cpu.backend import instruction_sets
    from treadle.kernels.selftest import SelfTestError

    for name in instruction_sets():
        try:
            with closing(open_backend(name, threads=2)) as backend:
                _run_self_test(backend)
            yield _Finding("cpu", f"{name}: self-test passed")
        except SelfTestError as error:
            yield _Finding("cpu", f"{name}: {error}: choose other --kernels, and report this", is_problem=True)


def _gpu_findings() -> Iterator[_Finding]:
    from treadle.daemon.system.gpus import expects_gpus
    from treadle.kernels.choose import GpuError, count_gpus

    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield _Finding("cuda", f"CUDA_VISIBLE_DEVICES is {visible!r}")
    try:
        count = count_gpus()
    except GpuError as error:
        if expects_gpus():
            yield _Finding("cuda", str(error), is_problem=True)
        else:
            yield _Finding("cuda", "no NVIDIA GPU is visible, so models run on the CPU")
            yield _Finding("", f"If there should be one, {error}")
        return
    yield from map(_check_gpu, range(count))


def _check_gpu(index: int) -> _Finding:
    from treadle.kernels.choose import GpuError, as_gpu_error, open_gpu
    from treadle.kernels.cuda.backend import CudaBackend
    from treadle.workers.memory.size_text import format_size

    subject = f"cuda {index}"
    try:
        with closing(open_gpu(index)) as device, as_gpu_error(f"the self-test failed on {device.name}", "report this"):
            free_bytes = device.free_bytes()
            _run_self_test(CudaBackend(device))
    except GpuError as error:
        return _Finding(subject, str(error), is_problem=True)
    except MemoryError:
        return _Finding(subject, "too little memory is free to test it: nvidia-smi shows who has it", is_problem=True)
    return _Finding(subject, f"{device.name}, {format_size(free_bytes)} free: self-test passed")


def _run_self_test(backend: "Backend") -> None:
    """Check every weight format against the reference, and then attention over a quantised cache, and recurrence."""
    from treadle.kernels.selftest import check_kernels
    from treadle.kernels.tensors import WEIGHT_FORMATS

    check_kernels(backend, WEIGHT_FORMATS, group=4, head_dim=128)
    check_kernels(backend, (), group=3, head_dim=64, key_type="q8_0", value_type="q8_0", is_recurrent=True)
