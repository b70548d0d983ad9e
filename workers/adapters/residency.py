"""Decides which adapters a worker's pool holds, and where. It works in integers, and copies nothing."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class Extent(NamedTuple):
    """A range of the pool's bytes."""

    start: int
    end: int


class AdapterResidency:
    """The adapters that have a place in a pool of `size_bytes`. The least recently used ones make room for others."""

    def __init__(self, size_bytes: int) -> None:
        self.extents: dict[str, Extent] = {}  # by digest, least recently used first
        self._size_bytes = size_bytes

    def place(self, sizes: Mapping[str, int], pinned: Collection[str]) -> list[str] | None:
        """Find places for all of a request's adapters, whose `sizes` go by digest. Those in `pinned` are not moved.

        Returns the digests that have a new place and must be copied there. Returns None, and changes nothing, if there
        is no room. With nothing pinned there is always room for adapters that are together no larger than the pool.
        """
        # The request's own adapters move only if they would otherwise cut the free space into useless pieces.
        for fixed in ({*pinned, *sizes}, set(pinned)):
            extents = {
                digest: extent for digest, extent in self.extents.items() if digest in fixed or digest not in sizes
            }
            if len(sizes) > 1 and not fixed:
                extents.clear()
            missing = [digest for digest in sizes if digest not in extents]
            if all(self._add(extents, digest, sizes[digest], fixed | set(sizes)) for digest in missing):
                for digest in sizes:
                    extents[digest] = extents.pop(digest)
                self.extents = extents
                return missing
        return None

    def _add(self, extents: dict[str, Extent], digest: str, size_bytes: int, kept: set[str]) -> bool:
        """Put an adapter in the first gap that opens as others are passed over, and evict only those in its way."""
        staying = dict(extents)
        evictable = (other for other in extents if other not in kept)
        while (start := self._first_gap(staying.values(), size_bytes)) is None:
            oldest = next(evictable, None)
            if oldest is None:
                return False
            del staying[oldest]
        end = start + size_bytes
        for other in [other for other, extent in extents.items() if extent.start < end and start < extent.end]:
            del extents[other]
        extents[digest] = Extent(start, end)
        return True

    def _first_gap(self, taken: Collection[Extent], size_bytes: int) -> int | None:
        start = 0
        for extent in [*sorted(taken), Extent(self._size_bytes, self._size_bytes)]:
            if extent.start - start >= size_bytes:
                return start
            start = extent.end
        return None
