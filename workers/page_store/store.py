"""The interface of one tier. host_store.py and disk_store.py implement it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # one dimension, contiguous
Name = TypeVar("Name")

KEPT_SHARE = 0.9  # A full store evicts down to this share of its limit, since finding the oldest entries takes a sort.


class StoreEntry(NamedTuple):
    key: bytes
    used_at: int  # Unix time in nanoseconds. The entries with the earliest are evicted first
    data: Bytes


class PageStore(Protocol):
    """Entries by key, within a limit on their size. A key always has the same data, so nothing is ever updated.

    Any thread may call it. It is a cache: whatever goes wrong, it raises nothing, and loses the entry.
    """

    used_bytes: int  # as of its last write
    written_bytes: int
    failed_reads: int  # of entries that were there, but damaged or unreadable
    failed_writes: int

    def touch(self, key: bytes, used_at: int) -> bool:
        """Return whether it seems to have an entry, and count that as used at this time."""

    def read(self, key: bytes) -> Bytes | None:
        """Return exactly what was written, or None."""

    def write(self, entries: Sequence[StoreEntry]) -> None:
        """Add the entries that it lacks."""

    def erase(self, key: bytes) -> None:
        """Remove an entry, if it is there."""


def choose_evictions(entries: Iterable[tuple[int, int, Name]], excess_bytes: float) -> Iterator[tuple[int, Name]]:
    """From each entry's time of use, size and name, yield the size and name of the oldest, until that is enough."""
    for _, size_bytes, name in sorted(entries) if excess_bytes > 0 else ():
        yield size_bytes, name
        excess_bytes -= size_bytes
        if excess_bytes <= 0:
            return
