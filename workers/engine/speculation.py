"""Speculative decoding by n-gram lookup: drafts a request's next tokens from its own text.

A draft is verified in the step that samples its first token. A draft only decides which rows are computed. Each
token is still drawn from its own logits by its own random number, so the output is the same as without it.

The cost model: a step takes time in proportion to its rows plus `Backend.free_rows`, which stands for reading the
weights.
"""

NGRAM_TOKENS = 3
MAX_DRAFT_TOKENS = 15
MAX_STEP_TOKENS = MAX_DRAFT_TOKENS + 1  # the most that one step adds to a sequence
INDEXED_AT_ONCE_TOKENS = 1024  # so that a long prompt adds little to any step
# The chance that a repeat of 3, 4, … tokens goes on for one more. Each request starts from these, and learns its own.
INITIAL_CHANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
LEARNING_RATE = 0.1
PAYOFF_MARGIN = 1.5  # A draft token's expected gain must be this many times its cost, which is only an estimate.
# On a GPU, no step can be launched behind one with drafts. A draft must be at least this likely, to pay for that.
MIN_CHANCE_TO_END_OVERLAP = 0.25
MAX_SLOWDOWN = 1.5  # the most that a stream may be slowed by the drafts of other streams in its step


def min_acceptance_chance(streams: int, free_rows: float) -> float:
    """Return the chance of acceptance at which a draft token is worth its row, in a step of this many streams."""
    return PAYOFF_MARGIN * streams / (free_rows + streams)


def limit_slowdown(drafts: list[list[int]], free_rows: float) -> None:
    """Shorten the longest drafts in place, until the stream with the shortest is slowed by at most `MAX_SLOWDOWN`.

    `drafts` has one draft for each stream in the step.
    """
    fewest_tokens = 1 + min(map(len, drafts), default=0)
    spare_rows = int((free_rows + len(drafts)) * (MAX_SLOWDOWN * fewest_tokens - 1))
    for _ in range(sum(map(len, drafts)) - spare_rows):
        max(drafts, key=len).pop()


class NgramDrafter:
    """Drafts for one sequence: finds the latest earlier use of its last tokens, and proposes what followed there.

    It learns how often such a match continues. It learns from every token, drafted or not, which costs no rows.
    """

    def __init__(self) -> None:
        self._chances = list(INITIAL_CHANCES)
        self._position_after: dict[tuple[int, ...], int] = {}  # the index: what follows each n-gram's latest use
        self._indexed_end = NGRAM_TOKENS  # the first position that is not in the index yet
        self._seen_tokens = 0  # how long the sequence was at the last draft
        self._match_position = 0  # of the token that is expected to come again next; 0 if there is no match
        self._match_tokens = 0  # the match's length: how many tokens before that position equal the sequence's end

    def draft(self, tokens: list[int], max_tokens: int, min_chance: float) -> list[int]:
        """Propose what follows `tokens`, while the chance that all of it is right is at least `min_chance`."""
        self._catch_up(tokens)
        draft: list[int] = []
        chance = 1.0
        while self._match_position and len(draft) < max_tokens:
            chance *= self._chances[_chance_index(self._match_tokens + len(draft))]
            if chance < min_chance:
                break
            position = self._match_position + len(draft)
            # A short loop runs on into the draft itself.
            draft.append(tokens[position] if position < len(tokens) else draft[position - len(tokens)])
        return draft

    def reset_index(self) -> None:
        """Index the sequence anew, after a context shift has moved its tokens."""
        self._position_after = {}
        self._indexed_end = NGRAM_TOKENS
        self._match_position = 0

    def _catch_up(self, tokens: list[int]) -> None:
        """Bring the chances, the index and the match up to date with what the sequence has become."""
        length = len(tokens)
        if length <= self._seen_tokens:  # Tokens were rewound. `_find_match` rejects the index's stale entries.
            self._match_position = 0
            self._indexed_end = max(NGRAM_TOKENS, min(self._indexed_end, length))
        if self._match_position:
            self._follow_match(tokens)
        if length > self._seen_tokens + MAX_STEP_TOKENS:  # No draft was asked for in a while.
            self._match_position = 0
        self._seen_tokens = length
        self._extend_index(tokens)
        if not self._match_position:
            self._find_match(tokens)

    def _follow_match(self, tokens: list[int]) -> None:
        """Check the new tokens against the match, and learn from each. The match ends at the first that differs."""
        for token in tokens[self._seen_tokens : self._seen_tokens + MAX_STEP_TOKENS]:
            was_expected = token == tokens[self._match_position]
            outcome = 1.0 if was_expected else 0.0
            index = _chance_index(self._match_tokens)
            self._chances[index] += (outcome - self._chances[index]) * LEARNING_RATE
            if not was_expected:
                self._match_position = 0
                return
            self._match_position += 1
            self._match_tokens += 1

    def _extend_index(self, tokens: list[int]) -> None:
        start = self._indexed_end
        end = max(start, min(len(tokens), start + INDEXED_AT_ONCE_TOKENS))
        # Zipping shifted slices gives the n-gram before each position, with no loop over them in Python.
        shifted = (tokens[start - back : end - back] for back in range(NGRAM_TOKENS, 0, -1))
        ngrams = zip(*shifted, strict=False)
        self._position_after.update(zip(ngrams, range(start, end), strict=False))
        self._indexed_end = end

    def _find_match(self, tokens: list[int]) -> None:
        """Look up the sequence's last n-gram, and measure how far back the two uses agree."""
        position = self._position_after.get(tuple(tokens[-NGRAM_TOKENS:]), 0)
        if position >= len(tokens):  # stale, from before tokens were taken back
            return
        longest_tokens = min(position, NGRAM_TOKENS + len(INITIAL_CHANCES))
        match_tokens = 0
        while match_tokens < longest_tokens and tokens[position - 1 - match_tokens] == tokens[-1 - match_tokens]:
            match_tokens += 1
        if match_tokens >= NGRAM_TOKENS:
            self._match_position = position
            self._match_tokens = match_tokens


def _chance_index(match_tokens: int) -> int:
    """Return which of the chances is for a match of this length. The last is for all longer ones too."""
    return min(match_tokens - NGRAM_TOKENS, len(INITIAL_CHANCES) - 1)
