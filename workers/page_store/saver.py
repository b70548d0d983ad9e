"""Chooses the pages to save, copies them out of the pools between steps, and has another thread write them.

A page goes to disk soon after it is computed, since a worker may die at any time. It goes to host memory only as it
nears eviction, so that this tier adds to the pool and does not repeat it.

No page is held for its turn: one that is evicted first is dropped. So a slow disk never slows a step.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from treadle.kernels.page_copier import PageData
from treadle.workers.page_store.store import PageStore, StoreEntry
from treadle.workers.page_store.tiers import Tiers, entry_key

SAVE_INTERVAL_SECONDS = 0.25  # Under load, pages gather for this long, since each batch has a fixed cost.
MAX_SCAN_SHARE = 0.01  # of a busy engine's time, for finding the pages that near eviction
MAX_UNWRITTEN_BATCHES = 4  # that have been copied out, and wait in memory
MAX_UNSAVED_PAGES = 1 << 18  # If a disk hangs, the list of them must not grow for ever.


class _Unsaved(NamedTuple):
    """A page that is queued to be written to `stores`."""

    number: int  # in the order of the offers
    used_at: int
    stores: frozenset[PageStore]


class PageSaver:
    """The queue of unsaved pages. `advance_soon` is called on another thread when `advance` has more to do."""

    def __init__(self, tiers: Tiers, writer: Executor, advance_soon: Callable[[], None]) -> None:
        self.dropped_pages = 0
        self._tiers = tiers
        self._writer = writer  # one thread, so that writes end in order
        self._advance_soon = advance_soon
        self._unsaved: OrderedDict[tuple[int, bytes], _Unsaved] = OrderedDict()  # by group and page key
        self._offers = 0
        self._writes: deque[Future[None]] = deque()
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()  # each after that many offers
        self._due_at = 0.0
        self._is_idle = True
        self._pool_state = (0, 0)  # as `_offer_next_evictions` last saw it
        self._scan_due_at = 0.0

    def offer(self, group: int, page_key: bytes, used_at: int, stores: Iterable[PageStore]) -> None:
        """Queue a page that is in the prefix cache."""
        if earlier := self._unsaved.get((group, page_key)):
            self._unsaved[group, page_key] = earlier._replace(stores=earlier.stores.union(stores))
        elif len(self._unsaved) < MAX_UNSAVED_PAGES:
            self._unsaved[group, page_key] = _Unsaved(self._offers, used_at, frozenset(stores))
            self._offers += 1
        else:
            self.dropped_pages += 1

    def hurry(self) -> None:
        """Make the next `advance` copy what has gathered."""
        self._due_at = 0.0

    def call_when_saved(self, callback: Callable[[], object]) -> None:
        """Have `callback` called on the writer's thread, once all that was offered so far is written or dropped."""
        self._waiters.append((self._offers, callback))
        self.hurry()

    def advance(self, is_idle: bool) -> None:
        """Copy out as many pages as the writer has room for, if it is time. Call it between steps."""
        self._is_idle = is_idle
        if not is_idle and time.monotonic() < self._due_at:
            return
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()  # A store raises nothing, so this is a device's fault.
        self._offer_next_evictions()
        while self._unsaved and len(self._writes) < MAX_UNWRITTEN_BATCHES:
            self._copy_batch()
        oldest_number = next(iter(self._unsaved.values())).number if self._unsaved else self._offers
        while self._waiters and self._waiters[0][0] <= oldest_number:
            self._writer.submit(self._waiters.popleft()[1])
        self._due_at = 0.0 if self._unsaved else time.monotonic() + SAVE_INTERVAL_SECONDS

    def _offer_next_evictions(self) -> None:
        """Keep in host memory the pages that the pool will evict next: enough for half of that tier."""
        host, pool = self._tiers.host, self._tiers.cache.pool
        page_bytes = self._tiers.copiers[0].page_bytes
        pool_state = pool.releases, pool.available_pages
        if host is None or not page_bytes or pool_state == self._pool_state:
            return
        started_at = time.monotonic()
        if started_at < self._scan_due_at and not self._is_idle:
            return
        self._pool_state = pool_state
        for page_key in pool.next_evictions(host.limit_bytes // page_bytes // 2):
            if entry_key(0, page_key) not in host:
                self.offer(0, page_key, time.time_ns(), [host])
        self._scan_due_at = started_at + (time.monotonic() - started_at) / MAX_SCAN_SHARE

    def _copy_batch(self) -> None:
        """Take the oldest offers, as far as they are of one group, and hand their pages to the writer."""
        group, _ = next(iter(self._unsaved))
        pool = self._tiers.cache.groups[group].pool
        pages: list[int] = []
        offers: list[tuple[bytes, _Unsaved]] = []
        while self._unsaved and next(iter(self._unsaved))[0] == group and len(pages) < self._tiers.batch_pages(group):
            (_, page_key), unsaved = self._unsaved.popitem(last=False)
            page = pool.find(page_key)
            if page is None:
                self.dropped_pages += 1
            else:
                pages.append(page)
                offers.append((entry_key(group, page_key), unsaved))
        if pages:
            write = self._writer.submit(self._write, self._tiers.copiers[group].read(pages), offers)
            write.add_done_callback(self._after_write)
            self._writes.append(write)

    def _write(self, wait_for_pages: Callable[[], PageData], offers: list[tuple[bytes, _Unsaved]]) -> None:
        rows = list(zip(offers, wait_for_pages(), strict=True))
        for store in self._tiers.stores:
            store.write([StoreEntry(key, offer.used_at, data) for (key, offer), data in rows if store in offer.stores])

    def _after_write(self, _: Future[None]) -> None:
        """Without steps, nothing else would take the next batch, or report the counters."""
        if self._is_idle:
            self._advance_soon()
