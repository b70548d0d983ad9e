"""A running request, as the scheduler sees it."""

from array import array
from collections import abc
from dataclasses import dataclass, field

from treadle.kernels.backend import PAGE_TOKENS, pages_for
from treadle.workers.kv_cache.page_pool import page_key


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    root: bytes  # the key before its first page
    computed: int = 0  # how many tokens have their K and V in `pages`
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # which each step copies, and a list slowly
    cached_tokens: int = 0  # how many it never had to compute
    most_computed: int = 0  # so that its own pages, found again after a preemption, do not count as those
    is_shifted: bool = False  # its K and V were then not computed from these tokens alone, so it shares no more
    first_unread: int | None = None  # a position whose row is wanted, and so cannot come from the cache
    keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_pages(self) -> int:
        return pages_for(len(self.tokens)) - len(self.pages)

    @property
    def shareable_pages(self) -> int:
        """The last token is always computed anew, since its logits are not kept."""
        needed = len(self.tokens) - 1 if self.first_unread is None else self.first_unread
        return 0 if self.is_shifted else needed // PAGE_TOKENS

    def key(self, page_index: int) -> bytes:
        while (index := len(self.keys)) <= page_index:
            tokens = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            self.keys.append(page_key(self.keys[-1] if index else self.root, tokens))
        return self.keys[page_index]


@dataclass(eq=False, slots=True)
class Slot:
    """One sequence, or two under guidance. They are admitted, given logits, preempted and freed together."""

    request_id: int
    sequences: tuple[Sequence, ...]
    reads_cache: bool = True
    writes_cache: bool = True
    token_cost: int = 1  # how much of a step's budget each of its prompt's tokens takes
    overtaken: int = 0  # by later slots, while it waited for pages

    @property
    def pending(self) -> int:
        return sum(sequence.pending for sequence in self.sequences)


@dataclass(frozen=True, slots=True)
class Move:
    """K and V to copy, in order, to positions `first` onwards. Keys turn back by as far as they move."""

    source_pages: abc.Sequence[int]
    pages: abc.Sequence[int]
    first: int
    sources: list[int]  # positions
