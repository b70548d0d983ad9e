"""Other builds of the CPU kernels."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "kernels" / "cpu"


def build(target, *flags, compiler="cc", extra_sources=(), link_flags=()):
    """Compile with the package's own flags, then `flags`, and with warnings as errors."""
    command = [compiler, *(KERNELS / "compile_flags.txt").read_text().split(), "-Werror", f"-I{KERNELS}", *flags]
    sources = [*sorted(KERNELS.rglob("*.c")), *extra_sources]
    objects = [target.with_name(f"{source.stem}.o") for source in sources]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source, out: _run(*command, "-c", source, "-o", out), sources, objects))
    _run(*command, *objects, *link_flags, "-lm", "-o", target)
    return target


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
