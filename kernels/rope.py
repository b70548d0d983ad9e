"""Rotary position embedding (RoPE) as the backends take it. workers/models/rope.py works out its frequencies."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FINE_POSITIONS = 256  # the positions that have a row of their own in `Rope.table`
MROPE_AXES = 4  # the axes of multimodal RoPE (M-RoPE), on each of which a token has a position


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotation of each head of Q and K, which gives them their positions.

    Pair i of a head is rotated by its position times frequencies[i], and multiplied by `mscale`. The values beyond
    the pairs stay as they are.
    """

    frequencies: NDArray[np.float64]  # [pairs] radians for each position
    max_positions: int  # one more than the last position that will be asked for
    is_neox_style: bool = False  # NeoX's style: pair i is values i and i + pairs, and not 2i and 2i + 1
    mscale: float = 1.0
    mrope_axes: NDArray[np.int32] | None = None  # [pairs] for M-RoPE: the axis on which each pair finds its position
    # Each head of Q is also multiplied by query_scales[position // query_scale_tokens], in all of its values.
    query_scales: NDArray[np.float32] | None = None
    query_scale_tokens: int = 0

    def inverse(self) -> "Rope":
        """The opposite rotation, with the same `mscale`."""
        return replace(self, frequencies=-self.frequencies)

    @cached_property
    def table(self) -> NDArray[np.float32]:
        """Cosines and sines [FINE_POSITIONS + coarse positions, 2, pairs], in two parts.

        Position p has a fine row, for p % 256, and a coarse row, for p - p % 256. The complex product of the two is the
        rotation for p, to float32's precision at any position. Working out a float32 angle would lose that precision,
        and a row for every position would take tens of megabytes.
        """
        fine_positions = np.arange(FINE_POSITIONS)
        coarse_positions = np.arange(0, self.max_positions, FINE_POSITIONS)
        angles = np.outer(np.concatenate([fine_positions, coarse_positions]), self.frequencies)
        rotations = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        rotations[:FINE_POSITIONS] *= self.mscale
        return rotations.astype(np.float32)
