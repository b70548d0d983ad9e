"""Compiles the CPU kernels when the package is built. Everything else is in pyproject.toml."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("src/treadle/kernels/cpu")
# An instruction of each set that an older assembler may not know.
NEW_INSTRUCTIONS = {"AVX_VNNI": "{vex} vpdpbusd %ymm0, %ymm0, %ymm0", "AVX512_VNNI": "vpdpbusd %zmm0, %zmm0, %zmm0"}


def compile_in_parallel(compile_sources: Callable[..., list[str]], sources: list[str], **options: object) -> list[str]:
    """Compile a source on each core, and return the object files. setuptools would compile one after another."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda source: compile_sources([source], **options)[0], sources))


class BuildKernels(build_ext):
    """Leaves out the kernels that the assembler is too old for, as binutils before 2.36 is for AVX-VNNI."""

    def build_extension(self, ext: Extension) -> None:
        for name, instruction in NEW_INSTRUCTIONS.items():
            if platform.machine() == "x86_64" and not self.assembles(instruction):
                self.warn(f"the assembler does not know {name}, so those kernels are left out")
                ext.define_macros.append((f"TREADLE_NO_{name}", None))
        self.compiler.compile = partial(compile_in_parallel, self.compiler.compile)
        super().build_extension(ext)

    def assembles(self, instruction: str) -> bool:
        with TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(f'__asm__("{instruction}");\n')
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except CompileError:
                return False
        return True


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            "treadle.kernels.cpu._native",
            sources=sorted(map(str, SOURCE.rglob("*.c"))),
            depends=sorted(map(str, SOURCE.rglob("*.h"))),
            include_dirs=[str(SOURCE)],
            extra_compile_args=(SOURCE / "compile_flags.txt").read_text().split(),
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
