"""A running request as the scheduler sees it: a slot, with its sequences of tokens and their KV pages."""

from array import array
from dataclasses import dataclass, field

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.kv_cache.page_pool import page_key


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and the tokens generated after it, with the pages that hold their K and V."""

    tokens: list[int]
    root_key: bytes  # where its chain of prefix cache keys starts, before its first page
    computed_tokens: int = 0  # how many tokens have their K and V in `pages`
    # The page table. Each step copies it, which would be slow from a list.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    cached_tokens: int = 0  # how many it got from the prefix cache, and never had to compute
    # The most tokens that it had computed before a preemption or a rewind. Finding those again in the prefix cache does
    # not count towards `cached_tokens`.
    peak_computed_tokens: int = 0
    # After a context shift its K and V are not what these tokens alone would give, so it shares no more pages.
    is_shifted: bool = False
    # The first position whose row `PromptOutputs` still needs. From there on, nothing may come from the cache.
    first_needed_position: int | None = None
    page_keys: list[bytes] = field(default_factory=list)  # of its first pages, as far as they have been hashed

    @property
    def pending_tokens(self) -> int:
        """How many tokens are still to be computed. That is 1 in decode, and 0 while it waits for a mask."""
        return len(self.tokens) - self.computed_tokens

    @property
    def missing_pages(self) -> int:
        """How many more pages its tokens need."""
        return pages_for(len(self.tokens)) - len(self.pages)

    @property
    def shareable_pages(self) -> int:
        """How many of its first pages may come from the prefix cache.

        The last token is always computed anew, since its logits are not kept.
        """
        if self.is_shifted:
            return 0
        if self.first_needed_position is not None:
            return self.first_needed_position // PAGE_TOKENS
        return (len(self.tokens) - 1) // PAGE_TOKENS

    def page_key(self, page_index: int) -> bytes:
        """Return the prefix cache's key for one of its full pages. Each page is hashed once."""
        keys = self.page_keys
        while len(keys) <= page_index:
            start = len(keys) * PAGE_TOKENS
            previous_key = keys[-1] if keys else self.root_key
            keys.append(page_key(previous_key, self.tokens[start : start + PAGE_TOKENS]))
        return keys[page_index]


@dataclass(eq=False, slots=True)
class Slot:
    """One request's sequences: its own, and under classifier-free guidance the negative prompt's after it.

    They are admitted, given logits, preempted and freed together.
    """

    request_id: int
    sequences: tuple[Sequence, ...]
    reads_cache: bool = True
    writes_cache: bool = True
    token_cost: int = 1  # how much of a step's token budget each of its prompt's tokens takes
    times_overtaken: int = 0  # how often a later slot was admitted while this slot waited for pages
    is_new: bool = True  # no step has yet tried to admit it
    tenant: str = ""
    rewound_tokens: int = 0

    @property
    def has_started(self) -> bool:
        """Whether a step has computed any of the tokens that it holds now."""
        return any(sequence.computed_tokens > sequence.cached_tokens for sequence in self.sequences)

    @property
    def pending_tokens(self) -> int:
        return sum(sequence.pending_tokens for sequence in self.sequences)

    @property
    def missing_pages(self) -> int:
        return sum(sequence.missing_pages for sequence in self.sequences)

    @property
    def reached_tokens(self) -> int:
        """The most tokens that its sequences have had computed or found in the cache."""
        return sum(max(sequence.computed_tokens, sequence.peak_computed_tokens) for sequence in self.sequences)
