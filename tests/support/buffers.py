"""Short ways to hand arrays to a backend."""

import numpy as np

from treadle.kernels.tensors import RowCount


def filled(backend, values, rows=None):
    values = np.asarray(values, np.float32)
    buffer = backend.buffer(rows or RowCount(len(values)), values.shape[1])
    backend.write(buffer, values)
    return buffer


def ints(values):
    return np.array(values, np.int32)


def floats(values):
    return np.array(values, np.float32)
