"""The drafter that needs no model: it looks a request's last tokens up in its own text."""

from collections import defaultdict

from treadle.workers.drafts.costs import StepCosts
from treadle.workers.drafts.drafter import MAX_DRAFT_TOKENS, Draft
from treadle.workers.kv_cache.sequences import Slot

NGRAM_TOKENS = 3
MAX_STEP_TOKENS = MAX_DRAFT_TOKENS + 1  # the most that one step adds to a sequence
INDEXED_AT_ONCE_TOKENS = 1024  # so that a long prompt adds little to any step
# The chance that a repeat of 3, 4, … tokens goes on for one more. Each request starts from these, and learns its own.
INITIAL_CHANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
LEARNING_RATE = 0.1
PAYOFF_MARGIN = 1.5  # A draft token's expected gain must be this many times its cost, which is only an estimate.
# On a GPU, no step can be launched behind one with drafts. A draft must be at least this likely, to pay for that.
MIN_CHANCE_TO_END_OVERLAP = 0.25


class NgramDrafter:
    """A `Drafter` with an `NgramIndex` for each request. It goes by `free_rows` alone, and not by timings."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._indexes: defaultdict[Slot, NgramIndex] = defaultdict(NgramIndex)

    def may_pay(self, streams: int) -> bool:
        return self._min_chance(streams) < 1

    def propose(self, drafts: list[Draft], is_overlapped: bool) -> bool:
        min_chance = max(self._min_chance(len(drafts)), MIN_CHANCE_TO_END_OVERLAP if is_overlapped else 0)
        proposals = [self._look_up(draft, min_chance) for draft in drafts]
        if is_overlapped and sum(map(len, proposals)) < len(drafts):  # Every stream pays for the lost overlap.
            return False
        for draft, proposal in zip(drafts, proposals, strict=True):
            draft.tokens = [token for token, _ in proposal]
            draft.expected_tokens = sum(chance for _, chance in proposal)
        return False

    def forget(self, slot: Slot) -> None:
        self._indexes.pop(slot, None)

    def _min_chance(self, streams: int) -> float:
        """Return the chance of acceptance at which a draft token is worth its row, in a step of this many streams."""
        return PAYOFF_MARGIN * streams / (self._costs.free_rows + streams)

    def _look_up(self, draft: Draft, min_chance: float) -> list[tuple[int, float]]:
        if not draft.max_tokens:
            return []
        sequence = draft.slot.sequences[0]
        unseen_tokens = sequence.unseen_tokens  # The index guesses these too, and its guesses are dropped.
        references = [sequence.tokens.pop() for _ in range(unseen_tokens)]  # A copy without them would be slow.
        proposal = self._indexes[draft.slot].draft(sequence.tokens, unseen_tokens + draft.max_tokens, min_chance)
        sequence.tokens += reversed(references)
        return proposal[unseen_tokens:]


class NgramIndex:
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

    def draft(self, tokens: list[int], max_tokens: int, min_chance: float) -> list[tuple[int, float]]:
        """Propose the tokens that follow, each with the chance that it and all before it are right.

        It stops before that chance falls below `min_chance`.
        """
        self._catch_up(tokens)
        draft: list[tuple[int, float]] = []
        chance = 1.0
        while self._match_position and len(draft) < max_tokens:
            chance *= self._chances[_chance_index(self._match_tokens + len(draft))]
            if chance < min_chance:
                break
            position = self._match_position + len(draft)
            # A short loop runs on into the draft itself.
            token = tokens[position] if position < len(tokens) else draft[position - len(tokens)][0]
            draft.append((token, chance))
        return draft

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
