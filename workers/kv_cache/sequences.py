"""A running request as the scheduler sees it: a slot, with its sequences of tokens and what they hold of the cache."""

from array import array
from dataclasses import dataclass, field

from treadle.kernels.batch import NO_SLOT, PAGE_TOKENS
from treadle.kernels.lora import LoraUse
from treadle.kernels.tensors import Floats
from treadle.workers.kv_cache.page_pool import Reuse, page_key
from treadle.workers.protocol.images import ImageSpan, images_key


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one paged group. Each step copies `pages`, which would be slow from a list."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    # K and V before this position are gone, having fallen behind a window. The entries of their pages hold 0.
    first_position: int = 0

    @property
    def first_page(self) -> int:
        """The index of the first entry that names a page."""
        return self.first_position // PAGE_TOKENS


@dataclass(slots=True)
class StateSlots:
    """A sequence's slots of recurrent state. The dictionaries go by how many tokens the state has seen."""

    current: int = NO_SLOT  # has the state after `computed_tokens`. It is `working`, or one of the checkpoints
    working: int = NO_SLOT  # the slot that each step overwrites
    checkpoints: dict[int, int] = field(default_factory=dict)  # oldest first. Each is at the end of a page
    targets: dict[int, int] = field(default_factory=dict)  # what the scheduled step is to write


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and the tokens generated after it, with the pages and states that were computed from them."""

    tokens: list[int]
    root_key: bytes  # where its chain of prefix cache keys starts, before its first page
    # Where a later request may resume, in tokens, at the ends of pages. Windows and states are kept for these.
    resume_points: dict[int, Reuse] = field(default_factory=dict)
    # How many of the last `tokens` the device has sampled and the host has not yet seen. They stand there as negative
    # references, which the device can look up.
    unseen_tokens: int = 0

    computed_tokens: int = 0  # how many tokens are in its pages and states, once the steps in flight have run
    tables: list[PageTable] = field(default_factory=list)  # one for each paged group
    states: StateSlots = field(default_factory=StateSlots)
    room_tokens: int = 0  # Until it is longer than this, it needs nothing more from the cache.
    published_pages: int = 0  # how many of its first pages were offered to the prefix cache, or came from it

    cached_tokens: int = 0  # how many it got from the prefix cache, and never had to compute
    restored_tokens: int = 0  # how many the page store has read for it
    awaits_store: bool = False  # The page store is looking for its next pages, or reading them. No step computes it.
    matched_tokens: int = 0  # how far full attention's pages were found in the prefix cache
    # The most tokens that it had computed before a preemption or a rewind. Finding those again in the prefix cache does
    # not count towards `cached_tokens`.
    peak_computed_tokens: int = 0
    # After a context shift its K and V are not what these tokens alone would give, so it shares no more pages.
    is_shifted: bool = False
    # The first position whose row `PromptOutputs` still needs. From there on, nothing may come from the cache.
    first_needed_position: int | None = None
    page_keys: list[bytes] = field(default_factory=list)  # of its first pages, as far as they have been hashed

    images: tuple[ImageSpan, ...] = ()  # in order
    # By a span's start, for those that are encoded and not yet computed. The engine's `ImageEncoder` keeps it.
    image_embeddings: dict[int, Floats] = field(default_factory=dict)

    @property
    def next_unencoded_image(self) -> ImageSpan | None:
        """The first span that is still to be computed and has no embeddings. No step can go beyond its start."""
        if self.awaits_store:  # Its pages may well be there.
            return None
        unencoded = (span for span in self.images if span.start not in self.image_embeddings)
        return next((span for span in unencoded if span.end > self.computed_tokens), None)

    @property
    def awaited_image(self) -> ImageSpan | None:
        """That span, if the sequence has reached it, and so waits for the vision tower."""
        span = self.next_unencoded_image
        return span if span and span.start <= self.computed_tokens else None

    @property
    def pending_tokens(self) -> int:
        """How many tokens are still to be computed. That is 1 in decode, and 0 while it waits to be sampled."""
        return len(self.tokens) - self.computed_tokens

    @property
    def shareable_pages(self) -> int:
        """How many of its first pages may come from the prefix cache.

        The last token is always computed anew, since its logits are not kept.
        """
        if self.is_shifted:
            return 0
        if self.first_needed_position is not None:
            return self.first_needed_position // PAGE_TOKENS
        return (len(self.tokens) - max(1, self.unseen_tokens)) // PAGE_TOKENS

    def append_unseen(self, reference: int) -> None:
        """Add a token that a step in flight is sampling, so that the next step can compute it."""
        self.tokens.append(reference)
        self.unseen_tokens += 1

    def append(self, token: int) -> None:
        """Add a sampled token, in the place of its reference if it has one."""
        if self.unseen_tokens:
            self.tokens[-self.unseen_tokens] = token
            self.unseen_tokens -= 1
        else:
            self.tokens.append(token)

    def add_resume_point(self, token_count: int, reuse: Reuse) -> None:
        """Note that a later request may share this many tokens. It will resume after the last full page of them."""
        position = token_count // PAGE_TOKENS * PAGE_TOKENS
        if position > 0:
            self.resume_points[position] = max(reuse, self.resume_points.get(position, reuse))

    def page_key(self, page_index: int) -> bytes:
        """Return the prefix cache's key for one of its full pages. Each page is hashed once."""
        keys = self.page_keys
        while len(keys) <= page_index:
            start = len(keys) * PAGE_TOKENS
            previous_key = keys[-1] if keys else self.root_key
            images = images_key(self.images, start, start + PAGE_TOKENS) if self.images else b""
            keys.append(page_key(previous_key, self.tokens[start : start + PAGE_TOKENS], images))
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
    may_rewind: bool = False  # it has banned phrases
    rewound_tokens: int = 0
    adapters: tuple[LoraUse, ...] = ()

    @property
    def has_started(self) -> bool:
        """Whether a step has computed any of the tokens that it holds now, or the vision tower may be at its image."""
        return any(
            sequence.computed_tokens > sequence.cached_tokens or (sequence.computed_tokens and sequence.awaited_image)
            for sequence in self.sequences
        )

    @property
    def pending_tokens(self) -> int:
        return sum([sequence.pending_tokens for sequence in self.sequences])

    @property
    def is_prefilling(self) -> bool:
        """Whether any of its sequences has more than one token to compute."""
        return self.pending_tokens > len(self.sequences)

    @property
    def reached_tokens(self) -> int:
        """The most tokens that its sequences have had computed or found in the cache."""
        return sum(max(sequence.computed_tokens, sequence.peak_computed_tokens) for sequence in self.sequences)


@dataclass(slots=True)
class Chunk:
    """The next tokens of a sequence, to be computed in one step."""

    slot: Slot
    sequence: Sequence
    token_count: int
    is_last: bool  # it reaches the sequence's end, and so gets logits. A guided slot's two sequences end in one step
