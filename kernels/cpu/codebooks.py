"""The codebooks of the IQ1, IQ2 and IQ3 formats, in the form that formats/decoded.h reads."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.codebooks import codebook


@cache
def packed_codebook(format: str) -> NDArray[np.uint16]:
    """A format's codebook as one 16-bit word for each entry.

    The word has a field for each column, which holds the rank of that column's level among all levels. Even columns
    are in the low byte, and odd ones in the high byte.
    """
    levels = codebook(format)
    ranks = np.searchsorted(np.unique(levels), levels)
    columns = np.arange(levels.shape[1])
    field_bits = 16 // len(columns)
    field_in_byte, byte = np.divmod(columns, 2)
    shifts = byte * 8 + field_in_byte * field_bits
    return np.asarray((ranks << shifts).sum(axis=1), np.uint16)
