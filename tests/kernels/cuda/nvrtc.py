"""Compiles as CuPy would for a GPU, with none. `RawModule.compile` needs a driver, so this uses CuPy's private API."""

import re
from typing import NamedTuple

from treadle.kernels.cuda.runtime.launcher import parse_signatures
from treadle.kernels.cuda.runtime.sources import COMPILE_OPTIONS

ARCHITECTURES = 75, 80, 89, 90
STATIC_SHARED_BYTES, BLOCK_REGISTERS = 48 << 10, 64 << 10


class NvrtcOutput(NamedTuple):
    ptx: str
    log: str
    cubin: bytes


class KernelResources(NamedTuple):
    registers: int
    shared_bytes: int
    spilled_bytes: int

    @property
    def allocated_registers(self):
        return -(-self.registers // 8) * 8


def resources_of(name, log):
    report = re.search(rf"properties for {name}\n.*?Used \d+ registers[^\n]*", log, re.DOTALL)[0]
    numbers = {what: int(count) for count, what in re.findall(r"(\d+) (registers|bytes smem|bytes spill)", report)}
    return KernelResources(numbers["registers"], numbers.get("bytes smem", 0), numbers["bytes spill"])


def compile_for(architecture, source):
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import nvrtc

    cupy_options = *assemble_cupy_compiler_options(COMPILE_OPTIONS), "-ftz=true", "--device-as-default-execution-space"
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*cupy_options, f"-arch=sm_{architecture}", "--ptxas-options=-v"])
        cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops its last byte.
        return NvrtcOutput(nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program), cubin)
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def faults(architecture, source):
    """Yield each warning, each limit of a GPU that a kernel exceeds, and each disagreement with the launcher."""
    ptx, log, _ = compile_for(architecture, source)
    yield from re.findall(r".*warning.*", log)
    entries = dict(re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx))
    if entries.keys() != parse_signatures(source).keys():
        yield f"the launcher finds {list(parse_signatures(source))} among {list(entries)}"
    for name, signature in parse_signatures(source).items():
        resources = resources_of(name, log)
        if resources.spilled_bytes:
            yield f"{name} spills"
        if resources.allocated_registers * signature.max_threads > BLOCK_REGISTERS:
            yield f"{name} has too many registers for a block"
        if resources.shared_bytes > STATIC_SHARED_BYTES:
            yield f"{name} has too much shared memory"
        packed = [
            "u64" if parameter.is_pointer else {"int": "u32", "float": "f32"}[parameter.type]
            for parameter in signature.parameters
        ]
        if re.findall(r"\.param \.(\w+)", entries[name]) != packed:
            yield f"{name} does not take what the launcher packs"


def faults_of(architecture, variant):
    return [f"{variant} on sm_{architecture}: {fault}" for fault in faults(architecture, variant.source())]
