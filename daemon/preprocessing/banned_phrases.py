"""Finds the tokens that hold a banned phrase whole, so that a worker need not meet them one rewind at a time."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from treadle.kernels.backend import Ints
from treadle.workers.text.vocabulary import Vocabulary

SEARCHED_PHRASES = 64  # the shortest. Few tokens hold a longer one, and rewinding still catches those
REMEMBERED_LISTS = 32


class PhraseMasks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._remembered = lru_cache(REMEMBERED_LISTS)(self._search)

    def allowed(self, phrases: Sequence[str]) -> bytes:
        """`EngineRequest.allowed_mask`."""
        folded = sorted({phrase.casefold() for phrase in phrases}, key=lambda phrase: (len(phrase), phrase))
        return self._remembered(tuple(folded[:SEARCHED_PHRASES])) if phrases else b""

    @cached_property
    def _joined(self) -> tuple[str, Ints]:
        """Every token's text, each followed by a character that no request can hold, and where each ends."""
        texts = [piece.decode(errors="surrogateescape").casefold() + "\ud800" for piece in self._vocabulary.pieces]
        return "".join(texts), np.cumsum([len(each) for each in texts], dtype=np.int32)

    def _search(self, phrases: tuple[str, ...]) -> bytes:
        text, ends = self._joined
        allowed = np.ones(-(-len(ends) // 32) * 32, np.bool_)
        for phrase in phrases:
            starts = [match.start() for match in re.finditer(re.escape(phrase), text)]
            allowed[np.searchsorted(ends, starts, side="right")] = False
        allowed[list(self._vocabulary.end_tokens)] = True
        return b"" if allowed.all() else np.packbits(allowed, bitorder="little").tobytes()
