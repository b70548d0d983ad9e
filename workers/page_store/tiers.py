"""A worker's tiers as one: which of a prompt's pages they have, whether reading those would pay, and reading them.

The methods that say so block, and so never run on the engine's thread.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treadle.kernels.batch import PAGE_TOKENS
from treadle.kernels.page_copier import PageCopier, PageData
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.page_store.disk_store import DiskPageStore
from treadle.workers.page_store.host_store import HostPageStore
from treadle.workers.page_store.store import PageStore

BATCH_BYTES = 16 << 20  # Pages are copied, read and written in batches of about this size.
# Reading is chosen unless it would take this much longer than computing. Below that, the estimates are mostly noise.
READ_GRACE_SECONDS = 0.1
SPEED_MEMORY_SECONDS = 60.0  # After this long with no read, a tier that was too slow is tried again.
_NANOSECONDS_PER_PAGE = 1000


class PagePlace(NamedTuple):
    """One of a sequence's pages in one cache group. In the recurrent group, it is the state at that page's end."""

    group: int
    page_index: int


@dataclass(slots=True)
class StoredPrefix:
    """What the tiers were found to have of one sequence."""

    keys: Sequence[bytes]  # of its pages, as far as they were looked for
    tiers: dict[PagePlace, PageStore] = field(default_factory=dict)  # the fastest that has each page
    on_disk: set[PagePlace] = field(default_factory=set)
    matched_pages: int = 0  # how far the tiers and the pool together have full attention's pages
    resume_pages: int = 0  # the furthest place up to there for which they also have the windows and the state


def entry_key(group: int, page_key: bytes) -> bytes:
    """Return the key under which a tier has one group's page."""
    return bytes([group]) + page_key


def time_of_use(arrived_at: int, page_index: int) -> int:
    """Return a page's `StoreEntry.used_at`. Later pages count as older, since they are useless without the first."""
    return arrived_at - page_index * _NANOSECONDS_PER_PAGE


class Tiers:
    """The stores of one worker, with what it knows of their speed. `prefill_speed` gives tokens a second."""

    def __init__(
        self,
        cache: KvCacheManager,
        copiers: Sequence[PageCopier],
        host: HostPageStore | None,
        disk: DiskPageStore | None,
        prefill_speed: Callable[[], float],
        batch_bytes: int = BATCH_BYTES,
    ) -> None:
        self.cache = cache
        self.copiers = copiers  # for each cache group
        self.host = host
        self.disk = disk
        self.stores: list[PageStore] = [store for store in (host, disk) if store is not None]  # fastest first
        self.read_bytes = 0
        self._prefill_speed = prefill_speed
        self._batch_bytes = batch_bytes
        self._disk_seconds_per_byte = 0.0
        self._disk_measured_at = 0.0

    def batch_pages(self, group: int) -> int:
        return max(1, self._batch_bytes // self.copiers[group].page_bytes)

    def size_bytes(self, places: Collection[PagePlace]) -> int:
        return sum(self.copiers[place.group].page_bytes for place in places)

    def places_to_resume(self, own_pages: int, page_count: int, first_group: int = 0) -> Iterator[PagePlace]:
        """Yield what a sequence that has computed `own_pages` needs, to go on from the end of `page_count` pages.

        A group with no layers needs nothing.
        """
        for group in range(first_group, len(self.copiers)):
            if self.copiers[group].page_bytes:
                indices = self.cache.groups[group].pages_to_resume(own_pages, page_count)
                yield from (PagePlace(group, page_index) for page_index in indices)

    def reading_pays(self, disk_bytes: int, page_count: int) -> bool:
        """Whether reading this much from disk should beat computing this many pages. Host memory always does."""
        if time.monotonic() > self._disk_measured_at + SPEED_MEMORY_SECONDS:
            return True
        compute_seconds = page_count * PAGE_TOKENS / self._prefill_speed()
        return disk_bytes * self._disk_seconds_per_byte <= compute_seconds + READ_GRACE_SECONDS

    def look_up(
        self, keys: Sequence[bytes], arrived_at: int, resume_points: Collection[int] = (), counts_pools: bool = True
    ) -> StoredPrefix:
        """Find how far a sequence with these page keys could be restored, and count what it needs as used. It blocks.

        What lies at its `resume_points`, in tokens, counts as used too. With `counts_pools`, a page in the prefix cache
        need not be in a tier. The engine's thread may evict it meanwhile, so the result is only a plan.
        """
        prefix = StoredPrefix(keys)
        found: dict[PagePlace, bool] = {}

        def has(place: PagePlace) -> bool:
            if place not in found:
                page_key = keys[place.page_index]
                key, used_at = entry_key(place.group, page_key), time_of_use(arrived_at, place.page_index)
                holders = [store for store in self.stores if store.touch(key, used_at)]
                if holders:
                    prefix.tiers[place] = holders[0]
                if self.disk in holders:
                    prefix.on_disk.add(place)
                is_cached = counts_pools and self.cache.groups[place.group].pool.find(page_key) is not None
                found[place] = bool(holders) or is_cached
            return found[place]

        def first_missing(page_count: int) -> PagePlace | None:
            """Of the windows and the state at a place, return what is missing last."""
            places = reversed(list(self.places_to_resume(0, page_count, first_group=1)))
            return next((place for place in places if not has(place)), None)

        page_count = 0
        while page_count < len(keys) and (not self.copiers[0].page_bytes or has(PagePlace(0, page_count))):
            page_count += 1
        prefix.matched_pages = page_count
        for position in resume_points:
            if position // PAGE_TOKENS <= page_count:
                first_missing(position // PAGE_TOKENS)
        while page_count and (missing := first_missing(page_count)):
            page_count = missing.page_index
        prefix.resume_pages = page_count
        return prefix

    def read(self, group: int, page_keys: Sequence[bytes]) -> PageData:
        """Return one group's pages, as far as the first that no tier has whole. It blocks."""
        data = np.empty((len(page_keys), self.copiers[group].page_bytes), np.uint8)
        started_at = time.monotonic()
        page_count = disk_bytes = 0
        for page_key in page_keys:
            key = entry_key(group, page_key)
            page = self.host.read(key) if self.host else None
            if page is None and self.disk:
                page = self.disk.read(key)
                disk_bytes += 0 if page is None else page.size
            if page is None or page.size != data.shape[1]:
                break
            data[page_count] = page
            page_count += 1
        if disk_bytes:
            self._record_disk_speed((time.monotonic() - started_at) / disk_bytes, disk_bytes)
        self.read_bytes += data[:page_count].nbytes
        return data[:page_count]

    def _record_disk_speed(self, seconds_per_byte: float, size_bytes: int) -> None:
        """Update the moving average. A small read mostly measures how long its thread had to wait, and counts less."""
        now = time.monotonic()
        if now > self._disk_measured_at + SPEED_MEMORY_SECONDS:
            self._disk_seconds_per_byte = 0.0
        weight = 0.5 * min(1, size_bytes / BATCH_BYTES)
        self._disk_seconds_per_byte += weight * (seconds_per_byte - self._disk_seconds_per_byte)
        self._disk_measured_at = now
