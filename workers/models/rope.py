"""The settings of RoPE (rotary position embeddings), and the frequencies that they give.

rope_resolution.py decides which settings a model gets. Their names are llama.cpp's.
"""

from dataclasses import dataclass, field
from math import ceil, floor, log, pi
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.rope import MROPE_AXES, Rope

# "norm" pairs each value with its neighbour, and the others with the one half a head away. The last three are M-RoPE,
# in which each pair takes its position from one of several streams, or axes (time, height and width).
RopeStyle = Literal["norm", "neox", "multi", "interleaved", "vision"]

ROPE_SCALINGS = ("none", "linear", "yarn")
MAX_CONTEXT_TOKENS = 1 << 24


@dataclass(frozen=True, slots=True)
class RopeOptions:
    """The RoPE settings that one source gives: either the flags or a model's file.

    None means unset, so that 0 can be a value.
    """

    scaling: str | None = None
    freq_base: float | None = None
    freq_scale: float | None = None
    orig_tokens: int | None = None
    ext_factor: float | None = None
    attn_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


@dataclass(frozen=True, slots=True)
class RopeSettings:
    """The RoPE settings that a model runs with. The fingerprint holds the fields in this order."""

    scaling: str = "none"  # one of `ROPE_SCALINGS`
    freq_base: float = 10000.0
    freq_scale: float = 1.0  # multiplies positions: 0.25 stretches the context four times
    orig_tokens: int = 0  # the context before any scale
    ext_factor: float = 0.0  # how much of YaRN's ramp is used
    attn_factor: float = 1.0  # multiplies Q and K
    beta_fast: float = 32.0  # YaRN leaves unscaled the pairs that make more turns than this in the original context
    beta_slow: float = 1.0  # and scales in full those that make fewer than this
    sources: dict[str, str] = field(default_factory=dict)  # for each field above: flag, file, default or automatic
    context_tokens: int = 0  # what a request may use
    note: str = ""  # why a setting was picked

    def build_rope(
        self,
        dims: int,
        positions: int,
        style: RopeStyle = "norm",
        sections: tuple[int, ...] = (),
        factors: ArrayLike = 1,
        rounds_ramp: bool = True,
    ) -> Rope:
        """Build the rotation that the kernels apply, for `positions` positions.

        `dims` of a head's values rotate, or for "vision" twice as many. `sections` has how many pairs each of M-RoPE's
        streams gets. `factors`, [pairs] or one number, divide the frequencies. `rounds_ramp` widens YaRN's ramp to
        whole pairs.
        """
        pairs = np.arange(dims if style == "vision" else dims // 2)
        streams, exponents = _streams_and_exponents(style, sections, pairs)
        frequencies = self.freq_base ** (-2 * exponents / dims) / np.asarray(factors, np.float64)
        unscaled_share = np.zeros(len(pairs))
        gain = self.attn_factor
        if self.ext_factor:
            unscaled_share = self.ext_factor * (1 - self._yarn_ramp(pairs, dims, rounds_ramp))
            gain *= 1 + 0.1 * log(1 / self.freq_scale)
        scales = unscaled_share + (1 - unscaled_share) * self.freq_scale
        is_neox = style != "norm"
        return Rope(frequencies * scales, positions, is_neox, gain, streams)

    def _yarn_ramp(self, pairs: NDArray[Any], dims: int, is_rounded: bool) -> NDArray[Any]:
        """Return [pairs], rising from 0 for the fast pairs, which YaRN leaves alone, to 1 for the slow ones."""
        first = self._pair_with_turns(self.beta_fast, dims)
        last = self._pair_with_turns(self.beta_slow, dims)
        first = max(0, floor(first) if is_rounded else first)
        last = min(ceil(last) if is_rounded else last, dims - 1)
        ramp: NDArray[Any] = np.clip((pairs - first) / max(0.001, last - first), 0, 1)
        return ramp

    def _pair_with_turns(self, turns: float, dims: int) -> float:
        """Return the index of the pair that makes this many turns over the original context."""
        return dims * log(self.orig_tokens / (2 * pi * turns)) / (2 * log(self.freq_base))


def _streams_and_exponents(
    style: RopeStyle, sections: tuple[int, ...], pairs: NDArray[Any]
) -> tuple[NDArray[np.int32] | None, NDArray[Any]]:
    """Return each pair's stream of positions, and its number in the exponent of its frequency. Both are [pairs]."""
    if style in ("norm", "neox"):
        return None, pairs
    section_sizes = np.pad(sections, (0, MROPE_AXES - len(sections)))
    period = section_sizes[:2].sum() if style == "vision" else section_sizes.sum()
    offsets = pairs % period
    if style == "interleaved":  # The first three streams take turns while their sections last, and then the fourth.
        in_turn = offsets % 3
        return np.where(offsets < 3 * section_sizes[in_turn], in_turn, 3).astype(np.int32), pairs
    streams = np.searchsorted(section_sizes.cumsum(), offsets, side="right").astype(np.int32)
    if style == "vision":  # Each section's frequencies start again from the highest.
        return streams, offsets - section_sizes[0] * streams
    return streams, pairs
