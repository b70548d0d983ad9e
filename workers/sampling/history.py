"""Keeps a request's `TokenHistory` up to date, for the penalties and DRY.

The counting is in C. Which tokens are DRY's sequence breakers depends on their text, so that is decided here.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.host.history import ENDS_BREAKER, IS_BREAKER, FusedPenalties, PenaltySettings, TokenHistory
from treadle.kernels.tensors import Ints
from treadle.workers.protocol.sampling_params import SamplingParams

_MAX_BREAKER_CHARACTERS = 40
_MAX_BREAKER_TOKENS = 20  # how far back to look for the start of a breaker that spans tokens
_MATCHES_NOTHING = b"(?!)"


def has_penalties(params: SamplingParams) -> bool:
    """Whether the repeat, frequency or presence penalty is on."""
    has_strength = params.repeat_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0
    return has_strength and params.repeat_last_n != 0


def has_dry(params: SamplingParams) -> bool:
    return params.dry_multiplier > 0 and params.dry_base >= 1 and params.dry_penalty_last_n != 0


def older_repeat_penalty(params: SamplingParams) -> float:
    """The repeat penalty of a token that is only in the older half of the window."""
    if params.repeat_penalty > 1 and 0 < params.rep_pen_slope < 1:
        return 1 + (params.repeat_penalty - 1) * params.rep_pen_slope
    return params.repeat_penalty


class HistoryTracker:
    """Mirrors a list of tokens into `history`, with each one's flags for DRY.

    The list's owner calls `advance` after it appends a token, and `history.rewind` when it removes some.
    """

    def __init__(
        self,
        params: SamplingParams,
        tokens: Sequence[int],
        capacity: int,
        pieces: Sequence[bytes],
        fused: FusedPenalties,
    ) -> None:
        """`pieces` has the bytes of each token in the vocabulary."""
        self._tokens = tokens
        self._pieces = pieces
        breaker_texts = params.dry_sequence_breakers if has_dry(params) else ()
        self._breakers = {text[:_MAX_BREAKER_CHARACTERS].encode() for text in breaker_texts if text}
        self._find_breaker = re.compile(b"|".join(map(re.escape, self._breakers)) or _MATCHES_NOTHING).search
        self._long_breakers = [breaker for breaker in self._breakers if len(breaker) > 1]  # These can span tokens.

        self.history = TokenHistory(_penalty_settings(params, capacity), fused, len(pieces), capacity)
        initial_tokens = np.array(tokens, np.int32)
        self.history.extend(initial_tokens, self._initial_flags(initial_tokens))

    def advance(self) -> None:
        """Take in the token that was just appended."""
        token = self._tokens[-1]
        if self._find_breaker(self._pieces[token]):
            flags = IS_BREAKER | ENDS_BREAKER
        elif self._long_breakers and self._ends_long_breaker():
            flags = ENDS_BREAKER
        else:
            flags = 0
        if not self.history.push(token, flags):
            raise IndexError("the history is full")

    def _ends_long_breaker(self) -> bool:
        """Whether a breaker that began in an earlier token ends in the newest."""
        text = b"".join([self._pieces[token] for token in self._tokens[-1 - _MAX_BREAKER_TOKENS :]])
        earliest_end = len(text) - len(self._pieces[self._tokens[-1]]) + 1
        return any(text.find(breaker, max(0, earliest_end - len(breaker))) >= 0 for breaker in self._long_breakers)

    def _initial_flags(self, tokens: Ints) -> NDArray[np.uint8]:
        """The flags [n] of the tokens [n] that the request arrives with.

        Only the last use of a breaker that spans tokens matters, since a rewind never goes back into these tokens.
        """
        if not self._breakers:
            return np.zeros(len(tokens), np.uint8)
        distinct, inverse = np.unique(tokens, return_inverse=True)
        distinct_pieces = [self._pieces[token] for token in distinct.tolist()]
        distinct_flags = [IS_BREAKER | ENDS_BREAKER if self._find_breaker(piece) else 0 for piece in distinct_pieces]
        flags = np.array(distinct_flags, np.uint8)[inverse]
        if self._long_breakers:
            text = b"".join([self._pieces[token] for token in self._tokens])
            token_ends = np.array([len(piece) for piece in distinct_pieces])[inverse].cumsum()
            for breaker in self._long_breakers:
                start = text.rfind(breaker)
                if start >= 0:
                    flags[np.searchsorted(token_ends, start + len(breaker))] |= ENDS_BREAKER
        return flags


def _penalty_settings(params: SamplingParams, capacity: int) -> PenaltySettings:
    def window_tokens(last_n: int) -> int:
        return capacity if last_n < 0 else min(last_n, capacity)

    return PenaltySettings(
        penalty_window=window_tokens(params.repeat_last_n) if has_penalties(params) else 0,
        repeat_penalty=params.repeat_penalty,
        older_repeat_penalty=older_repeat_penalty(params),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        dry_window=window_tokens(params.dry_penalty_last_n) if has_dry(params) else 0,
        dry_allowed_length=min(params.dry_allowed_length, capacity),
        dry_multiplier=params.dry_multiplier,
        dry_base=params.dry_base,
    )
