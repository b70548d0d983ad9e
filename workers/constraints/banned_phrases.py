"""Finds banned phrases in generated tokens, in any letter case, before any of them is let out."""

from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from collections.abc import Sequence
from functools import lru_cache


class PhraseGuard:
    """Tokens are held until the text ends in no start of a phrase at all.

    To let out a token as soon as its own phrase fails would not do: the token that made it fail may be taken back.
    """

    def __init__(self, pieces: Sequence[bytes], phrases: Sequence[str]) -> None:
        self._pieces = pieces
        self._phrases = _shortest(tuple(phrases))
        self._text = ""  # of the held tokens
        self._ends: list[int] = []  # where each one's text ends
        self._after: list[tuple[bytes, list[int]]] = []  # each one's unfinished character, and where phrases may start

    @property
    def held(self) -> int:
        return len(self._ends)

    def push(self, token: int) -> int:
        """Add a token. If that completes a phrase, returns how many tokens to take back, itself included."""
        partial, starts = self._after[-1] if self._after else (b"", [])
        data = partial + self._pieces[token]
        new, used = utf_8_decode(data, "replace", False)
        text = self._text + new.casefold()

        still_open = []
        for start in [*starts, *range(len(self._text), len(text))]:
            rest = text[start:]
            if self._phrases and rest.startswith(self._phrases[bisect_right(self._phrases, rest) - 1]):
                return self._take_back(start)
            index = bisect_left(self._phrases, rest)
            if index < len(self._phrases) and self._phrases[index].startswith(rest):
                still_open.append(start)
        if still_open or data[used:]:
            self._text = text
            self._ends.append(len(text))
            self._after.append((data[used:], still_open))
        else:
            self._text, self._ends, self._after = "", [], []
        return 0

    def drop_last(self) -> None:
        self._keep(self.held - 1)

    def _take_back(self, start: int) -> int:
        count = self.held + 1
        self._keep(bisect_right(self._ends, start))
        return count - self.held

    def _keep(self, tokens: int) -> None:
        del self._ends[tokens:], self._after[tokens:]
        self._text = self._text[: self._ends[-1]] if tokens else ""


@lru_cache(16)  # A user sends the same list every time, and once for each choice.
def _shortest(phrases: tuple[str, ...]) -> list[str]:
    """With none a prefix of another, the only one that a text can start with is its neighbour in the order."""
    kept: list[str] = []
    for phrase in sorted(phrase.casefold() for phrase in phrases if phrase):
        if not (kept and phrase.startswith(kept[-1])):
            kept.append(phrase)
    return kept
