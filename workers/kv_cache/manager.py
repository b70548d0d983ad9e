"""The KV cache as the scheduler sees it, whatever kinds of state the model's layers keep."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from sys import maxsize
from typing import Protocol

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.kv_cache.context_shift import KvMove, ShiftRule
from treadle.workers.kv_cache.group import CacheGroup
from treadle.workers.kv_cache.page_pool import PagePool, Reuse
from treadle.workers.kv_cache.paged_group import PagedGroup
from treadle.workers.kv_cache.recurrent_group import RecurrentGroup
from treadle.workers.kv_cache.sequences import Chunk, PageTable, Sequence, Slot

MAX_RECURRENT_DRAFT_TOKENS = 4  # Each takes a state slot, which would otherwise hold a checkpoint.


class CacheObserver(Protocol):
    """Is told what enters the prefix cache, so that it can keep a copy elsewhere."""

    def on_publish(self, slot: Slot, sequence: Sequence, page_indices: range) -> None:
        """Each group has just entered what it holds for these pages of the sequence."""

    def on_release(self, slot: Slot) -> None:
        """The slot has ended or is preempted, and is about to release all that it holds."""


class KvCacheManager:
    """Finds a slot's longest usable prefix, allocates for it, commits what steps compute, and frees it.

    It has a `CacheGroup` for each kind of state. The first is full attention's, with `pages`, even in a model that has
    no such layer: its pool is the one that limits requests and tenants. `windows` has the length in tokens and the
    pages of each window group. A model with recurrent layers has `state_slots`.

    The device runs steps in order. So what a step in flight writes may at once be published, or freed and used again.
    """

    def __init__(self, pages: int, windows: Iterable[tuple[int, int]] = (), state_slots: int = 0) -> None:
        self._paged = [PagedGroup(0, pages)]
        for window_tokens, window_pages in windows:
            self._paged.append(PagedGroup(len(self._paged), window_pages, window_tokens))
        self._recurrent = RecurrentGroup(state_slots) if state_slots else None
        self.groups: list[CacheGroup] = [*self._paged, *([self._recurrent] if self._recurrent else [])]
        self.pool = self._paged[0].pool
        self.is_recurrent = self._recurrent is not None
        self.max_draft_tokens = MAX_RECURRENT_DRAFT_TOKENS if self.is_recurrent else maxsize
        # Tokens that were computed although their full-attention pages were cached, for want of a checkpoint or window.
        self.checkpoint_miss_tokens = 0
        self.observer: CacheObserver | None = None

    def register(self, slot: Slot) -> None:
        """Give a new slot's sequences their empty page tables."""
        for sequence in slot.sequences:
            sequence.tables = [PageTable() for _ in self._paged]

    # Admission.

    def has_windows_for(self, token_counts: list[int]) -> bool:
        """Whether the pool of each window could hold, with nothing else, sequences that grow to these lengths."""
        return all(sum(map(group.count_most_held, token_counts)) <= group.pool.total_pages for group in self._paged[1:])

    def try_admit(self, slot: Slot) -> bool:
        """Give a waiting slot its cached prefix and what it needs to go on. Return whether the pools had that."""
        if any(count > 0 for count in self._count_lacking(slot)):
            return False
        self.skip_cached(slot)
        self._allocate_missing(slot)
        return True

    def pages_to_admit(self, slot: Slot) -> int:
        """Return how many available pages a waiting slot would take, counted as `tenant_pages` counts them."""
        lacking = self._count_lacking(slot)
        return max(self._scaled(lacking[group.index] + group.pool.available_pages, group) for group in self._paged)

    def tenant_pages(self, tenant: str) -> int:
        """Return a tenant's largest share of any pool of pages, as that share of `pool`'s pages.

        So a tenant that fills a window's small pool counts as holding the whole cache.
        """
        return max(self._scaled(group.pool.tenant_pages[tenant], group) for group in self._paged)

    def victims_for(self, slot: Slot, candidates: list[Slot]) -> list[Slot]:
        """Return the candidates to remove, taken in order, so that the waiting `slot` fits.

        The list is empty if `slot` fits already, or if removing every candidate would not be enough.
        """
        lacking = self._count_lacking(slot)
        released: list[Counter[int]] = [Counter() for _ in self.groups]
        victims: list[Slot] = []
        for candidate in candidates:
            if max(lacking) <= 0:
                break
            if not any(sequence.tables[0].pages for sequence in candidate.sequences):
                continue
            victims.append(candidate)
            for index, group in enumerate(self.groups):
                pages = [page for sequence in candidate.sequences for page in group.held(sequence)]
                released[index].update(pages)
                lacking[index] -= sum(released[index][page] == group.pool.ref_count(page) for page in set(pages))
        return victims if max(lacking) <= 0 else []

    def cached_pages(self, slot: Slot, sequence: Sequence) -> int:
        """Return after how many of its pages a sequence could go on, with what it has and the prefix cache."""
        return self._usable_pages(sequence, self._matched_pages(slot, sequence))

    def skip_cached(self, slot: Slot) -> None:
        """Move each of a slot's sequences on to the furthest place that the prefix cache allows."""
        for sequence in slot.sequences:
            own_pages = sequence.computed_tokens // PAGE_TOKENS
            matched_pages = self._matched_pages(slot, sequence)
            usable_pages = self._usable_pages(sequence, matched_pages)
            if matched_pages > usable_pages:  # Prompts branch there, so the next to come should find all that it needs.
                sequence.matched_tokens = matched_pages * PAGE_TOKENS
                is_far = matched_pages > usable_pages + 1
                sequence.add_resume_point(sequence.matched_tokens, Reuse.SHARED if is_far else Reuse.POSSIBLE)
            if usable_pages > own_pages:
                self._resume(sequence, usable_pages)

    # A step.

    def trim(self, slot: Slot) -> None:
        """Release what a running slot has left behind."""
        for group in self.groups:
            for sequence in slot.sequences:
                group.trim(slot, sequence)

    def grow(self, slot: Slot) -> PagePool | None:
        """Bring a running slot up to date for its next tokens, or else return the pool that has too few pages.

        That is needed once a sequence is longer than its `room_tokens`. A prompt first skips what others have computed.
        """
        if slot.is_prefilling and not slot.sequences[0].awaits_store:
            self.skip_cached(slot)
            self.trim(slot)
        for group in self.groups:
            if sum(map(group.count_missing, slot.sequences)) > group.pool.available_pages:
                return group.pool
        self._allocate_missing(slot)
        return None

    def try_reserve(self, chunks: list[Chunk]) -> bool:
        """Allocate the windows' pages for chunks of prompts, and return whether the pools had them.

        Chunks of up to `PAGE_TOKENS` have theirs already.
        """
        ends = [(chunk, chunk.sequence.computed_tokens + chunk.token_count) for chunk in chunks]
        for group in self._paged:
            if sum(group.count_missing_until(chunk.sequence, end) for chunk, end in ends) > group.pool.available_pages:
                return False
        for chunk, end in ends:
            sequence = chunk.sequence
            for group in self._paged:
                group.grow_until(chunk.slot, sequence, end)
            self.checkpoint_miss_tokens += max(0, min(end, sequence.matched_tokens) - sequence.computed_tokens)
        return True

    def choose_state_targets(self, chunks: list[Chunk]) -> None:
        """Fill in `StateSlots.targets` for a step's chunks, if the model is recurrent."""
        if self._recurrent:
            for chunk in chunks:
                self._recurrent.choose_targets(chunk)

    def commit(self, chunks: list[Chunk]) -> None:
        """Note that the chunks' step was launched, and publish the pages that it fills to the prefix cache."""
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed_tokens += chunk.token_count
            if self._recurrent:
                self._recurrent.commit(sequence)
            if sequence.computed_tokens // PAGE_TOKENS > sequence.published_pages:
                sequence.room_tokens = 0
                self._publish(chunk.slot, sequence)

    def reserve_draft(self, slot: Slot, draft_tokens: int) -> int:
        """Allocate for a draft, and return how many of its tokens got room without preempting anybody.

        A later call lengthens or shortens the same draft. Unless the last returned 0, `release_draft` must follow
        before the slot's next step.
        """
        sequence = slot.sequences[0]
        draft_tokens = min(draft_tokens, self.max_draft_tokens)
        if self._recurrent:
            draft_tokens = min(draft_tokens, self._recurrent.count_draft_room(sequence))
        for group in self._paged:
            draft_tokens = min(draft_tokens, group.count_draft_room(sequence))
        for group in self._paged:
            group.resize_for_draft(slot, sequence, draft_tokens)
        if self._recurrent:
            self._recurrent.choose_draft_targets(slot, sequence, draft_tokens)
        return draft_tokens

    def release_draft(self, slot: Slot) -> None:
        """Release what only rejected draft tokens would have needed."""
        for group in self.groups:
            group.release_draft(slot.sequences[0])

    # Going back.

    def release(self, slot: Slot) -> None:
        """Release all that a slot holds."""
        for sequence in slot.sequences:
            self._publish(slot, sequence)
        if self.observer:
            self.observer.on_release(slot)
        for sequence in slot.sequences:
            self._truncate(sequence, 0)

    def rewind(self, slot: Slot, token_count: int) -> None:
        """Take back a running slot's last tokens. At least the token before them is computed again, for its logits."""
        slot.rewound_tokens += token_count
        for sequence in slot.sequences:
            del sequence.tokens[len(sequence.tokens) - token_count :]
            last_position = len(sequence.tokens) - 1
            del sequence.page_keys[last_position // PAGE_TOKENS :]
            limits = [group.rewind_position for group in self.groups]
            self._truncate(sequence, _within_all(limits, sequence, last_position))

    def shift(self, slot: Slot, sequence: Sequence, rule: ShiftRule) -> list[KvMove] | None:
        """Rearrange a running sequence's pages for a context shift, and return the moves of K and V that this needs.

        They must be made at once, since their source pages are released. If a pool has too few pages, or a window would
        reach K and V that were given back, nothing changes and the result is None.
        """
        if not all(group.can_shift(sequence, rule) for group in self._paged):
            return None
        moves = [group.shift(slot, sequence, rule) for group in self._paged]
        sequence.computed_tokens -= rule.discard_tokens
        sequence.published_pages = sequence.computed_tokens // PAGE_TOKENS
        sequence.room_tokens = 0
        return moves

    def _matched_pages(self, slot: Slot, sequence: Sequence) -> int:
        """Return how many of the sequence's first pages it has computed, or could get from full attention's cache."""
        page_count = sequence.computed_tokens // PAGE_TOKENS
        max_pages = sequence.shareable_pages if slot.reads_cache else 0
        while page_count < max_pages and self.pool.find(sequence.page_key(page_count)) is not None:
            page_count += 1
        return page_count

    def _usable_pages(self, sequence: Sequence, matched_pages: int) -> int:
        """Return the longest part of the matched prefix from which every other group can go on too."""
        if len(self.groups) == 1:
            return matched_pages
        return _within_all([group.longest_hit for group in self.groups], sequence, matched_pages)

    def _scaled(self, pages: int, group: PagedGroup) -> int:
        return pages * self.pool.total_pages // group.pool.total_pages

    def _count_lacking(self, slot: Slot) -> list[int]:
        """Return, for each group, how many more pages a waiting slot would take than are available."""
        lacking = [-group.pool.available_pages for group in self.groups]
        for sequence in slot.sequences:
            page_count = self.cached_pages(slot, sequence)
            for index, group in enumerate(self.groups):
                # A cached page that nobody holds counts as available, so taking it uses one up, as a cache miss does.
                held_hits = [page for page in group.hits(sequence, page_count) if group.pool.ref_count(page)]
                lacking[index] += group.count_to_admit(sequence, page_count) - len(held_hits)
        return lacking

    def _resume(self, sequence: Sequence, page_count: int) -> None:
        position = page_count * PAGE_TOKENS
        for group in self.groups:
            group.resume(sequence, page_count)
            for point, reuse in sequence.resume_points.items():
                if sequence.computed_tokens < point < position:
                    group.refresh(sequence, point, reuse)
        if not sequence.computed_tokens:
            sequence.add_resume_point(position, Reuse.POSSIBLE)  # The user may edit what came after it.
        sequence.cached_tokens += max(0, position - max(sequence.computed_tokens, sequence.peak_computed_tokens))
        sequence.computed_tokens = position
        sequence.published_pages = page_count

    def _allocate_missing(self, slot: Slot) -> None:
        is_prefilling = slot.is_prefilling
        for sequence in slot.sequences:
            for group in self.groups:
                group.grow(slot, sequence)
            page_end = (sequence.computed_tokens // PAGE_TOKENS + 1) * PAGE_TOKENS
            is_decoding = not is_prefilling and sequence.pending_tokens > 0
            sequence.room_tokens = page_end if is_decoding else 0

    def _publish(self, slot: Slot, sequence: Sequence) -> None:
        """Offer the prefix cache the sequence's full pages, as far as the host has seen their tokens."""
        seen_tokens = len(sequence.tokens) - sequence.unseen_tokens
        full_pages = min(sequence.computed_tokens, seen_tokens) // PAGE_TOKENS
        if slot.writes_cache and not sequence.is_shifted:
            for page_index in range(sequence.published_pages, full_pages):
                for group in self.groups:
                    group.publish(sequence, page_index)
            if self.observer:
                self.observer.on_publish(slot, sequence, range(sequence.published_pages, full_pages))
        sequence.published_pages = full_pages

    def _truncate(self, sequence: Sequence, position: int) -> None:
        for group in self.groups:
            group.truncate(sequence, position)
        sequence.peak_computed_tokens = max(sequence.peak_computed_tokens, sequence.computed_tokens)
        sequence.computed_tokens = position
        sequence.published_pages = position // PAGE_TOKENS
        sequence.matched_tokens = 0
        sequence.room_tokens = 0


def _within_all(limits: Collection[Callable[[Sequence, int], int]], sequence: Sequence, most: int) -> int:
    """Lower `most` by each group's limit in turn, until no group lowers it further."""
    while (lowered := min(limit(sequence, most) for limit in limits)) < most:
        most = lowered
    return most
