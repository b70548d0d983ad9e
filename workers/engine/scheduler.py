"""Who runs in each step, and with how many tokens. There are no phases: a sequence has tokens not yet computed."""

from array import array
from dataclasses import dataclass

from treadle.kernels.backend import PAGE_TOKENS, pages_for
from treadle.workers.engine.sequences import Move, Sequence, Slot
from treadle.workers.kv_cache.context_shift import Shift
from treadle.workers.kv_cache.page_pool import PagePool


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next `count` tokens of a sequence. If they are its last, its slot's other sequence ends in this step too."""

    slot: Slot
    sequence: Sequence
    count: int
    is_last: bool


class Scheduler:
    """Streams get their token in every step. Prompts share `idle_tokens`, or `busy_tokens` while anyone streams.

    Every slot must fit in the pool by itself.
    """

    def __init__(self, pool: PagePool, slots: int, idle_tokens: int, busy_tokens: int) -> None:
        self.pool = pool
        self.running: list[Slot] = []  # oldest first
        self.waiting: list[Slot] = []
        self.preemptions = 0
        self._slots = slots
        self._idle_tokens, self._busy_tokens = idle_tokens, busy_tokens

    def add(self, slot: Slot) -> None:
        self.waiting.append(slot)

    def remove(self, slot: Slot) -> None:
        (self.running if slot in self.running else self.waiting).remove(slot)
        self._release(slot)

    def rewind(self, slot: Slot, count: int) -> None:
        """Take back a running slot's last tokens. A full page may be shared, so it is given up, not written again."""
        for sequence in slot.sequences:
            del sequence.tokens[len(sequence.tokens) - count :]
            whole_pages = (len(sequence.tokens) - 1) // PAGE_TOKENS
            sequence.most_computed = max(sequence.most_computed, sequence.computed)
            is_unfinished = sequence.computed // PAGE_TOKENS == whole_pages
            sequence.computed = len(sequence.tokens) - 1 if is_unfinished else whole_pages * PAGE_TOKENS
            self.pool.release(sequence.pages[whole_pages + is_unfinished :])
            del sequence.pages[whole_pages + is_unfinished :], sequence.keys[whole_pages:]

    def shift(self, slot: Slot, sequence: Sequence, shift: Shift) -> Move | None:
        """Drop tokens from a sequence. The move must be made at once, since its source pages are let go.

        Pages that others hold are replaced. If there are none to be had, the slot is preempted instead.
        """
        keep, end = shift.keep, shift.keep + shift.discard
        first, old = keep // PAGE_TOKENS, sequence.pages
        sources = [*range(first * PAGE_TOKENS, keep), *range(end, sequence.computed)]
        del sequence.tokens[keep:end]
        sequence.is_shifted = True
        if slot not in self.running:
            return None
        computed = sequence.computed - shift.discard
        written = old[first : pages_for(computed)]
        shared = [page for page in written if self.pool.holders(page) > 1]
        if len(shared) > self.pool.available:
            self._preempt(slot)
            return None
        fresh = {page: self.pool.take() for page in shared}
        sequence.pages, sequence.computed = old[:first] + array("i", map(fresh.get, written, written)), computed
        for page in sequence.pages[first:]:
            self.pool.withdraw(page)
        self.pool.release([*shared, *old[len(sequence.pages) :]])
        return Move(old, sequence.pages, first * PAGE_TOKENS, sources)

    def schedule(self) -> list[Chunk]:
        self._grow()
        self._admit()
        chunks: list[Chunk] = []
        prompts: list[Slot] = []
        for slot in self.running:
            if slot.pending > len(slot.sequences):
                self._share_prefix(slot)
            if slot.pending > len(slot.sequences):
                prompts.append(slot)
            else:
                chunks += (Chunk(slot, sequence, 1, True) for sequence in slot.sequences)
        if prompts:
            for slot, tokens in _divide(prompts, self._busy_tokens if chunks else self._idle_tokens).items():
                chunks += _chunks(slot, tokens)
        return chunks

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Find pages for this many guessed tokens, if that preempts nobody. `trim` must follow within the step."""
        missing = pages_for(len(sequence.tokens) + tokens) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        sequence.pages.extend(self.pool.take() for _ in range(missing))
        return True

    def trim(self, slot: Slot) -> None:
        for sequence in slot.sequences:
            needed = pages_for(len(sequence.tokens))
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]

    def commit(self, chunks: list[Chunk]) -> None:
        """Note that the chunks were computed, and offer the pages that they filled to the cache."""
        for chunk in chunks:
            sequence = chunk.sequence
            for index in range(sequence.computed // PAGE_TOKENS, (sequence.computed + chunk.count) // PAGE_TOKENS):
                if chunk.slot.writes_cache and not sequence.is_shifted:
                    self.pool.publish(sequence.pages[index], sequence.key(index))
            sequence.computed += chunk.count

    def _grow(self) -> None:
        """Find a page for each stream's new token, preempting the newest slots if there is none."""
        for slot in self.running:
            missing = sum(sequence.missing_pages for sequence in slot.sequences)
            while missing > self.pool.available:
                self._preempt(newest := self.running[-1])
                if newest is slot:
                    return
            if missing:
                self._take_pages(slot)

    def _preempt(self, slot: Slot) -> None:
        self.running.remove(slot)
        self._release(slot)
        self.waiting.insert(0, slot)
        self.preemptions += 1

    def _admit(self) -> None:
        """A slot that must wait for pages lets smaller ones pass, but only so many, or it might wait for ever."""
        passed: list[Slot] = []
        for slot in self.waiting.copy():
            if len(self.running) == self._slots or any(other.overtaken >= self._slots for other in passed):
                return
            hits = [self._cached_prefix(sequence) if slot.reads_cache else [] for sequence in slot.sequences]
            missing = sum(sequence.missing_pages for sequence in slot.sequences)
            if missing - sum(self.pool.holders(page) > 0 for pages in hits for page in pages) > self.pool.available:
                passed.append(slot)
                continue
            for sequence, pages in zip(slot.sequences, hits, strict=True):
                for page in pages:
                    self._adopt(sequence, page)
            self._take_pages(slot)
            self.waiting.remove(slot)
            self.running.append(slot)
            for other in passed:
                other.overtaken += 1

    def _share_prefix(self, slot: Slot) -> None:
        """Take up what others have computed since the last step."""
        for sequence in slot.sequences if slot.reads_cache else ():
            for page in self._cached_prefix(sequence):
                self._adopt(sequence, page)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The published pages that carry on from what the sequence has computed."""
        pages = []
        for index in range(sequence.computed // PAGE_TOKENS, sequence.shareable_pages):
            if (page := self.pool.find(sequence.key(index))) is None:
                break
            pages.append(page)
        return pages

    def _adopt(self, sequence: Sequence, page: int) -> None:
        index = sequence.computed // PAGE_TOKENS
        self.pool.share(page)
        self.pool.release(sequence.pages[index : index + 1])
        sequence.pages[index : index + 1] = array("i", [page])
        end = (index + 1) * PAGE_TOKENS
        sequence.cached_tokens += max(0, end - max(sequence.computed, sequence.most_computed))
        sequence.computed = end

    def _take_pages(self, slot: Slot) -> None:
        for sequence in slot.sequences:
            sequence.pages.extend(self.pool.take() for _ in range(sequence.missing_pages))

    def _release(self, slot: Slot) -> None:
        for sequence in slot.sequences:
            self.pool.release(sequence.pages)
            sequence.most_computed = max(sequence.most_computed, sequence.computed)
            sequence.pages, sequence.computed = array("i"), 0


def _divide(prompts: list[Slot], budget: int) -> dict[Slot, int]:
    """Half goes to the oldest prompt, so that none starves, and the rest to the shortest, so that none is held up.

    Of prompts whose next page is the same, one computes it and the others wait to share it.
    """
    oldest, *others = prompts
    claimed: set[bytes] = set()
    shares: dict[Slot, int] = {}
    for slot in [oldest, *sorted(others, key=lambda slot: slot.pending)]:
        keys = {
            sequence.key(sequence.computed // PAGE_TOKENS)
            for sequence in slot.sequences
            if sequence.computed // PAGE_TOKENS < sequence.shareable_pages
        }
        if not slot.reads_cache or claimed.isdisjoint(keys):
            claimed |= keys
            shares[slot] = 0
    shares[oldest] = min(oldest.pending, max(1, (budget + 1) // 2 // oldest.token_cost))
    budget = max(0, budget - shares[oldest] * oldest.token_cost)
    for slot in sorted(shares, key=lambda slot: (slot.pending - shares[slot]) * slot.token_cost):
        extra = min(slot.pending - shares[slot], budget // slot.token_cost)
        shares[slot] += extra
        budget -= extra * slot.token_cost
    return shares


def _chunks(slot: Slot, tokens: int) -> list[Chunk]:
    if tokens == slot.pending:
        return [Chunk(slot, sequence, sequence.pending, True) for sequence in slot.sequences]
    chunks = []
    for sequence in slot.sequences:
        if count := min(tokens, sequence.pending - 1):
            chunks.append(Chunk(slot, sequence, count, False))
            tokens -= count
    return chunks
