"""Remembers the tokens of the texts in recent chats, so that a further turn tokenises only what is new in it."""

import sys
from array import array
from collections.abc import Callable, Sequence

from treadle.workers.protocol.fair_cache import FairCache
from treadle.workers.text.tokenizer import Tokenizer

MAX_CACHE_BYTES = 128 << 20  # A chat of 200,000 tokens takes about 3 MiB.
_ENTRY_OVERHEAD_BYTES = 400

# Tokenises a rendered chat, given as plain texts that alternate with control tokens.
PartsEncoder = Callable[[Sequence[str]], list[int]]


class TokenCache:
    """The tokens of the texts between a chat's control tokens. No token spans a control token, so each stands alone."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache = FairCache[tuple[str, str, bool], "array[int]"](MAX_CACHE_BYTES)

    def encoder(self, tenant: str, cache_scope: str | None) -> PartsEncoder:
        """An encoder that shares entries within one scope only, since a hit's speed would reveal another's text.

        With no scope, it keeps nothing.
        """
        if cache_scope is None:
            return lambda parts: self._tokenizer.encode_parts(parts, add_special=True)

        def encode_plain(text: str, is_at_start: bool) -> Sequence[int]:
            key = (cache_scope, text, is_at_start)
            tokens = self._cache.get(tenant, key)
            if tokens is None:
                tokens = array("i", self._tokenizer.encode_plain(text, is_at_start))
                size_bytes = sum(map(sys.getsizeof, (cache_scope, text, tokens))) + _ENTRY_OVERHEAD_BYTES
                self._cache.put(tenant, key, tokens, size_bytes)
            return tokens

        return lambda parts: self._tokenizer.encode_parts(parts, add_special=True, encode_plain=encode_plain)
