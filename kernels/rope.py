"""The rotation that gives Q and K their positions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FINE_POSITIONS = 256


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head is values 2i and 2i + 1, and turns by position · frequencies[i]. Later values stay."""

    frequencies: NDArray[np.float64]  # [pairs] radians for each position
    positions: int  # one more than the last that will be asked for

    @cached_property
    def table(self) -> NDArray[np.float32]:
        """[FINE_POSITIONS + coarse steps, cos or sin, pairs]: the turns for p % 256, then those for p - p % 256.

        Their complex product is the turn for p, to float32's precision at any position. Working out a float32
        angle would lose that, and a row for every position would take tens of megabytes.
        """
        steps = np.concatenate([np.arange(FINE_POSITIONS), np.arange(0, self.positions, FINE_POSITIONS)])
        angles = np.outer(steps, self.frequencies)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
