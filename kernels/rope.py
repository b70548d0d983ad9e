"""The rotation that gives Q and K their positions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FINE_POSITIONS = 256
STREAMS = 4


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head turns by its position times frequencies[i], and grows by `gain`. Other values stay."""

    frequencies: NDArray[np.float64]  # [pairs] radians for each position
    positions: int  # one more than the last that will be asked for
    halves: bool = False  # pair i is values i and i + pairs, and not 2i and 2i + 1
    gain: float = 1.0
    streams: NDArray[np.int32] | None = None  # [pairs] which of `Batch.streams` has its position, if not the token's

    def inverse(self) -> "Rope":
        """Turns the other way, with the same gain."""
        return replace(self, frequencies=-self.frequencies)

    @cached_property
    def table(self) -> NDArray[np.float32]:
        """[FINE_POSITIONS + coarse steps, cos or sin, pairs]: the turns for p % 256, then those for p - p % 256.

        Their complex product is the turn for p, to float32's precision at any position. Working out a float32
        angle would lose that, and a row for every position would take tens of megabytes.
        """
        steps = np.concatenate([np.arange(FINE_POSITIONS), np.arange(0, self.positions, FINE_POSITIONS)])
        angles = np.outer(steps, self.frequencies)
        turns = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        turns[:FINE_POSITIONS] *= self.gain
        return turns.astype(np.float32)
