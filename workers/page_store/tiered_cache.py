"""Joins the tiers to a worker's KV cache. It tracks each slot from its arrival to its release."""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from threading import Timer

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.kv_cache.page_pool import Reuse
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.page_store.restorer import STALL_SECONDS, PageRestorer
from treadle.workers.page_store.saver import PageSaver
from treadle.workers.page_store.slot_commands import SlotCommands
from treadle.workers.page_store.store import PageStore
from treadle.workers.page_store.tiers import PagePlace, StoredPrefix, Tiers, time_of_use
from treadle.workers.protocol.page_store import StoreCommand, StoreReply, StoreStatus

# Most searches find nothing, and end at once. Waiting this long for them spares their prompts a step's delay.
SEARCH_WAIT_SECONDS = 0.002


@dataclass(slots=True)
class _TrackedSlot:
    """The page store's record of a slot's first sequence. A negative prompt is neither saved nor restored."""

    arrived_at: int  # Unix time in nanoseconds
    search: Future[StoredPrefix] | None = None  # until its result has been looked at
    saved: set[tuple[int, bytes]] = field(default_factory=set)  # by group and page key: found on disk, or offered


class TieredCache:
    """The `CacheObserver` of a worker that has a page store. Only the engine's thread calls it.

    Its own threads call `wake` for another step, `advance_soon` for a call of `after_step` without one, and `reply`.
    """

    def __init__(
        self,
        tiers: Tiers,
        wake: Callable[[], None],
        advance_soon: Callable[[], None],
        reply: Callable[[StoreReply], None],
    ) -> None:
        self._tiers = tiers
        self._wake = wake
        self._threads = {
            job: ThreadPoolExecutor(1, f"treadle-store-{job}") for job in ("search", "read", "write", "command")
        }
        self._saver = PageSaver(tiers, self._threads["write"], advance_soon)
        self._restorer = PageRestorer(tiers, self._threads["read"], wake, self._search_after_miss)
        self._commands = SlotCommands(tiers, self._saver, self._threads["command"], reply)
        self._tracked: dict[Slot, _TrackedSlot] = {}
        self._searching: dict[Slot, _TrackedSlot] = {}  # those that have a `search`
        self._stall_timer: Timer | None = None
        tiers.cache.observer = self

    @property
    def status(self) -> StoreStatus:
        tiers = self._tiers
        return StoreStatus(
            restored_tokens=self._restorer.restored_tokens,
            read_bytes=tiers.read_bytes,
            written_bytes=sum(store.written_bytes for store in tiers.stores),
            failed_reads=sum(store.failed_reads for store in tiers.stores),
            failed_writes=sum(store.failed_writes for store in tiers.stores),
            dropped_pages=self._saver.dropped_pages,
            has_folder=tiers.disk is not None,
            ram_bytes=tiers.host.used_bytes if tiers.host else 0,
            disk_bytes=tiers.disk.used_bytes if tiers.disk else 0,
            write_error=tiers.disk.last_write_error if tiers.disk else "",
        )

    def before_step(self, waiting: Collection[Slot], running: Collection[Slot]) -> None:
        """Search for the slots that have arrived or been preempted, and take in what has been read."""
        if arrivals := [slot for slot in waiting if slot.reads_cache and slot not in self._tracked]:
            searches = [self._track(slot) for slot in arrivals]
            wait([search for search in searches if search], SEARCH_WAIT_SECONDS)
        self._advance_restoring(running)

    def after_step(self, running: Collection[Slot], is_idle: bool) -> None:
        """Begin to read for the slots that the step admitted, and to save the pages that it filled."""
        self._advance_restoring(running)
        self._saver.advance(is_idle)
        if self._restorer.has_waiting_slots and not (self._stall_timer and self._stall_timer.is_alive()):
            self._stall_timer = Timer(STALL_SECONDS / 5, self._on_stall_timer)  # A disk that hangs wakes nobody.
            self._stall_timer.daemon = True
            self._stall_timer.start()

    def handle(self, command: StoreCommand) -> None:
        """Begin a command, which gets exactly one reply. `after_step` must follow."""
        if command.action == "flush":
            for slot in self._tracked:
                self._offer_end(slot)
        self._commands.handle(command)

    def close(self) -> None:
        """Drop what has not begun, and wait for any write, which may be reading a device's buffers."""
        self._tiers.cache.observer = None
        for job, thread in self._threads.items():
            thread.shutdown(wait=job == "write", cancel_futures=True)

    # What the cache's manager calls.

    def on_publish(self, slot: Slot, sequence: Sequence, page_indices: range) -> None:
        if not page_indices or sequence is not slot.sequences[0]:
            return
        if slot not in self._tracked:  # It was preempted and admitted again within one step.
            self._tracked[slot] = _TrackedSlot(time.time_ns())
            self._search(slot, page_indices.start)
        self._offer(slot, (PagePlace(0, page_index) for page_index in page_indices), page_indices.stop)
        for position, reuse in sequence.resume_points.items():
            if reuse >= Reuse.LIKELY and position // PAGE_TOKENS - 1 in page_indices:
                self._offer_resume_point(slot, position // PAGE_TOKENS)

    def on_release(self, slot: Slot) -> None:
        self._restorer.forget(slot)
        if tracked := self._tracked.get(slot):
            if tracked.search and not tracked.search.cancel() and tracked.search.done():
                self._take_search(slot, tracked)
            self._offer_end(slot)
            self._saver.hurry()
            self._searching.pop(slot, None)
            del self._tracked[slot]

    # Searching.

    def _track(self, slot: Slot) -> Future[StoredPrefix] | None:
        self._tracked[slot] = _TrackedSlot(time.time_ns())
        return self._search(slot, slot.sequences[0].shareable_pages)

    def _search(self, slot: Slot, max_pages: int) -> Future[StoredPrefix] | None:
        """Look for a slot's first pages. It waits for the result only if the prefix cache lacks some."""
        if not max_pages:
            return None
        sequence = slot.sequences[0]
        tracked = self._searching[slot] = self._tracked[slot]
        sequence.page_key(max_pages - 1)
        tracked.search = self._threads["search"].submit(
            self._tiers.look_up, sequence.page_keys[:max_pages], tracked.arrived_at, list(sequence.resume_points)
        )
        if self._tiers.cache.cached_pages(slot, sequence) < max_pages:
            self._restorer.wait_for(slot, tracked.search)
        return tracked.search

    def _search_after_miss(self, slot: Slot, max_pages: int) -> None:
        """Search again after a page proved missing or damaged. Others may be too, so none counts as saved now."""
        self._tracked[slot].saved.clear()
        self._search(slot, max_pages)

    def _advance_restoring(self, running: Collection[Slot]) -> None:
        for slot, tracked in list(self._searching.items()):
            if tracked.search and tracked.search.done():
                self._take_search(slot, tracked)
        if self._restorer.has_waiting_slots:
            self._restorer.advance(running)

    def _take_search(self, slot: Slot, tracked: _TrackedSlot) -> None:
        """Note what the disk has, and offer it what only the prefix cache has."""
        assert tracked.search
        prefix = tracked.search.result()
        tracked.search = None
        del self._searching[slot]
        tracked.saved.update((place.group, prefix.keys[place.page_index]) for place in prefix.on_disk)
        sequence = slot.sequences[0]
        if prefix.keys != sequence.page_keys[: len(prefix.keys)] or sequence.is_shifted:
            return
        if self._tiers.disk:
            self._offer(slot, (PagePlace(0, index) for index in range(prefix.matched_pages)), prefix.matched_pages)
        if prefix.matched_pages > prefix.resume_pages + 1 and self._tiers.copiers[0].page_bytes:
            sequence.add_resume_point(prefix.matched_pages * PAGE_TOKENS, Reuse.SHARED)  # Prompts branch there.
        self._offer_resume_point(slot, prefix.resume_pages)

    def _on_stall_timer(self) -> None:
        self._stall_timer = None
        self._wake()

    # Offering pages to the saver.

    def _offer_end(self, slot: Slot) -> None:
        """Offer the windows and the state for as far as a slot has come. A GPU may be a page ahead of the host."""
        sequence = slot.sequences[0]
        if len(self._tiers.copiers) > 1 and not sequence.is_shifted:
            page_count = sequence.published_pages
            if not self._offer_resume_point(slot, page_count):
                self._offer_resume_point(slot, page_count - 1)

    def _offer_resume_point(self, slot: Slot, page_count: int) -> bool:
        """Offer the windows and the state at a place, and return whether the pools have all of them."""
        places = list(self._tiers.places_to_resume(0, page_count, first_group=1)) if page_count > 0 else []
        if not all(self._is_cached(slot, place) for place in places):
            return False
        if places:
            self._offer(slot, places, page_count)
            self._saver.hurry()  # Their pools are small, and evict soon.
        return True

    def _is_cached(self, slot: Slot, place: PagePlace) -> bool:
        pool = self._tiers.cache.groups[place.group].pool
        return pool.find(slot.sequences[0].page_key(place.page_index)) is not None

    def _offer(self, slot: Slot, places: Iterable[PagePlace], page_count: int) -> None:
        """Offer pages that serve to resume after `page_count` pages. The disk gets them if reading those would pay."""
        tiers, tracked = self._tiers, self._tracked[slot]
        full_bytes = tiers.copiers[0].page_bytes
        disk: list[PageStore] = []
        if tiers.disk and tiers.reading_pays(page_count * full_bytes, page_count):
            disk.append(tiers.disk)
        for place in places if slot.writes_cache else ():
            stores = [*disk, tiers.host] if place.group and tiers.host else disk
            page_key = slot.sequences[0].page_key(place.page_index)
            is_wanted = (
                stores and tiers.copiers[place.group].page_bytes and (place.group, page_key) not in tracked.saved
            )
            if is_wanted and self._is_cached(slot, place):
                tracked.saved.add((place.group, page_key))
                self._saver.offer(place.group, page_key, time_of_use(tracked.arrived_at, place.page_index), stores)
