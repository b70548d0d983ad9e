"""Times a machine's cores, so that a faster node can be given more layers."""

from contextlib import closing
from time import perf_counter

import numpy as np

from treadle.kernels.choose import open_backend
from treadle.kernels.tensors import RowCount

MATRIX_SHAPE = 16384, 4096  # In Q4_K that is 36 MiB, and so more than most caches hold.
_BLOCK_WEIGHTS, _BLOCK_BYTES = 256, 144
ROWS = 4  # as in a step of a few streams, which both the memory and the arithmetic limit
REPEATS = 10


def measure_cpu_speed(kernels: str, threads: int) -> float:
    """Return the bytes of weights that these kernels multiply a few rows by in a second, at best."""
    rows, columns = MATRIX_SHAPE
    size_bytes = rows * columns // _BLOCK_WEIGHTS * _BLOCK_BYTES
    with closing(open_backend(kernels, threads)) as backend:
        matrix = backend.matrix("Q4_K", MATRIX_SHAPE, np.zeros(size_bytes, np.uint8))
        row_count = RowCount(ROWS, np.array([ROWS], np.int32))
        x, out = backend.buffer(row_count, columns), backend.buffer(row_count, rows)
        backend.write(x, np.ones((ROWS, columns), np.float32))

        def seconds() -> float:
            start = perf_counter()
            backend.project(out, x, [matrix])
            return perf_counter() - start

        return size_bytes / min(seconds() for _ in range(REPEATS))
