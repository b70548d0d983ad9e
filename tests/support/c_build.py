"""Other builds of the CPU kernels, with the package's own flags and with warnings as errors."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "kernels" / "cpu"


def compile_kernels(folder, *flags, compiler="cc"):
    """Compile the library's sources into `folder`, and return the object files."""
    sources = sorted(KERNELS.rglob("*.c"))
    objects = [folder / f"{source.stem}.o" for source in sources]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source, out: _compile(compiler, *flags, "-c", source, "-o", out), sources, objects))
    return objects


def compile_object(source, target, *flags, compiler="cc"):
    """Compile one source into the object file `target`, and return it."""
    _compile(compiler, *flags, "-c", source, "-o", target)
    return target


def build_program(target, sources, *flags, compiler="cc"):
    """Compile and link C and object files into `target`, and return it."""
    _compile(compiler, *flags, *sources, "-lm", "-o", target)
    return target


def _compile(compiler, *arguments):
    own_flags = (KERNELS / "compile_flags.txt").read_text().split()
    command = [compiler, *own_flags, "-Werror", f"-I{KERNELS}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
