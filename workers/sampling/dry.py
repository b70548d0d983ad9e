"""DRY: a penalty on each token that would make a repeated run longer."""

from collections import defaultdict
from collections.abc import Sequence
from math import log

from treadle.workers.protocol import Sampling

_MAX_BREAKER_CHARACTERS = 40
_MAX_BREAKER_TOKENS = 20
_MAX_PENALTY = 1e30  # far beyond any logit, and a sum of several is still finite in float32


class Dry:
    """Knows each earlier place where the end of `history` also occurs, and for how long a run.

    A new token can only extend a run that ends at an earlier use of the last two tokens, and those are indexed.
    So its cost follows the number of repeats, and not the window's length.
    """

    def __init__(self, settings: Sampling, history: list[int], pieces: Sequence[bytes]) -> None:
        self._settings, self._history, self._pieces = settings, history, pieces
        self._window = settings.dry_penalty_last_n if settings.dry_penalty_last_n > 0 else 1 << 62
        self._breakers = {text[:_MAX_BREAKER_CHARACTERS].encode() for text in settings.dry_sequence_breakers if text}
        self._has_long_breaker = any(len(breaker) > 1 for breaker in self._breakers)
        self._gram = 2 if settings.dry_allowed_length >= 2 else 1  # the shortest run worth knowing of
        self._max_exponent = int(88.7228 / log(settings.dry_base)) if settings.dry_base > 1 else 0

        first, count = max(0, len(history) - self._window), len(history)
        self._unbroken_from = next((i + 1 for i in reversed(range(first, count)) if self._ends_breaker(i)), 0)
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # gram -> where it ends, ascending
        for end in range(first + self._gram - 1, count):
            self._ends[tuple(history[end + 1 - self._gram : end + 1])].append(end)
        lengths = _common_prefix_lengths(history[first:][::-1])
        self._runs = {count - 1 - back: length for back, length in enumerate(lengths) if length >= self._gram}

    @staticmethod
    def is_on(settings: Sampling) -> bool:
        return settings.dry_multiplier > 0 and settings.dry_base >= 1 and settings.dry_penalty_last_n != 0

    def advance(self) -> None:
        """Take in the token that was just added to the history."""
        count, runs, shorter = len(self._history), self._runs, self._gram - 1
        if self._ends_breaker(count - 1):
            self._unbroken_from = count
        ends = self._ends[tuple(self._history[-self._gram :])]
        while ends and ends[0] < count - self._window:
            del ends[0]
        self._runs = {end: runs.get(end - 1, shorter) + 1 for end in ends}
        ends.append(count - 1)

    def biases(self) -> dict[int, float]:
        """What to add to each penalised token's logit."""
        history, settings = self._history, self._settings
        first, allowed = max(0, len(history) - self._window), settings.dry_allowed_length
        limit = len(history) - max(first, self._unbroken_from)
        if limit < allowed:
            return {}
        longest = {} if allowed else dict.fromkeys(history[first + 1 :], 0)
        for end, run in self._runs.items():
            length, token = min(run, limit, end + 1 - first), history[end + 1]
            if length >= allowed and length > longest.get(token, -1):
                longest[token] = length
        return {
            token: -min(
                _MAX_PENALTY, settings.dry_multiplier * settings.dry_base ** min(length - allowed, self._max_exponent)
            )
            for token, length in longest.items()
            if not any(breaker in self._pieces[token] for breaker in self._breakers)
        }

    def _ends_breaker(self, index: int) -> bool:
        """Whether a breaker's last byte is in this token's text."""
        piece = self._pieces[self._history[index]]
        if not self._has_long_breaker:
            return any(breaker in piece for breaker in self._breakers)
        earlier = self._history[max(0, index - _MAX_BREAKER_TOKENS) : index]
        text = b"".join([self._pieces[token] for token in earlier]) + piece
        start = len(text) - len(piece) + 1
        return any(text.find(breaker, max(0, start - len(breaker))) >= 0 for breaker in self._breakers)


def _common_prefix_lengths(tokens: list[int]) -> list[int]:
    """For each i above 0, how far tokens[i:] agrees with tokens: the Z-algorithm, in linear time."""
    lengths = [0] * len(tokens)
    start = end = 0  # of the match that reaches furthest
    for i in range(1, len(tokens)):
        length = min(lengths[i - start], end - i) if i < end else 0
        while i + length < len(tokens) and tokens[length] == tokens[i + length]:
            length += 1
        lengths[i] = length
        if i + length > end:
            start, end = i, i + length
    return lengths
