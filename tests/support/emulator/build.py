"""Compiles the runtime, and kernels to run on it, with g++. The results are kept between runs."""

import fcntl
import platform
import re
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path

from treadle.kernels.cuda.runtime.launcher import parse_signatures

FOLDER = Path(__file__).parent
_BUILT = FOLDER.parents[2] / "build" / "emulator"
_FLAGS = (
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-fno-exceptions", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-U_FORTIFY_SOURCE"),
    *(("-march=x86-64-v3", "-fcf-protection=none") if platform.machine() == "x86_64" else ()),
)
_KERNEL_FLAGS = "-DCUDA_EMULATOR", "-O1", "-g1", "-fno-gnu-unique", "-Wno-unknown-pragmas"
_CHECK_FLAGS = (
    "-fsanitize=thread,alignment,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
)


@cache
def build_runtime() -> Path:
    return _build('#include "runtime.cpp"\n', ("-O3",), ())


def build_kernels(source: str, checked: bool) -> Path:
    """Compile a CUDA text to a library. With `checked`, each load and store calls memory_checks.h."""
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in parse_signatures(source))
    text = f'#include "cuda.h"\n{source}\n#line 1 "exports"\n{exports}'
    # The C library's start files would put a variable of their own among those that stand for shared memory.
    linking = "-nostartfiles", "-Wl,-Bsymbolic,-z,defs", str(build_runtime())
    return _build(text, _KERNEL_FLAGS + _CHECK_FLAGS if checked else _KERNEL_FLAGS, linking)


def source_lines(library: Path, offset: int) -> list[str]:
    """The line of CUDA text at an offset into a library, and then those that it was inlined into."""
    found = subprocess.check_output(["addr2line", "--inlines", "--basenames", "-e", library, hex(offset)], text=True)
    return re.findall(r"\S+\.cuh?:\d+", found)


@cache
def _emulator_hash() -> str:
    paths = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])
    return sha256(subprocess.check_output(["g++", "--version"]) + b"".join(map(Path.read_bytes, paths))).hexdigest()


def _build(text: str, flags: tuple[str, ...], linking: tuple[str, ...]) -> Path:
    """Build a library unless it is cached. Of several that ask at once, one compiles and the rest wait."""
    key = sha256(repr((_emulator_hash(), text, _FLAGS, flags, linking)).encode()).hexdigest()[:24]
    library, code, partial, lock_path = (_BUILT / f"{key}.{suffix}" for suffix in ("so", "o", "partial", "lock"))
    _BUILT.mkdir(parents=True, exist_ok=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # In two steps, because linking with -fsanitize would bring in the sanitizers' own libraries.
            _run_compiler(*_FLAGS, *flags, f"-I{FOLDER}", "-c", "-xc++", "-", "-o", code, text=text)
            _run_compiler("-shared", code, *linking, "-o", partial)
            code.unlink()
            partial.rename(library)
    return library


def _run_compiler(*arguments: str | Path, text: str = "") -> None:
    result = subprocess.run(["g++", *arguments], input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr[:4000]}")
