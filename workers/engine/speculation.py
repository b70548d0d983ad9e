"""Guesses at a request's next tokens, from its own text, to be checked in the step that makes the first of them.

A guess only decides which rows are computed. Each token is still drawn from its own logits by its own random number,
so the output is what it would have been. `pace.py` says how many rows a step has to spare.
"""

GRAM_TOKENS = 3
MAX_DRAFT_TOKENS = 15
INDEXED_AT_ONCE = 1024  # of a prompt's tokens, so that a long one adds little to any step
# The chance that a repeat of 3, 4, … tokens goes on for one more, until the request's own text has taught better.
FIRST_CHANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
LEARNING_RATE = 0.1
MARGIN = 1.5  # by which a guess must be expected to pay, since its cost is only an estimate
MAX_SLOWDOWN = 1.5  # of a stream, by the guesses of the others in its step


def least_chance(streams: int, free_rows: float) -> float:
    """At which a guess is worth a row, if a step takes the time of its rows and of `free_rows` for reading weights."""
    return MARGIN * streams / (free_rows + streams)


def shorten(drafts: list[list[int]], free_rows: float) -> None:
    """Cut the longest of a step's drafts, one for each stream, since the stream with the shortest waits for them."""
    fewest_tokens = 1 + min(map(len, drafts), default=0)
    spare_rows = int((free_rows + len(drafts)) * (MAX_SLOWDOWN * fewest_tokens - 1))
    for _ in range(sum(map(len, drafts)) - spare_rows):
        max(drafts, key=len).pop()


class Drafter:
    """Follows the latest earlier use of the text's end. It learns from every token, guessed or not, at no cost."""

    def __init__(self) -> None:
        self._chances = list(FIRST_CHANCES)
        self._follows: dict[tuple[int, ...], int] = {}  # the position after each gram's latest use
        self._indexed = GRAM_TOKENS  # the first position that is not in that yet
        self._seen = 0  # how long the text was when last looked at
        self._source = 0  # the position of the token that is expected next, or 0
        self._matched = 0  # how many before it equal the text's last

    def draft(self, tokens: list[int], most: int, least: float) -> list[int]:
        """The next tokens, while the chance that all are right is at least `least`."""
        self._follow(tokens)
        draft: list[int] = []
        chance = 1.0
        while self._source and len(draft) < most:
            chance *= self._chances[self._level(self._matched + len(draft))]
            if chance < least:
                break
            at = self._source + len(draft)
            draft.append(tokens[at] if at < len(tokens) else draft[at - len(tokens)])
        return draft

    def forget(self) -> None:
        """The text has moved, so it is indexed anew."""
        self._follows, self._indexed, self._source = {}, GRAM_TOKENS, 0

    def _follow(self, tokens: list[int]) -> None:
        length = len(tokens)
        if length <= self._seen:  # Tokens were taken back. What is stale in the index fails its check.
            self._source, self._indexed = 0, max(GRAM_TOKENS, min(self._indexed, length))
        for position in range(self._seen, min(length, self._seen + MAX_DRAFT_TOKENS + 1)) if self._source else ():
            is_right, level = tokens[position] == tokens[self._source], self._level(self._matched)
            self._chances[level] += (is_right - self._chances[level]) * LEARNING_RATE
            self._source, self._matched = is_right * (self._source + 1), self._matched + 1
            if not is_right:
                break
        if length > self._seen + MAX_DRAFT_TOKENS + 1:  # It was not asked for a while.
            self._source = 0
        self._seen, start, self._indexed = (
            length,
            self._indexed,
            max(self._indexed, min(length, self._indexed + INDEXED_AT_ONCE)),
        )
        columns = (tokens[start - back : self._indexed - back] for back in range(GRAM_TOKENS, 0, -1))
        self._follows.update(zip(zip(*columns, strict=False), range(start, self._indexed), strict=False))
        if not self._source:
            self._find(tokens)

    def _find(self, tokens: list[int]) -> None:
        source, matched = self._follows.get(tuple(tokens[-GRAM_TOKENS:]), 0), 0
        most = min(source, GRAM_TOKENS + len(FIRST_CHANCES)) if source < len(tokens) else 0
        while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched >= GRAM_TOKENS:
            self._source, self._matched = source, matched

    def _level(self, matched: int) -> int:
        return min(matched - GRAM_TOKENS, len(FIRST_CHANCES) - 1)
