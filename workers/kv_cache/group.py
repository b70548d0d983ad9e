"""What the manager asks of the group for each kind of state. paged_group.py and recurrent_group.py implement it."""

from typing import Protocol

from treadle.workers.kv_cache.page_pool import PagePool, Reuse
from treadle.workers.kv_cache.sequences import Sequence, Slot


class CacheGroup(Protocol):
    """The cache of all the layers that keep one kind of state. A page here is one of `pool`: K and V, or a state.

    A `page_count` is a place in a sequence: the end of that many of its full pages.
    """

    pool: PagePool

    def held(self, sequence: Sequence) -> list[int]:
        """Return the pages that the sequence holds."""

    # The prefix cache.

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        """Return the furthest place, up to `max_pages`, at which this group could resume the sequence."""

    def pages_to_resume(self, own_pages: int, page_count: int) -> range:
        """Return the pages under whose keys it has what a sequence needs at this place, beyond its `own_pages`."""

    def hits(self, sequence: Sequence, page_count: int) -> list[int]:
        """Return the cached pages that `resume` would take."""

    def count_to_admit(self, sequence: Sequence, page_count: int) -> int:
        """Return how many pages a waiting sequence would hold if it started at this place, its hits included."""

    def resume(self, sequence: Sequence, page_count: int) -> None:
        """Take from the prefix cache what the sequence needs, to go on from a place that `longest_hit` allows."""

    def refresh(self, sequence: Sequence, position: int, reuse: Reuse) -> None:
        """Count as just used what the prefix cache has for resuming at `position`, which the sequence has skipped."""

    def publish(self, sequence: Sequence, page_index: int) -> None:
        """Enter in the prefix cache what the sequence holds for one of its full pages."""

    # A step.

    def trim(self, slot: Slot, sequence: Sequence) -> None:
        """Release what the sequence has left behind."""

    def count_missing(self, sequence: Sequence) -> int:
        """Return how many more pages a running sequence needs, to compute up to `PAGE_TOKENS` of its tokens."""

    def grow(self, slot: Slot, sequence: Sequence) -> None:
        """Allocate the pages that `count_missing` counts."""

    def release_draft(self, sequence: Sequence) -> None:
        """Release what only rejected draft tokens would have needed."""

    # Going back.

    def rewind_position(self, sequence: Sequence, position: int) -> int:
        """Return the furthest position, up to `position`, from which it can go on with what the sequence holds."""

    def truncate(self, sequence: Sequence, position: int) -> None:
        """Release what the sequence holds for the tokens from `position` on, which `rewind_position` allows."""
