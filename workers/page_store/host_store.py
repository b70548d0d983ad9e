"""The tier in host memory, for pages that a GPU's pool evicts."""

from collections.abc import Sequence
from threading import Lock

from treadle.workers.page_store.store import KEPT_SHARE, Bytes, StoreEntry, choose_evictions


class HostPageStore:
    """A `PageStore` that belongs to one worker, and goes with it."""

    failed_reads = 0
    failed_writes = 0

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.written_bytes = 0
        self._entries: dict[bytes, StoreEntry] = {}
        self._changing = Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def touch(self, key: bytes, used_at: int) -> bool:
        with self._changing:
            if entry := self._entries.get(key):
                self._entries[key] = entry._replace(used_at=used_at)
        return entry is not None

    def read(self, key: bytes) -> Bytes | None:
        entry = self._entries.get(key)
        return entry.data if entry else None

    def write(self, entries: Sequence[StoreEntry]) -> None:
        for entry in entries:
            size_bytes = entry.data.nbytes
            if entry.key in self or size_bytes > self.limit_bytes:
                continue
            own = entry._replace(data=entry.data.copy())  # A view would keep its whole batch in memory.
            with self._changing:
                if self.used_bytes + size_bytes > self.limit_bytes:
                    self._evict(self.used_bytes + size_bytes - KEPT_SHARE * self.limit_bytes)
                self._entries[entry.key] = own
                self.used_bytes += size_bytes
            self.written_bytes += size_bytes

    def erase(self, key: bytes) -> None:
        with self._changing:
            if entry := self._entries.pop(key, None):
                self.used_bytes -= entry.data.nbytes

    def _evict(self, excess_bytes: float) -> None:
        entries = ((entry.used_at, entry.data.nbytes, entry.key) for entry in self._entries.values())
        for size_bytes, key in choose_evictions(entries, excess_bytes):
            del self._entries[key]
            self.used_bytes -= size_bytes
