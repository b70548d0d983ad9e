"""The scheduler: which sequences run in each step, and with how many tokens. It works in integers, with no tensors.

Prefill and decode are not phases. A sequence just has pending tokens, which are not yet computed: many in prefill, and
one in decode.
"""

from array import array
from collections import Counter
from dataclasses import dataclass

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.engine.sequences import Sequence, Slot
from treadle.workers.kv_cache.context_shift import KvMove, ShiftRule
from treadle.workers.kv_cache.page_pool import PagePool
from treadle.workers.protocol.status import Holdings


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of a sequence, to be computed in this step."""

    slot: Slot
    sequence: Sequence
    token_count: int
    is_last: bool  # it reaches the sequence's end, and so gets logits. A guided slot's two sequences end in one step


class Scheduler:
    """Admits slots, gives them KV pages, and divides each step among them.

    A decoding slot gets its token in every step, unless it waits for a grammar's mask. The prefilling slots share a
    budget of `batch_tokens`, or of `busy_tokens` while any slot decodes. Every slot must fit in the pool by itself.
    """

    def __init__(self, pool: PagePool, slots: int, batch_tokens: int, busy_tokens: int) -> None:
        self.pool = pool
        self.running: list[Slot] = []  # oldest first
        self.waiting: list[Slot] = []
        self.preemptions = 0
        self._max_running = slots
        self._batch_tokens = batch_tokens
        self._busy_tokens = busy_tokens

    def add(self, slot: Slot) -> None:
        """Queue a slot. A later `schedule` admits it."""
        self.waiting.append(slot)

    def remove(self, slot: Slot) -> None:
        """Drop a running or waiting slot, and release its pages."""
        queue = self.running if slot in self.running else self.waiting
        queue.remove(slot)
        self._release_pages(slot)

    def holdings(self) -> Holdings:
        """Return who holds pages, who waits for them, and how far each prefill has come."""
        kept_waiting = (slot for slot in self.waiting if not slot.is_new)
        prefilling = (slot for slot in self.running if slot.pending_tokens > len(slot.sequences))
        return Holdings(
            tenant_pages=dict(self.pool.tenant_pages),
            missing_pages={
                slot.request_id: self._pages_to_admit(slot, self._cache_hits(slot)) for slot in kept_waiting
            },
            prefilled_tokens={slot.request_id: slot.reached_tokens for slot in prefilling},
        )

    def victims_for(self, slot: Slot, candidates: list[Slot]) -> list[Slot]:
        """Return the candidates to remove, taken in order, so that the waiting `slot` fits in the pool.

        The list is empty if `slot` fits already, or if removing every candidate would not be enough.
        """
        lacking_pages = self._pages_to_admit(slot, self._cache_hits(slot)) - self.pool.available_pages
        released: Counter[int] = Counter()
        victims: list[Slot] = []
        for candidate in candidates:
            if lacking_pages <= 0:
                break
            pages = [page for sequence in candidate.sequences for page in sequence.pages]
            if pages:
                victims.append(candidate)
                released.update(pages)
                lacking_pages -= sum(released[page] == self.pool.ref_count(page) for page in set(pages))
        return victims if lacking_pages <= 0 else []

    def admit_first(self, slot: Slot) -> None:
        """Start a waiting slot ahead of the others, if there is room for it."""
        if len(self.running) < self._max_running:
            self._try_admit(slot)

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, whose pages are all allocated. `commit` follows once they are computed."""
        self._grow_running()
        self._admit_waiting()
        chunks: list[Chunk] = []
        prefilling: list[Slot] = []
        for slot in self.running:
            if slot.pending_tokens > len(slot.sequences):
                self._share_cached_prefix(slot)
            if slot.pending_tokens > len(slot.sequences):  # checked again, since the cache may have given the rest
                prefilling.append(slot)
            elif slot.pending_tokens:  # It has none while it waits for a grammar's mask.
                chunks += (Chunk(slot, sequence, 1, True) for sequence in slot.sequences)
        if prefilling:
            budget_tokens = self._busy_tokens if chunks else self._batch_tokens
            for slot, tokens in _divide_budget(prefilling, budget_tokens).items():
                chunks += _prefill_chunks(slot, tokens)
        return chunks

    def commit(self, chunks: list[Chunk]) -> None:
        """Note that the chunks were computed, and publish the pages that they filled to the prefix cache."""
        for chunk in chunks:
            sequence = chunk.sequence
            start = sequence.computed_tokens
            end = start + chunk.token_count
            for page_index in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                if chunk.slot.writes_cache and not sequence.is_shifted:
                    self.pool.publish(sequence.pages[page_index], sequence.page_key(page_index))
            sequence.computed_tokens = end

    def reserve_draft_pages(self, slot: Slot, draft_tokens: int) -> bool:
        """Allocate pages for a draft, and return whether that was possible without preempting anybody.

        `release_draft_pages` must follow within the step.
        """
        sequence = slot.sequences[0]
        missing_pages = pages_for(len(sequence.tokens) + draft_tokens) - len(sequence.pages)
        if missing_pages > self.pool.available_pages:
            return False
        sequence.pages.extend(self.pool.allocate(slot.tenant) for _ in range(missing_pages))
        return True

    def release_draft_pages(self, slot: Slot) -> None:
        """Release the pages that only rejected draft tokens would have needed."""
        for sequence in slot.sequences:
            needed_pages = pages_for(len(sequence.tokens))
            self.pool.release(sequence.pages[needed_pages:])
            del sequence.pages[needed_pages:]

    def rewind(self, slot: Slot, token_count: int) -> None:
        """Take back a running slot's last tokens. The token before them is computed again, for its logits."""
        slot.rewound_tokens += token_count
        for sequence in slot.sequences:
            del sequence.tokens[len(sequence.tokens) - token_count :]
            sequence.peak_computed_tokens = max(sequence.peak_computed_tokens, sequence.computed_tokens)
            last_position = len(sequence.tokens) - 1
            last_page_index = last_position // PAGE_TOKENS
            if sequence.computed_tokens // PAGE_TOKENS == last_page_index:  # That page was never full.
                kept_pages = last_page_index + 1
                sequence.computed_tokens = last_position
            else:  # A full page may be shared, so it is given up, and not written again.
                kept_pages = last_page_index
                sequence.computed_tokens = last_page_index * PAGE_TOKENS
            self.pool.release(sequence.pages[kept_pages:])
            del sequence.pages[kept_pages:]
            del sequence.page_keys[last_page_index:]

    def shift(self, slot: Slot, sequence: Sequence, rule: ShiftRule) -> KvMove | None:
        """Drop tokens from a sequence for a context shift, and return the move of K and V that this needs, if any.

        The move must be made at once, since its source pages are released. Pages that other sequences share are
        replaced by new pages. If the pool has too few of those, the slot is preempted instead.
        """
        discard_end = rule.keep_tokens + rule.discard_tokens
        del sequence.tokens[rule.keep_tokens : discard_end]
        sequence.is_shifted = True
        if slot not in self.running:
            return None

        old_pages = sequence.pages
        first_page_index = rule.keep_tokens // PAGE_TOKENS
        computed_after = sequence.computed_tokens - rule.discard_tokens
        written_pages = old_pages[first_page_index : pages_for(computed_after)]
        shared_pages = [page for page in written_pages if self.pool.ref_count(page) > 1]
        if len(shared_pages) > self.pool.available_pages:
            self._preempt(slot)
            return None

        # The first page may be replaced, so the kept tokens in it are copied too.
        first_position = first_page_index * PAGE_TOKENS
        source_positions = [*range(first_position, rule.keep_tokens), *range(discard_end, sequence.computed_tokens)]
        replacements = {page: self.pool.allocate(slot.tenant) for page in shared_pages}
        target_pages = array("i", [replacements.get(page, page) for page in written_pages])
        for page in target_pages:
            self.pool.unpublish(page)
        sequence.pages = old_pages[:first_page_index] + target_pages
        sequence.computed_tokens = computed_after
        self.pool.release([*shared_pages, *old_pages[len(sequence.pages) :]])
        return KvMove(old_pages, sequence.pages, first_position, source_positions)

    def _grow_running(self) -> None:
        """Allocate a page for each new token that needs one, and preempt slots when the pool runs out.

        The slot that is preempted is the newest slot of the tenant that holds the most pages.
        """
        for slot in self.running.copy():
            missing_pages = slot.missing_pages
            if not missing_pages:
                continue
            while slot in self.running and missing_pages > self.pool.available_pages:
                self._preempt(max(reversed(self.running), key=self._tenant_pages))
            if slot in self.running:
                self._allocate_missing_pages(slot)

    def _tenant_pages(self, slot: Slot) -> int:
        return self.pool.tenant_pages[slot.tenant]

    def _preempt(self, slot: Slot) -> None:
        """Release a running slot's pages, and put it first in the queue. It is computed again when it is admitted."""
        self.running.remove(slot)
        self._release_pages(slot)
        self.waiting.insert(0, slot)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """Start waiting slots in order, while there is room for them.

        Smaller slots may overtake a slot that waits for pages. So that it does not wait for ever, it blocks them once
        it has been overtaken `slots` times. It never blocks a tenant that holds fewer pages than its own tenant does.
        """
        skipped: list[Slot] = []
        for slot in self.waiting.copy():
            if len(self.running) == self._max_running:
                return
            slot.is_new = False
            overdue = (earlier for earlier in skipped if earlier.times_overtaken >= self._max_running)
            if any(self._tenant_pages(earlier) <= self._tenant_pages(slot) for earlier in overdue):
                continue
            if self._try_admit(slot):
                for earlier in skipped:
                    earlier.times_overtaken += 1
            else:
                skipped.append(slot)

    def _try_admit(self, slot: Slot) -> bool:
        """Start a slot with pages for all of its tokens, and return whether the pool had them."""
        cache_hits = self._cache_hits(slot)
        if self._pages_to_admit(slot, cache_hits) > self.pool.available_pages:
            return False
        for sequence, pages in zip(slot.sequences, cache_hits, strict=True):
            for page in pages:
                self._use_cached_page(sequence, page)
        self._allocate_missing_pages(slot)
        self.waiting.remove(slot)
        self.running.append(slot)
        slot.times_overtaken = 0
        return True

    def _cache_hits(self, slot: Slot) -> list[list[int]]:
        """Return the pages that each of a waiting slot's sequences would get from the prefix cache."""
        return [self._cached_prefix(sequence) if slot.reads_cache else [] for sequence in slot.sequences]

    def _pages_to_admit(self, slot: Slot, cache_hits: list[list[int]]) -> int:
        """Return how many of the pool's available pages a waiting slot would take."""
        # A cached page that no sequence holds counts as available, so taking it uses up a page, as a cache miss does.
        held_hits = [page for pages in cache_hits for page in pages if self.pool.ref_count(page)]
        return slot.missing_pages - len(held_hits)

    def _share_cached_prefix(self, slot: Slot) -> None:
        """Give a prefilling slot the pages of its prompt that others have computed since the last step."""
        if not slot.reads_cache:
            return
        for sequence in slot.sequences:
            for page in self._cached_prefix(sequence):
                self._use_cached_page(sequence, page)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """Return the pages in the prefix cache that carry on from what the sequence has computed."""
        pages = []
        for page_index in range(sequence.computed_tokens // PAGE_TOKENS, sequence.shareable_pages):
            page = self.pool.find(sequence.page_key(page_index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _use_cached_page(self, sequence: Sequence, page: int) -> None:
        """Take a page from the prefix cache as the sequence's next page, and release any page allocated for it."""
        page_index = sequence.computed_tokens // PAGE_TOKENS
        self.pool.share(page)
        self.pool.release(sequence.pages[page_index : page_index + 1])
        sequence.pages[page_index : page_index + 1] = array("i", [page])
        page_end = (page_index + 1) * PAGE_TOKENS
        sequence.cached_tokens += max(0, page_end - max(sequence.computed_tokens, sequence.peak_computed_tokens))
        sequence.computed_tokens = page_end

    def _allocate_missing_pages(self, slot: Slot) -> None:
        for sequence in slot.sequences:
            sequence.pages.extend(self.pool.allocate(slot.tenant) for _ in range(sequence.missing_pages))

    def _release_pages(self, slot: Slot) -> None:
        for sequence in slot.sequences:
            self.pool.release(sequence.pages)
            sequence.pages = array("i")
            sequence.peak_computed_tokens = max(sequence.peak_computed_tokens, sequence.computed_tokens)
            sequence.computed_tokens = 0


def _divide_budget(prefilling: list[Slot], budget_tokens: int) -> dict[Slot, int]:
    """Return how many tokens each prefilling slot gets in this step. `prefilling` has the oldest first.

    Half of the budget goes to the oldest prompt, so that no prompt starves. The rest goes to the shortest first, so
    that short prompts do not wait behind long ones.
    """
    oldest = prefilling[0]
    shares = dict.fromkeys(_without_duplicate_work(prefilling), 0)
    half_budget = (budget_tokens + 1) // 2
    shares[oldest] = min(oldest.pending_tokens, max(1, half_budget // oldest.token_cost))
    budget_tokens = max(0, budget_tokens - shares[oldest] * oldest.token_cost)
    for slot in sorted(shares, key=lambda slot: (slot.pending_tokens - shares[slot]) * slot.token_cost):
        extra_tokens = min(slot.pending_tokens - shares[slot], budget_tokens // slot.token_cost)
        shares[slot] += extra_tokens
        budget_tokens -= extra_tokens * slot.token_cost
    return shares


def _without_duplicate_work(prefilling: list[Slot]) -> list[Slot]:
    """Return the slots that should compute now: the oldest, and then the shortest first.

    Of prompts whose next page is the same, one computes it and the others wait to share it.
    """
    oldest, *others = prefilling
    claimed_keys: set[bytes] = set()
    chosen = []
    for slot in [oldest, *sorted(others, key=lambda slot: slot.pending_tokens)]:
        next_keys = {
            sequence.page_key(sequence.computed_tokens // PAGE_TOKENS)
            for sequence in slot.sequences
            if sequence.computed_tokens // PAGE_TOKENS < sequence.shareable_pages
        }
        if not slot.reads_cache or claimed_keys.isdisjoint(next_keys):
            claimed_keys |= next_keys
            chosen.append(slot)
    return chosen


def _prefill_chunks(slot: Slot, share_tokens: int) -> list[Chunk]:
    """Spend a slot's share on its sequences. Each keeps its last token back until all can end in one step."""
    if share_tokens == slot.pending_tokens:
        return [Chunk(slot, sequence, sequence.pending_tokens, is_last=True) for sequence in slot.sequences]
    chunks = []
    for sequence in slot.sequences:
        token_count = min(share_tokens, sequence.pending_tokens - 1)
        if token_count:
            chunks.append(Chunk(slot, sequence, token_count, is_last=False))
            share_tokens -= token_count
    return chunks
