"""Finds banned phrases in generated tokens, in any letter case, before any of those tokens is sent."""

from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class _HeldToken(NamedTuple):
    """The state of the search after a token that is held back."""

    text_end: int  # where its text ends in the held text
    incomplete_bytes: bytes  # of a character that a later token must finish
    open_starts: list[int]  # the offsets in the held text at which a phrase may still turn out to begin


_NOTHING_HELD = _HeldToken(0, b"", [])


class BannedPhraseMatcher:
    """Watches one answer for banned phrases, and says how many of its last tokens to hold back or to rewind.

    Tokens are held until the text ends in no start of a phrase at all. It would not do to release a token as soon as
    its own phrase fails, since the token that made it fail may be rewound.
    """

    def __init__(self, pieces: Sequence[bytes], phrases: Sequence[str]) -> None:
        """`pieces` has the bytes of each token in the vocabulary."""
        self._pieces = pieces
        self._phrases = _sorted_prefix_free(tuple(phrases))
        self._held_text = ""  # case-folded
        self._held_tokens: list[_HeldToken] = []

    @property
    def num_held_tokens(self) -> int:
        """How many of the last tokens may yet turn out to be part of a phrase."""
        return len(self._held_tokens)

    def push(self, token: int) -> int:
        """Add a token. If that completes a phrase, return how many tokens to rewind, itself included, and else 0."""
        previous = self._held_tokens[-1] if self._held_tokens else _NOTHING_HELD
        data = previous.incomplete_bytes + self._pieces[token]
        new_text, decoded_bytes = utf_8_decode(data, "replace", False)
        text = self._held_text + new_text.casefold()

        phrases = self._phrases
        open_starts = []
        for start in [*previous.open_starts, *range(len(self._held_text), len(text))]:
            rest = text[start:]
            if phrases and rest.startswith(phrases[bisect_right(phrases, rest) - 1]):
                return self._rewind_to(start)
            following = bisect_left(phrases, rest)
            if following < len(phrases) and phrases[following].startswith(rest):
                open_starts.append(start)

        incomplete_bytes = data[decoded_bytes:]
        if open_starts or incomplete_bytes:
            self._held_text = text
            self._held_tokens.append(_HeldToken(len(text), incomplete_bytes, open_starts))
        else:
            self._held_text = ""
            self._held_tokens = []
        return 0

    def drop_last(self) -> None:
        """Forget the last token that is held."""
        self._truncate(self.num_held_tokens - 1)

    def _rewind_to(self, start: int) -> int:
        """Forget the tokens of a phrase that begins at `start`. Return their number, with the one being pushed."""
        num_kept = bisect_right(self._held_tokens, start, key=lambda token: token.text_end)
        num_rewound = self.num_held_tokens + 1 - num_kept
        self._truncate(num_kept)
        return num_rewound

    def _truncate(self, num_tokens: int) -> None:
        del self._held_tokens[num_tokens:]
        self._held_text = self._held_text[: self._held_tokens[-1].text_end] if num_tokens else ""


@lru_cache(16)  # A user sends the same list every time, and once for each choice.
def _sorted_prefix_free(phrases: tuple[str, ...]) -> list[str]:
    """The phrases case-folded and sorted, without those that begin with another.

    Then a text can start only with the phrase that sorts just before it, which a binary search finds.
    """
    kept: list[str] = []
    for phrase in sorted(phrase.casefold() for phrase in phrases if phrase):
        if not (kept and phrase.startswith(kept[-1])):
            kept.append(phrase)
    return kept
