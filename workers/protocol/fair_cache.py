"""A cache in memory that several owners share, without seeing or displacing each other's entries unfairly."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from math import inf
from typing import Generic, NamedTuple, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")


class _Entry(NamedTuple, Generic[ValueT]):
    value: ValueT
    size_bytes: int
    used_at: float


class FairCache(Generic[KeyT, ValueT]):
    """A least-recently-used cache that is bounded in bytes and in age. Any thread may call it.

    An entry is found only by the owner that put it there. When the cache is full, the owner that holds the most loses
    its oldest entries, so nobody can push out an owner that holds less.
    """

    def __init__(self, max_bytes: int, max_idle_seconds: float = inf, clock: Callable[[], float] = time.monotonic):
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._max_idle_seconds = max_idle_seconds
        self._clock = clock
        self._entries: dict[str, OrderedDict[KeyT, _Entry[ValueT]]] = {}  # by owner, least recently used first
        self._owner_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def get(self, owner: str, key: KeyT) -> ValueT | None:
        now = self._clock()
        with self._lock:
            entries = self._entries.get(owner)
            entry = entries.get(key) if entries else None
            if entries is None or entry is None or now - entry.used_at > self._max_idle_seconds:
                return None
            entries[key] = _Entry(entry.value, entry.size_bytes, now)
            entries.move_to_end(key)
            return entry.value

    def put(self, owner: str, key: KeyT, value: ValueT, size_bytes: int) -> None:
        with self._lock:
            self._remove(owner, key)
            self._entries.setdefault(owner, OrderedDict())[key] = _Entry(value, size_bytes, self._clock())
            self._owner_bytes[owner] += size_bytes
            self.size_bytes += size_bytes
            while self.size_bytes > self._max_bytes:
                [(largest_owner, _)] = self._owner_bytes.most_common(1)
                self._remove(largest_owner, next(iter(self._entries[largest_owner])))

    def discard(self, owner: str, key: KeyT) -> None:
        with self._lock:
            self._remove(owner, key)

    def drop_expired(self) -> None:
        """Free the entries that have been idle for too long. `get` passes over them in any case."""
        oldest_allowed = self._clock() - self._max_idle_seconds
        with self._lock:
            for owner, entries in list(self._entries.items()):
                while entries and next(iter(entries.values())).used_at < oldest_allowed:
                    self._remove(owner, next(iter(entries)))

    def _remove(self, owner: str, key: KeyT) -> None:
        entries = self._entries.get(owner)
        if not entries or key not in entries:
            return
        size_bytes = entries.pop(key).size_bytes
        self.size_bytes -= size_bytes
        self._owner_bytes[owner] -= size_bytes
        if not entries:
            del self._entries[owner], self._owner_bytes[owner]
