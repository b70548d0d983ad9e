"""Masks the tokens that hold a whole banned phrase. Otherwise a worker would draw each such token, and then rewind."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.preprocessing.token_lists import token_flags
from treadle.workers.text.vocabulary import Vocabulary

SEARCHED_PHRASES = 64  # The shortest are searched. Few tokens hold a longer one, and rewinding still catches those.
CACHED_MASKS = 32
_SEPARATOR = "\ud800"  # a lone surrogate, which no request can hold


class PhraseMasks:
    """Makes the masks for one vocabulary, and caches the latest."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._cached_search = lru_cache(CACHED_MASKS)(_PhraseSearch(vocabulary).search)

    def allowed_mask(self, phrases: Sequence[str], cache_scope: str) -> bytes:
        """The `EngineRequest.allowed_mask` for these phrases, in any letter case. Each scope has its own cache."""
        if not phrases:
            return b""
        shortest_first = sorted({phrase.casefold() for phrase in phrases}, key=lambda phrase: (len(phrase), phrase))
        return self._cached_search(cache_scope, tuple(shortest_first[:SEARCHED_PHRASES]))


class _PhraseSearch:
    """Finds the tokens that hold a phrase."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @cached_property
    def _all_token_texts(self) -> tuple[str, NDArray[np.int32]]:
        """Every token's text in one string, and the offset at which each ends."""
        texts = [piece.decode(errors="surrogateescape").casefold() + _SEPARATOR for piece in self._vocabulary.pieces]
        return "".join(texts), np.cumsum([len(text) for text in texts], dtype=np.int32)

    def search(self, _cache_scope: str, phrases: tuple[str, ...]) -> bytes:
        text, token_ends = self._all_token_texts
        is_allowed = token_flags(self._vocabulary, True)
        for phrase in phrases:
            starts = [match.start() for match in re.finditer(re.escape(phrase), text)]
            is_allowed[np.searchsorted(token_ends, starts, side="right")] = False
        is_allowed[list(self._vocabulary.end_token_ids)] = True
        return b"" if is_allowed.all() else np.packbits(is_allowed, bitorder="little").tobytes()
