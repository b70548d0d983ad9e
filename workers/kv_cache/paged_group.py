"""The pages of the attention layers that have one length of window, or none."""

from array import array

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.kv_cache.context_shift import KvMove, ShiftRule
from treadle.workers.kv_cache.page_pool import PagePool, Reuse
from treadle.workers.kv_cache.sequences import PageTable, Sequence, Slot

# A window keeps this many pages more than it needs, so that a rewind or a later request can start a little earlier.
SLACK_PAGES = 2


def running_window_pages(window_tokens: int) -> int:
    """Return the most pages that a running sequence must hold under a window. It takes more only if they are spare."""
    return pages_for(window_tokens) + SLACK_PAGES + 2  # The page that is being filled, and the next.


class PagedGroup:
    """A `CacheGroup` of K and V, whose layers see the last `window_tokens` positions. With 0 they see all.

    Under full attention a sequence holds pages for all of its tokens from the start. Under a window it takes them a
    chunk at a time, and gives back those that fall behind. These stay in the prefix cache until they are evicted, and
    the ones just before a resume point stay longest.
    """

    def __init__(self, index: int, pages: int, window_tokens: int = 0) -> None:
        self.pool = PagePool(pages)
        self.index = index  # of its table, in `Sequence.tables`
        self._window_tokens = window_tokens

    def held(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.index]
        return table.pages[table.first_page :].tolist()

    def count_most_held(self, token_count: int) -> int:
        """Return the most pages that a sequence must hold under a window, on its way to this many tokens."""
        return min(pages_for(token_count), running_window_pages(self._window_tokens))

    # The prefix cache.

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        own_pages = sequence.computed_tokens // PAGE_TOKENS
        page_count = max_pages
        page_index = max_pages - 1
        while page_index >= max(own_pages, self._first_page_seen(page_count * PAGE_TOKENS)):
            if self.pool.find(sequence.page_key(page_index)) is None:
                page_count = page_index
            page_index -= 1
        return page_count

    def pages_to_resume(self, own_pages: int, page_count: int) -> range:
        return range(max(own_pages, self._first_page_seen(page_count * PAGE_TOKENS)), page_count)

    def hits(self, sequence: Sequence, page_count: int) -> list[int]:
        return self._find(sequence, self.pages_to_resume(sequence.computed_tokens // PAGE_TOKENS, page_count))

    def count_to_admit(self, sequence: Sequence, page_count: int) -> int:
        first_page = self._first_page_seen(page_count * PAGE_TOKENS)
        return self._table_length(sequence, first_page) - first_page

    def resume(self, sequence: Sequence, page_count: int) -> None:
        hits = self.hits(sequence, page_count)
        for page in hits:
            self.pool.share(page)
        first_hit = page_count - len(hits)
        if first_hit > sequence.computed_tokens // PAGE_TOKENS:
            self._give_back_before(sequence, first_hit)
        pages = sequence.tables[self.index].pages
        self.pool.release(pages[first_hit:page_count])
        pages[first_hit:page_count] = array("i", hits)

    def refresh(self, sequence: Sequence, position: int, reuse: Reuse) -> None:
        if self._window_tokens:
            pages = self._find(sequence, range(self._first_page_seen(position), position // PAGE_TOKENS))
            for page in pages:
                self.pool.share(page)
            self.pool.release(pages, reuse)

    def publish(self, sequence: Sequence, page_index: int) -> None:
        table = sequence.tables[self.index]
        if page_index >= table.first_page:
            self.pool.publish(table.pages[page_index], sequence.page_key(page_index))

    # A step.

    def trim(self, slot: Slot, sequence: Sequence) -> None:
        if self._window_tokens:
            earliest_position = (sequence.computed_tokens // PAGE_TOKENS - SLACK_PAGES) * PAGE_TOKENS
            self._give_back_before(sequence, self._first_page_seen(earliest_position))

    def count_missing(self, sequence: Sequence) -> int:
        table = sequence.tables[self.index]
        return max(0, self._table_length(sequence, table.first_page) - len(table.pages))

    def grow(self, slot: Slot, sequence: Sequence) -> None:
        self._allocate(slot, sequence, self.count_missing(sequence))

    def count_missing_until(self, sequence: Sequence, end_tokens: int) -> int:
        """Return how many more pages the sequence needs, to be computed as far as `end_tokens`."""
        return max(0, pages_for(end_tokens) - len(sequence.tables[self.index].pages))

    def grow_until(self, slot: Slot, sequence: Sequence, end_tokens: int) -> None:
        """Allocate the pages that `count_missing_until` counts."""
        self._allocate(slot, sequence, self.count_missing_until(sequence, end_tokens))

    def count_draft_room(self, sequence: Sequence) -> int:
        """Return how many tokens could follow a decoding sequence's own, in its pages and in the available ones."""
        return (len(sequence.tables[self.index].pages) + self.pool.available_pages) * PAGE_TOKENS - len(sequence.tokens)

    def resize_for_draft(self, slot: Slot, sequence: Sequence, draft_tokens: int) -> None:
        """Give a decoding sequence just the pages that it needs with a draft of this length."""
        end_tokens = len(sequence.tokens) + draft_tokens
        self._release_from(sequence, pages_for(end_tokens))
        self.grow_until(slot, sequence, end_tokens)

    def release_draft(self, sequence: Sequence) -> None:
        self._release_from(sequence, pages_for(len(sequence.tokens)))

    # Going back.

    def rewind_position(self, sequence: Sequence, position: int) -> int:
        """Never return a position within a full page: that may be shared, so it is given up and not written again."""
        if position // PAGE_TOKENS < sequence.computed_tokens // PAGE_TOKENS:
            position = position // PAGE_TOKENS * PAGE_TOKENS
        has_window = sequence.tables[self.index].first_position <= self._first_position_seen(position)
        return position if has_window else 0

    def truncate(self, sequence: Sequence, position: int) -> None:
        self._release_from(sequence, pages_for(position))
        if not position:
            sequence.tables[self.index] = PageTable()

    def can_shift(self, sequence: Sequence, rule: ShiftRule) -> bool:
        """Whether the K and V that will be seen after a shift are still there, and the pool has pages to move to."""
        first_position = self._first_position_after(sequence, rule)
        if first_position > self._first_position_seen(sequence.computed_tokens - rule.discard_tokens):
            return False
        return len(self._entries_to_replace(sequence, rule)) <= self.pool.available_pages

    def shift(self, slot: Slot, sequence: Sequence, rule: ShiftRule) -> KvMove:
        """Give the sequence its page table for after a shift, and return the move that fills those pages."""
        old_table = sequence.tables[self.index]
        written = self._entries_to_write(sequence, rule)
        new_table = PageTable(old_table.pages[: written.stop], self._first_position_after(sequence, rule))
        for page_index in self._entries_to_replace(sequence, rule):
            new_table.pages[page_index] = self.pool.allocate(slot.tenant)
        for page_index in written:
            self.pool.unpublish(new_table.pages[page_index])
        kept_pages = set(new_table.pages[new_table.first_page :])
        self.pool.release([page for page in self.held(sequence) if page not in kept_pages])
        sequence.tables[self.index] = new_table

        # The first page may be replaced, so the kept tokens in it are copied too.
        first_target = max(written.start * PAGE_TOKENS, new_table.first_position)
        first_moved = max(first_target, rule.keep_tokens) + rule.discard_tokens
        sources = [*range(first_target, rule.keep_tokens), *range(first_moved, sequence.computed_tokens)]
        return KvMove(old_table.pages, new_table.pages, first_target, sources, self.index)

    def _first_position_after(self, sequence: Sequence, rule: ShiftRule) -> int:
        """Return the table's `first_position` after a shift."""
        first_position = sequence.tables[self.index].first_position
        if first_position < rule.keep_tokens:
            return first_position
        return max(rule.keep_tokens, first_position - rule.discard_tokens)

    def _entries_to_write(self, sequence: Sequence, rule: ShiftRule) -> range:
        first_position = max(rule.keep_tokens, self._first_position_after(sequence, rule))
        return range(first_position // PAGE_TOKENS, pages_for(sequence.computed_tokens - rule.discard_tokens))

    def _entries_to_replace(self, sequence: Sequence, rule: ShiftRule) -> list[int]:
        """Return the entries to be written whose pages were given back, or are shared with another sequence."""
        table = sequence.tables[self.index]
        return [
            page_index
            for page_index in self._entries_to_write(sequence, rule)
            if page_index < table.first_page or self.pool.ref_count(table.pages[page_index]) > 1
        ]

    def _first_position_seen(self, position: int) -> int:
        """Return the first position that the token at `position` attends to."""
        return max(0, position - self._window_tokens + 1) if self._window_tokens else 0

    def _first_page_seen(self, position: int) -> int:
        return self._first_position_seen(position) // PAGE_TOKENS

    def _table_length(self, sequence: Sequence, first_page: int) -> int:
        """Return how far a running sequence's table must reach, if it holds nothing before `first_page`.

        Under a window, a long prompt takes from the start all that it will ever have to hold. Or else many would be
        admitted only to preempt each other.
        """
        all_pages = pages_for(len(sequence.tokens))
        if not self._window_tokens:
            return all_pages
        return min(all_pages, first_page + running_window_pages(self._window_tokens))

    def _find(self, sequence: Sequence, page_indices: range) -> list[int]:
        """Return those of the sequence's pages that are in the prefix cache."""
        found = (self.pool.find(sequence.page_key(page_index)) for page_index in page_indices)
        return [page for page in found if page is not None]

    def _allocate(self, slot: Slot, sequence: Sequence, page_count: int) -> None:
        sequence.tables[self.index].pages.extend([self.pool.allocate(slot.tenant) for _ in range(page_count)])

    def _give_back_before(self, sequence: Sequence, end_page: int) -> None:
        """Release the pages before entry `end_page`, which may lie beyond the table's end."""
        table = sequence.tables[self.index]
        first_page = table.first_page
        if end_page > first_page:
            self._release(sequence, range(first_page, min(end_page, len(table.pages))), Reuse.UNLIKELY)
            table.pages[first_page:end_page] = array("i", [0]) * (end_page - first_page)
            table.first_position = end_page * PAGE_TOKENS

    def _release_from(self, sequence: Sequence, first_page: int) -> None:
        table = sequence.tables[self.index]
        self._release(sequence, range(max(first_page, table.first_page), len(table.pages)), Reuse.POSSIBLE)
        del table.pages[first_page:]

    def _release(self, sequence: Sequence, page_indices: range, least_reuse: Reuse) -> None:
        """Release some entries' pages. A window's page is as likely to be used again as the points that see it."""
        pages = sequence.tables[self.index].pages
        if not self._window_tokens:
            self.pool.release(pages[page_indices.start : page_indices.stop])
            return
        windows = [
            (range(self._first_page_seen(position), position // PAGE_TOKENS), reuse)
            for position, reuse in sequence.resume_points.items()
        ]
        for page_index in page_indices:
            reuse = max([least_reuse, *(reuse for window, reuse in windows if page_index in window)])
            self.pool.release([pages[page_index]], reuse)
