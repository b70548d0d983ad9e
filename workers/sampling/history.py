"""A request's history as the penalties and DRY see it. The counting is in C; what breaks a run is decided here."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Ints
from treadle.kernels.host.history import ENDS_BREAKER, IS_BREAKER, Fusion, History, HistorySettings
from treadle.workers.protocol.sampling_params import SamplingParams

_MAX_BREAKER_CHARACTERS = 40
_MAX_BREAKER_TOKENS = 20


def has_penalties(settings: SamplingParams) -> bool:
    strengths = settings.repeat_penalty, settings.frequency_penalty, settings.presence_penalty
    return settings.repeat_last_n != 0 and strengths != (1, 0, 0)


def has_dry(settings: SamplingParams) -> bool:
    return settings.dry_multiplier > 0 and settings.dry_base >= 1 and settings.dry_penalty_last_n != 0


class Repeats:
    """Follows `tokens`, a list that its owner changes."""

    def __init__(
        self, settings: SamplingParams, tokens: list[int], capacity: int, pieces: Sequence[bytes], fusion: Fusion
    ) -> None:
        self._tokens, self._pieces = tokens, pieces
        texts = settings.dry_sequence_breakers if has_dry(settings) else ()
        self._breakers = {text[:_MAX_BREAKER_CHARACTERS].encode() for text in texts if text}
        self._find_breaker = re.compile(b"|".join(map(re.escape, self._breakers)) or b"(?!)").search
        self._long_breakers = [breaker for breaker in self._breakers if len(breaker) > 1]

        def window(last_n: int, is_on: bool) -> int:
            return 0 if not is_on else capacity if last_n < 0 else min(last_n, capacity)

        repeat, slope = settings.repeat_penalty, settings.rep_pen_slope
        numbers = HistorySettings(
            window=window(settings.repeat_last_n, has_penalties(settings)),
            repeat=repeat,
            older_repeat=1 + (repeat - 1) * slope if repeat > 1 and 0 < slope < 1 else repeat,
            frequency=settings.frequency_penalty,
            presence=settings.presence_penalty,
            dry_window=window(settings.dry_penalty_last_n, has_dry(settings)),
            dry_allowed=min(settings.dry_allowed_length, capacity),
            dry_multiplier=settings.dry_multiplier,
            dry_base=settings.dry_base,
        )
        self.history = History(numbers, fusion, len(pieces), capacity)
        first = np.array(tokens, np.int32)
        self.history.extend(first, self._first_flags(first))

    def advance(self) -> None:
        """Take in the token that was just added."""
        token = self._tokens[-1]
        if self._find_breaker(self._pieces[token]):
            flags = IS_BREAKER | ENDS_BREAKER
        else:
            flags = ENDS_BREAKER if self._long_breakers and self._ends_long_breaker() else 0
        if not self.history.push(token, flags):
            raise IndexError("the history is full")

    def _ends_long_breaker(self) -> bool:
        text = b"".join([self._pieces[token] for token in self._tokens[-1 - _MAX_BREAKER_TOKENS :]])
        start = len(text) - len(self._pieces[self._tokens[-1]]) + 1
        return any(text.find(breaker, max(0, start - len(breaker))) >= 0 for breaker in self._long_breakers)

    def _first_flags(self, tokens: Ints) -> NDArray[np.uint8]:
        """Of the breakers that span tokens only the last matters, since nothing is ever rewound into these."""
        if not self._breakers:
            return np.zeros(len(tokens), np.uint8)
        distinct, places = np.unique(tokens, return_inverse=True)
        pieces = [self._pieces[token] for token in distinct.tolist()]
        flags = np.array([IS_BREAKER | ENDS_BREAKER if self._find_breaker(piece) else 0 for piece in pieces], np.uint8)[
            places
        ]
        if self._long_breakers:
            text = b"".join([self._pieces[token] for token in self._tokens])
            ends = np.array([len(piece) for piece in pieces])[places].cumsum()
            for breaker in self._long_breakers:
                if (start := text.rfind(breaker)) >= 0:
                    flags[np.searchsorted(ends, start + len(breaker))] |= ENDS_BREAKER
        return flags
