"""The codebooks of the IQ1, IQ2 and IQ3 formats, whose blocks hold indices into a fixed table of weight patterns.

The tables are part of the GGUF format, and come from the gguf package.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

CODEBOOK_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def codebook(format: str) -> NDArray[np.int8]:
    """A format's levels [entries, 4 or 8] of neighbouring weights, before a block's signs, offsets and scales."""
    import gguf  # slow to import, and most models have no codebook

    quantisation = getattr(gguf.quants, format)
    quantisation.init_grid()
    return np.asarray(quantisation.grid, np.int8).reshape(quantisation.grid_shape)
