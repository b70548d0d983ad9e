"""Brings a prompt's stored pages into the pools, in place of computing them.

A new slot's first sequence is marked `awaits_store` while the tiers are searched. It is admitted as any other, and so
has its own pages for the whole prompt, but gets no chunk. Another thread reads batches, which are copied into those
pages between steps. Only when all have come are they published, and the sequence then finds them in the prefix cache.
"""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from treadle.kernels.batch import PAGE_TOKENS
from treadle.kernels.page_copier import PageData
from treadle.workers.kv_cache.page_pool import Reuse
from treadle.workers.kv_cache.sequences import Slot
from treadle.workers.page_store.tiers import PagePlace, StoredPrefix, Tiers

MAX_BATCHES_AHEAD = 8  # read and not yet copied, over all slots. It also bounds what is copied between two steps
STALL_SECONDS = 5.0  # If a search or a read takes this long, prompts are computed until the tiers answer again.


@dataclass(slots=True)
class _Load:
    """A restore in progress, which takes one sequence from `own_pages` to `prefix.resume_pages`."""

    prefix: StoredPrefix
    own_pages: int
    pages: dict[PagePlace, int]  # where each page that it needs is, or will be
    borrowed: list[PagePlace]  # those that the load holds, and not the sequence
    unread: deque[list[PagePlace]]  # in batches
    disk_bytes: int  # of those
    reading: deque[tuple[list[PagePlace], Future[PageData]]] = field(default_factory=deque)
    arrived: list[PagePlace] = field(default_factory=list)

    @property
    def first_missing(self) -> PagePlace | None:
        batch = self.reading[0][0] if self.reading else self.unread[0] if self.unread else None
        return batch[0] if batch else None


class PageRestorer:
    """Restores slots, several at a time. `wake` may be called on any thread, and asks for another `advance`.

    `search_again` is given a slot, and a number of its pages beyond which something has turned out to be missing.
    """

    def __init__(
        self, tiers: Tiers, reader: Executor, wake: Callable[[], None], search_again: Callable[[Slot, int], None]
    ) -> None:
        self.restored_tokens = 0
        self._tiers = tiers
        self._cache = tiers.cache
        self._reader = reader
        self._wake = wake
        self._search_again = search_again
        self._searches: dict[Slot, Future[StoredPrefix]] = {}  # of the slots that wait, and have no load yet
        self._loads: dict[Slot, _Load] = {}
        self._unanswered: set[Future[Any]] = set()
        self._answered_at = 0.0  # or when the first of `_unanswered` was asked for

    @property
    def has_waiting_slots(self) -> bool:
        return bool(self._searches or self._loads)

    def wait_for(self, slot: Slot, search: Future[StoredPrefix]) -> None:
        """Hold a slot back until what this search finds has been restored."""
        if not self._is_stalled():
            slot.sequences[0].awaits_store = True
            self._searches[slot] = search
            self._watch(search)

    def forget(self, slot: Slot) -> None:
        """Let a slot go on as it is. Call it before the slot's pages are released."""
        self._searches.pop(slot, None)
        if load := self._loads.pop(slot, None):
            for _, read in load.reading:
                read.cancel()
            for place in reversed(load.borrowed):
                self._cache.groups[place.group].pool.release([load.pages[place]])
        if slot.sequences[0].awaits_store:
            slot.sequences[0].awaits_store = False
            self._wake()

    def advance(self, running: Collection[Slot]) -> None:
        """Copy in the batches that have been read, and begin what can be begun. Call it between steps."""
        is_stalled = self._is_stalled()
        for slot, load in list(self._loads.items()):
            self._take_batches(slot, load, is_stalled)
        for slot, search in list(self._searches.items()):
            if is_stalled or (search.done() and not search.result().tiers):
                self.forget(slot)
            elif search.done() and slot in running:
                self._try_to_begin(slot, search.result())
        self._read_ahead()

    def _try_to_begin(self, slot: Slot, prefix: StoredPrefix) -> None:
        """Begin a load, or let the slot compute, or else leave it to wait for another slot's load."""
        sequence = slot.sequences[0]
        self._cache.skip_cached(slot)
        own_pages = sequence.computed_tokens // PAGE_TOKENS
        page_count = prefix.resume_pages
        is_ahead = own_pages < page_count <= sequence.shareable_pages
        if not is_ahead or sequence.page_key(page_count - 1) != prefix.keys[page_count - 1]:
            self.forget(slot)
            return
        next_key = prefix.keys[own_pages]
        if any(next_key in load.prefix.keys[own_pages : own_pages + 1] for load in self._loads.values()):
            return

        cached: dict[PagePlace, int] = {}
        to_read: list[PagePlace] = []
        room = [group.pool.available_pages for group in self._cache.groups]
        for place in self._tiers.places_to_resume(own_pages, page_count):
            pool = self._cache.groups[place.group].pool
            page = pool.find(prefix.keys[place.page_index])
            if page is None:
                to_read.append(place)
                room[place.group] -= 1 if place.group else 0
            else:
                cached[place] = page
                room[place.group] -= 0 if pool.ref_count(page) else 1
        if min(room) < 0 and self._loads:
            return
        disk_bytes = self._disk_bytes(prefix, to_read)
        if min(room) < 0 or not self._tiers.reading_pays(disk_bytes, page_count - own_pages):
            self.forget(slot)
            return

        load = _Load(prefix, own_pages, cached, list(cached), self._in_batches(to_read), disk_bytes)
        for place, page in cached.items():
            self._cache.groups[place.group].pool.share(page)
        for place in to_read:
            if place.group:  # The sequence's own window and state are for where it is now.
                load.pages[place] = self._cache.groups[place.group].pool.allocate(slot.tenant)
                load.borrowed.append(place)
            else:
                load.pages[place] = sequence.tables[0].pages[place.page_index]
        del self._searches[slot]
        self._loads[slot] = load
        if not to_read:
            self._finish(slot, load, page_count)

    def _disk_bytes(self, prefix: StoredPrefix, places: list[PagePlace]) -> int:
        return self._tiers.size_bytes([place for place in places if prefix.tiers.get(place) is self._tiers.disk])

    def _in_batches(self, places: list[PagePlace]) -> deque[list[PagePlace]]:
        batches: deque[list[PagePlace]] = deque()
        for group, run in groupby(places, key=lambda place: place.group):
            of_group, step = list(run), self._tiers.batch_pages(group)
            batches.extend(of_group[start : start + step] for start in range(0, len(of_group), step))
        return batches

    def _read_ahead(self) -> None:
        """Ask for more batches, each for the load that has the fewest on the way, so that none waits for a long one."""
        loads = self._loads.values()
        for _ in range(MAX_BATCHES_AHEAD - sum(len(load.reading) for load in loads)):
            unfinished = (load for load in loads if load.unread)
            load = min(unfinished, key=lambda load: (len(load.reading), len(load.unread)), default=None)
            if load is None:
                return
            batch = load.unread.popleft()
            load.disk_bytes -= self._disk_bytes(load.prefix, batch)
            page_keys = [load.prefix.keys[place.page_index] for place in batch]
            read = self._reader.submit(self._tiers.read, batch[0].group, page_keys)
            load.reading.append((batch, read))
            self._watch(read)

    def _take_batches(self, slot: Slot, load: _Load, is_stalled: bool) -> None:
        """Copy in what has been read, and end the load if it is complete, has met a miss, or no longer pays."""
        while load.reading and load.reading[0][1].done():
            batch, read = load.reading.popleft()
            data = read.result()
            if arrived := batch[: len(data)]:
                self._tiers.copiers[batch[0].group].write([load.pages[place] for place in arrived], data)
                load.arrived += arrived
            if len(arrived) < len(batch):
                missing = batch[len(arrived)]
                self._stop_short(slot, load, missing)
                self._search_again(slot, missing.page_index)
                return
        missing_place = load.first_missing
        if missing_place is None:
            self._finish(slot, load, load.prefix.resume_pages)
            return
        reached_pages = missing_place.page_index if len(self._cache.groups) == 1 else load.own_pages
        if is_stalled or not self._tiers.reading_pays(load.disk_bytes, load.prefix.resume_pages - reached_pages):
            self._stop_short(slot, load, missing_place)

    def _stop_short(self, slot: Slot, load: _Load, missing: PagePlace) -> None:
        """End a load early. The pages that have come are of use only to a model with no window and no state."""
        if len(self._cache.groups) == 1:
            self._finish(slot, load, missing.page_index)
        else:
            self.forget(slot)

    def _finish(self, slot: Slot, load: _Load, page_count: int) -> None:
        sequence = slot.sequences[0]
        keys = load.prefix.keys
        for place in load.arrived:
            self._cache.groups[place.group].pool.publish(load.pages[place], keys[place.page_index])
        if not self._tiers.copiers[0].page_bytes:  # These pages hold nothing, but prefixes are matched by them.
            for page_index in range(load.own_pages, page_count):
                self._cache.pool.publish(sequence.tables[0].pages[page_index], keys[page_index])
        sequence.add_resume_point(page_count * PAGE_TOKENS, Reuse.POSSIBLE)
        self._cache.skip_cached(slot)
        is_plain = len(self._cache.groups) == 1
        restored_tokens = (len(load.arrived) if is_plain else page_count - load.own_pages) * PAGE_TOKENS
        sequence.restored_tokens += restored_tokens
        self.restored_tokens += restored_tokens
        self.forget(slot)

    def _watch(self, future: Future[Any]) -> None:
        if not self._unanswered:
            self._answered_at = time.monotonic()
        self._unanswered.add(future)
        future.add_done_callback(self._on_answer)

    def _on_answer(self, future: Future[Any]) -> None:
        if not future.cancelled():
            self._answered_at = time.monotonic()
        self._unanswered.discard(future)
        self._wake()

    def _is_stalled(self) -> bool:
        return bool(self._unanswered) and time.monotonic() > self._answered_at + STALL_SECONDS
