"""Other builds of the CPU kernels, with the package's own flags and with warnings as errors."""

import subprocess
import sysconfig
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


def compile_as_installed(folder, *flags):
    """As `compile_kernels`, with the very commands that setup.py runs, so that ccache knows them from the install.

    `flags` may only define macros. -Werror would make it another command, so any message counts as an error instead.
    """
    compiler = " ".join(sysconfig.get_config_vars("CC", "CFLAGS", "CCSHARED")).split()
    kernels = Path("src/treadle/kernels/cpu")

    def compile_source(source):
        target = folder / f"{source.stem}.o"
        command = [*compiler, *flags, f"-I{kernels}", "-c", kernels / source.relative_to(KERNELS), "-o", target]
        result = subprocess.run([*command, *_own_flags()], cwd=ROOT, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return target

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_source, sorted(KERNELS.rglob("*.c"))))


def compile_object(source, target, *flags, compiler="cc"):
    """Compile one source into the object file `target`, and return it."""
    _compile(compiler, *flags, "-c", source, "-o", target)
    return target


def build_program(target, sources, *flags, compiler="cc"):
    """Compile and link C and object files into `target`, and return it."""
    _compile(compiler, *flags, *sources, "-lm", "-o", target)
    return target


def _own_flags():
    return (KERNELS / "compile_flags.txt").read_text().split()


def _compile(compiler, *arguments):
    command = [compiler, *_own_flags(), "-Werror", f"-I{KERNELS}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
