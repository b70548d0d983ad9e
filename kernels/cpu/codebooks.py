"""The small quantisations' codebooks in the form that formats/decoded.h reads."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.codebooks import codebook


@cache
def packed_codebook(format: str) -> NDArray[np.uint16]:
    """A word for each entry, with a field for each column: its level's rank. Even columns are in the low byte."""
    levels = codebook(format)
    ranks = np.searchsorted(np.unique(levels), levels)
    columns = np.arange(levels.shape[1])
    field_bits = 16 // len(columns)
    shifts = columns % 2 * 8 + columns // 2 * field_bits
    return np.asarray((ranks << shifts).sum(axis=1), np.uint16)
