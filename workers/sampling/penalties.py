"""The repeat, frequency and presence penalties."""

from dataclasses import dataclass

import numpy as np

from treadle.kernels.backend import Floats, Ints
from treadle.workers.protocol import Sampling


@dataclass(frozen=True, slots=True)
class Edits:
    """Changes to a few logits of one row, as `Backend.edit` makes them."""

    tokens: Ints
    divisors: Floats
    biases: Floats

    @classmethod
    def adding(cls, biases: dict[int, float]) -> "Edits":
        count = len(biases)
        tokens, amounts = np.fromiter(biases, np.int32, count), np.fromiter(biases.values(), np.float32, count)
        return cls(tokens, np.ones(count, np.float32), amounts)


class Penalties:
    """Counts the tokens in a window at the end of `history`. A new token costs the same, however long that is."""

    def __init__(self, settings: Sampling, history: list[int], vocab_size: int) -> None:
        self._settings, self._history = settings, history
        self._window = settings.repeat_last_n if settings.repeat_last_n > 0 else 1 << 62
        tokens, counts = np.unique(np.array(history[-self._window :], np.int32), return_counts=True)
        self.counts = np.zeros(vocab_size, np.int32)
        self.counts[tokens] = counts
        # The tokens whose count is above 0, in no order, and where each of them stands.
        self._present = np.empty(vocab_size, np.int32)
        self._present[: len(tokens)] = tokens
        self._places: dict[int, int] = {token: place for place, token in enumerate(tokens.tolist())}

    @staticmethod
    def is_on(settings: Sampling) -> bool:
        strengths = settings.repeat_penalty, settings.frequency_penalty, settings.presence_penalty
        return settings.repeat_last_n != 0 and strengths != (1, 0, 0)

    def advance(self) -> None:
        """Take in the token that was just added to the history."""
        token = self._history[-1]
        self.counts[token] += 1
        if token not in self._places:
            self._present[len(self._places)] = token
            self._places[token] = len(self._places)
        if len(self._history) > self._window:
            token = self._history[-self._window - 1]
            self.counts[token] -= 1
            if not self.counts[token]:
                last = int(self._present[len(self._places) - 1])
                self._places[last] = place = self._places[token]
                self._present[place] = last
                del self._places[token]

    def edits(self) -> Edits:
        settings, tokens = self._settings, self._present[: len(self._places)]
        counts = self.counts[tokens].astype(np.float32)
        biases = -(counts * np.float32(settings.frequency_penalty) + np.float32(settings.presence_penalty))
        return Edits(tokens, np.full(len(tokens), settings.repeat_penalty, np.float32), biases)
