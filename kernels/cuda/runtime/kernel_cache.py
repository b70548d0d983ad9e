"""CuPy's cache of compiled kernels, which is in the home folder unless CUPY_CACHE_DIR says otherwise."""

import os
import tempfile
from pathlib import Path


def prepare_kernel_cache() -> None:
    """Make CuPy keep its kernels in memory if it cannot write its folder. Call it before CuPy is imported."""
    default = os.path.expanduser("~/.cupy/kernel_cache")  # noqa: PTH111 (pathlib raises for a user with no home)
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError:
        # CuPy's import fails unless the folder exists, even if it will never be used.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR="/")
