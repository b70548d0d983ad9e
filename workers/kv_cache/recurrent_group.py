"""The state slots of the recurrent layers, and the checkpoints among them."""

from treadle.kernels.batch import NO_SLOT, PAGE_TOKENS
from treadle.workers.kv_cache.page_pool import PagePool, Reuse
from treadle.workers.kv_cache.sequences import Chunk, Sequence, Slot

RUNNING_STATE_SLOTS = 2  # what a running sequence holds: its working slot, and its newest checkpoint
MIN_STATE_SLOTS = 2 * (RUNNING_STATE_SLOTS + 1)  # for one request that is guided, and has banned phrases


class RecurrentGroup:
    """A `CacheGroup` of recurrent state, which serves only the exact position at which it was saved.

    A sequence has a working slot, which each step overwrites. A checkpoint is a slot that holds the state at the end of
    a page, under that page's key, and is never written again. So a step that was launched for a request that has since
    ended harms none. Nothing is copied: a step writes the state after any of its rows to any slot.

    A checkpoint is saved at each resume point, and at the last end of a page in each step. A sequence holds on to its
    newest, so that one is there at the end of the reply, after a preemption, and for a rewind.
    """

    def __init__(self, state_slots: int) -> None:
        self.pool = PagePool(state_slots)

    def held(self, sequence: Sequence) -> list[int]:
        states = sequence.states
        return list({states.working, *states.checkpoints.values(), *states.targets.values()} - {NO_SLOT})

    # The prefix cache.

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        page_count = max_pages
        while page_count > sequence.computed_tokens // PAGE_TOKENS and not self.hits(sequence, page_count):
            page_count -= 1
        return page_count

    def pages_to_resume(self, own_pages: int, page_count: int) -> range:
        return range(max(own_pages, page_count - 1), page_count)

    def hits(self, sequence: Sequence, page_count: int) -> list[int]:
        checkpoint = self.pool.find(sequence.page_key(page_count - 1)) if page_count else None
        return [] if checkpoint is None else [checkpoint]

    def count_to_admit(self, sequence: Sequence, page_count: int) -> int:
        return 2 if page_count else 1  # a working slot, and the checkpoint that it starts from

    def resume(self, sequence: Sequence, page_count: int) -> None:
        [checkpoint] = self.hits(sequence, page_count)
        self.pool.share(checkpoint)
        sequence.states.checkpoints[page_count * PAGE_TOKENS] = checkpoint
        sequence.states.current = checkpoint

    def refresh(self, sequence: Sequence, position: int, reuse: Reuse) -> None:
        for checkpoint in self.hits(sequence, position // PAGE_TOKENS):
            self.pool.share(checkpoint)
            self.pool.release([checkpoint], reuse)

    def publish(self, sequence: Sequence, page_index: int) -> None:
        checkpoint = sequence.states.checkpoints.get((page_index + 1) * PAGE_TOKENS)
        if checkpoint is not None:
            self.pool.publish(checkpoint, sequence.page_key(page_index))

    # A step.

    def trim(self, slot: Slot, sequence: Sequence) -> None:
        kept_count = 2 if slot.may_rewind else 1  # A banned phrase may have begun before the newest.
        self._release_checkpoints(sequence, list(sequence.states.checkpoints)[:-kept_count], Reuse.UNLIKELY)

    def count_missing(self, sequence: Sequence) -> int:
        return 1 if sequence.states.working == NO_SLOT else 0

    def grow(self, slot: Slot, sequence: Sequence) -> None:
        if sequence.states.working == NO_SLOT:
            sequence.states.working = self.pool.allocate(slot.tenant)

    def choose_targets(self, chunk: Chunk) -> None:
        """Choose where a chunk's states go: the last to the working slot, and checkpoints to what the pool can give."""
        sequence = chunk.sequence
        start = sequence.computed_tokens
        end = start + chunk.token_count
        targets = sequence.states.targets = {}
        if chunk.token_count > 1 and (chunk.slot.writes_cache or chunk.slot.may_rewind):
            for position in sorted({*sequence.resume_points, end // PAGE_TOKENS * PAGE_TOKENS}):
                if start < position < end and self.pool.available_pages:
                    targets[position] = self.pool.allocate(chunk.slot.tenant)
        targets[end] = sequence.states.working

    def count_draft_room(self, sequence: Sequence) -> int:
        """Return how many draft tokens could have a slot: those that have one, and one for each that is available."""
        return sum(position > len(sequence.tokens) for position in sequence.states.targets) + self.pool.available_pages

    def choose_draft_targets(self, slot: Slot, sequence: Sequence, draft_tokens: int) -> None:
        """Give the state after each draft token a slot of its own, since any of them may be the last one accepted."""
        targets = sequence.states.targets
        end = len(sequence.tokens) + draft_tokens
        self.pool.release([targets.pop(position) for position in list(targets) if position > end])
        for position in range(len(sequence.tokens) + 1, end + 1):
            if position not in targets:
                targets[position] = self.pool.allocate(slot.tenant)

    def commit(self, sequence: Sequence) -> None:
        """Take over the states that a step writes, as far as `computed_tokens`."""
        states = sequence.states
        for position in [position for position in states.targets if position <= sequence.computed_tokens]:
            states.current = states.targets.pop(position)
            if position % PAGE_TOKENS == 0:
                states.checkpoints[position] = states.current
                if states.working == states.current:
                    states.working = NO_SLOT
            elif states.working != states.current:  # after a draft token
                self._release_working(sequence)
                states.working = states.current

    def release_draft(self, sequence: Sequence) -> None:
        states = sequence.states
        self.pool.release([target for target in states.targets.values() if target != states.working])
        states.targets = {}

    # Going back.

    def rewind_position(self, sequence: Sequence, position: int) -> int:
        return max((saved for saved in sequence.states.checkpoints if saved <= position), default=0)

    def truncate(self, sequence: Sequence, position: int) -> None:
        states = sequence.states
        self.release_draft(sequence)
        self._release_working(sequence)
        self._release_checkpoints(sequence, [saved for saved in states.checkpoints if saved > position], Reuse.POSSIBLE)
        states.current = states.checkpoints[position] if position else NO_SLOT

    def _release_working(self, sequence: Sequence) -> None:
        if sequence.states.working != NO_SLOT:
            self.pool.release([sequence.states.working])
            sequence.states.working = NO_SLOT

    def _release_checkpoints(self, sequence: Sequence, positions: list[int], least_reuse: Reuse) -> None:
        for position in positions:
            reuse = max(least_reuse, sequence.resume_points.get(position, least_reuse))
            self.pool.release([sequence.states.checkpoints.pop(position)], reuse)
