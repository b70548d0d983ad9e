"""Loads the compiled kernels. They are a plain C library, which needs no Python headers to build."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cffi import FFI


def library_path() -> str:
    """Return where the library is. TREADLE_CPU_LIBRARY names another build, such as one with sanitizers."""
    spec = find_spec("treadle.kernels.cpu._native")
    path = os.environ.get("TREADLE_CPU_LIBRARY") or (spec and spec.origin)
    if not path:
        raise ImportError("Treadle's CPU kernels are not built: install the package, or run make in a checkout")
    return path


@cache
def load_library() -> tuple[Any, Any]:
    """Return cffi's `FFI`, which knows the types of api.h, and the library."""
    ffi = FFI()
    ffi.cdef(Path(__file__).with_name("api.h").read_text("utf-8"))
    return ffi, ffi.dlopen(library_path())
