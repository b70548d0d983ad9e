"""The scheduler: which sequences run in each step, and with how many tokens. It works in integers, with no tensors.

Prefill and decode are not phases. A sequence just has pending tokens, which are not yet computed: many in prefill, and
one in decode.
"""

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.engine.stage_shares import StageShares
from treadle.workers.kv_cache.context_shift import KvMove, ShiftRule
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.page_pool import PagePool
from treadle.workers.kv_cache.sequences import Chunk, Sequence, Slot
from treadle.workers.protocol.status import Holdings


class Scheduler:
    """Admits slots, preempts them when the cache is full, and divides each step among them.

    A decoding slot gets its token in every step, unless it still waits to be sampled. The prefilling slots share a
    budget of `batch_tokens`, or of `busy_tokens` while any slot decodes. Every slot must fit in the cache by itself.

    A prompt goes no further than its first image that is not yet encoded. With `has_whole_spans`, an image's tokens see
    each other, so no chunk ends among them. One such image may take a step beyond its budget.

    A model of several `stages` has as many steps in flight. Each step then takes only its `StageShares`.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        slots: int,
        batch_tokens: int,
        busy_tokens: int,
        has_whole_spans: bool = False,
        stages: int = 1,
    ) -> None:
        self._stage_shares = StageShares(stages, batch_tokens, busy_tokens) if stages > 1 else None
        self._has_whole_spans = has_whole_spans
        self._span_needs_preemption = False  # The last step left out an image, for which it could not preempt.
        self.cache = cache
        self.running: list[Slot] = []  # oldest first
        self.waiting: list[Slot] = []
        self.preemptions = 0
        self._max_running = slots
        self._batch_tokens = batch_tokens
        self._busy_tokens = busy_tokens

    def add(self, slot: Slot) -> None:
        """Queue a slot. A later `schedule` admits it."""
        self.cache.register(slot)
        self.waiting.append(slot)

    def remove(self, slot: Slot) -> None:
        """Drop a running or waiting slot, and release its pages."""
        queue = self.running if slot in self.running else self.waiting
        queue.remove(slot)
        self.cache.release(slot)

    def holdings(self) -> Holdings:
        """Return who holds pages, who waits for them, and how far each prefill has come."""
        kept_waiting = (slot for slot in self.waiting if not slot.is_new)
        return Holdings(
            tenant_pages={tenant: self.cache.tenant_pages(tenant) for tenant in self.cache.pool.tenant_pages},
            missing_pages={slot.request_id: self.cache.pages_to_admit(slot) for slot in kept_waiting},
            prefilled_tokens={slot.request_id: slot.reached_tokens for slot in self.running if slot.is_prefilling},
            cached_tokens={
                slot.request_id: cached_tokens
                for slot in (*self.running, *self.waiting)
                if (cached_tokens := slot.sequences[0].cached_tokens)
            },
        )

    def admit_first(self, slot: Slot) -> None:
        """Start a waiting slot ahead of the others, if there is room for it."""
        if len(self.running) < self._max_running:
            self._try_admit(slot)

    def schedule(self, may_preempt: bool = True) -> list[Chunk]:
        """Return the next step's chunks, with all that they need allocated. `KvCacheManager.commit` must follow.

        Without `may_preempt`, there is no step if one would need a preemption.
        """
        if (self._span_needs_preemption and not may_preempt) or not self._grow_running(may_preempt):
            return []
        self._span_needs_preemption = False
        self._admit_waiting()
        chunks: list[Chunk] = []
        prefilling: list[Slot] = []
        for slot in self.running:
            sequence = slot.sequences[0]
            if len(slot.sequences) == 1 and len(sequence.tokens) == sequence.computed_tokens + 1:  # the usual case
                chunks.append(Chunk(slot, sequence, 1, True))
            elif slot.is_prefilling:
                if not (sequence.awaited_image or sequence.awaits_store):
                    prefilling.append(slot)
            elif slot.pending_tokens:
                chunks += (Chunk(slot, sequence, 1, True) for sequence in slot.sequences)
        if self._stage_shares:
            chunks = self._stage_shares.choose_decode_chunks(chunks, self.running)
            budget_tokens = self._stage_shares.next_prefill_budget(prefilling, self.running)
        else:
            budget_tokens = self._busy_tokens if chunks else self._batch_tokens
        if prefilling:
            chunks = self._add_prefill(chunks, prefilling, budget_tokens, may_preempt)
        self.cache.choose_state_targets(chunks)
        return chunks

    def shift(self, slot: Slot, sequence: Sequence, rule: ShiftRule) -> list[KvMove]:
        """Drop tokens from a sequence for a context shift, and return the moves of K and V that this needs.

        They must be made at once. If the cache cannot move the sequence, the slot is preempted instead.
        """
        del sequence.tokens[rule.keep_tokens : rule.keep_tokens + rule.discard_tokens]
        sequence.is_shifted = True
        if slot not in self.running:
            return []
        moves = self.cache.shift(slot, sequence, rule)
        if moves is None:
            self._preempt(slot)
        return moves or []

    def _grow_running(self, may_preempt: bool) -> bool:
        """Allocate for the running slots' new tokens, and return whether that was possible.

        When a pool runs out, the newest slot of the tenant that holds the most of it is preempted.
        """
        growing = [
            slot for slot in self.running for sequence in slot.sequences if len(sequence.tokens) > sequence.room_tokens
        ]
        if not growing:
            return True
        if len(self.cache.groups) > 1:
            for slot in growing:  # All first, so that nobody is preempted for pages that another has done with.
                self.cache.trim(slot)
        preempted = set()
        for slot in dict.fromkeys(growing):
            while slot not in preempted and (full_pool := self.cache.grow(slot)):
                if not may_preempt:
                    return False
                victim = self._newest_of_largest_holder(full_pool)
                self._preempt(victim)
                preempted.add(victim)
        return True

    def _newest_of_largest_holder(self, pool: PagePool) -> Slot:
        return max(reversed(self.running), key=lambda slot: pool.tenant_pages[slot.tenant])

    def _tenant_pages(self, slot: Slot) -> int:
        return self.cache.tenant_pages(slot.tenant)

    def _preempt(self, slot: Slot) -> None:
        """Release a running slot's pages, and put it first in the queue. It is computed again when it is admitted."""
        self.running.remove(slot)
        self.cache.release(slot)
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
        """Start a slot, and return whether the cache had room for it."""
        if not self.cache.try_admit(slot):
            return False
        self.waiting.remove(slot)
        self.running.append(slot)
        slot.times_overtaken = 0
        return True

    def _add_prefill(
        self, decode_chunks: list[Chunk], prefilling: list[Slot], budget_tokens: int, may_preempt: bool
    ) -> list[Chunk]:
        """Return all of a step's chunks, with the prefilling slots' shares of its budget."""
        chunks = decode_chunks.copy()
        has_overrun = False
        short_of_pages = []  # for a whole image. Text can always go on in smaller chunks
        for slot, share_tokens in _divide_budget(prefilling, budget_tokens).items():
            tokens = self._fit_to_images(slot, share_tokens, may_overrun=not has_overrun)
            slot_chunks = self._reserve_prefill(slot, tokens)
            has_overrun |= sum(chunk.token_count for chunk in slot_chunks) > share_tokens
            if self._has_whole_spans and tokens and not slot_chunks:
                short_of_pages.append(slot)
            chunks += slot_chunks
        for slot in () if has_overrun else short_of_pages:
            if self._victim_for_span(slot, must_find=not chunks):
                if may_preempt:
                    return self._make_room_for_span(slot, chunks)
                self._span_needs_preemption = True
        return chunks

    def _reserve_prefill(self, slot: Slot, share_tokens: int) -> list[Chunk]:
        """Return a prefilling slot's chunks: its whole share, or less if the pool of a window is short of pages."""
        while not self.cache.try_reserve(chunks := _prefill_chunks(slot, share_tokens)):
            share_tokens = self._fit_to_images(slot, share_tokens // 2, may_overrun=False)
        return chunks

    def _fit_to_images(self, slot: Slot, share_tokens: int, may_overrun: bool) -> int:
        """Return a share that stops short of any image that is not encoded, and cuts none that must stay whole."""
        sequence = slot.sequences[0]
        if not (sequence.images and share_tokens):
            return share_tokens
        start = sequence.computed_tokens
        end = start + share_tokens
        if unencoded := sequence.next_unencoded_image:
            end = min(end, unencoded.start)
        for span in sequence.images if self._has_whole_spans else ():
            if span.start < end < span.end:
                end = span.end if may_overrun and span.start <= start else max(start, span.start)
        return end - start

    def _make_room_for_span(self, slot: Slot, chunks: list[Chunk]) -> list[Chunk]:
        """Preempt slots until the windows' pools have pages for this slot's next image. Return the step's chunks."""
        while victim := self._victim_for_span(slot, must_find=not chunks):
            self._preempt(victim)
            chunks = [chunk for chunk in chunks if chunk.slot is not victim]
            if span_chunks := self._reserve_prefill(slot, self._fit_to_images(slot, 1, may_overrun=True)):
                return chunks + span_chunks
        return chunks

    def _victim_for_span(self, slot: Slot, must_find: bool) -> Slot | None:
        """Return the newest slot of the tenant that holds the most pages, of those that must make way for this slot.

        They are the slots of tenants that hold more than its own, and its own tenant's newer ones. With `must_find`,
        they are all the others, since no step could run otherwise.
        """
        own_pages = self._tenant_pages(slot)
        own_index = self.running.index(slot)
        candidates = [
            other
            for index, other in enumerate(self.running)
            if other is not slot
            and (
                must_find
                or self._tenant_pages(other) > own_pages
                or (other.tenant == slot.tenant and index > own_index)
            )
        ]
        return max(reversed(candidates), key=self._tenant_pages, default=None)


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
