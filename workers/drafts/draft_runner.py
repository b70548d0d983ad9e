"""Runs the passes of a draft model or an MTP head, and keeps track of what its cache holds.

Its K and V lie under the same page numbers as the model's own, so it allocates nothing. But it computes a sequence
only when drafts are wanted for it, and must then first catch up with the tokens that it has missed.

A draft model's row at position p takes token p. An MTP head's takes token p + 1, with the model's hidden state at p.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.kernels.batch import NO_SLOT, PAGE_TOKENS, pages_for
from treadle.workers.kv_cache.sequences import PageTable, Slot
from treadle.workers.models.sizes import DRAFT_STATE_SLOTS
from treadle.workers.models.transformer import Transformer


@dataclass(slots=True)
class _Progress:
    """How far one sequence has been computed."""

    table: PageTable  # A preemption gives the sequence another table, and a rewind changes its slot's count.
    rewound_tokens: int
    state_slot: int  # has the recurrent state after `computed_rows`. The next slot has the one after `draft_tokens`
    computed_rows: int = 0  # from the sequence's own tokens
    keyed_pages: int = 0
    draft_tokens: list[int] = field(default_factory=list)  # those that were computed after `computed_rows`

    def is_valid_for(self, slot: Slot) -> bool:
        return self.table is slot.sequences[0].tables[0] and self.rewound_tokens == slot.rewound_tokens


class _Rows(NamedTuple):
    """One sequence's part of a pass."""

    progress: _Progress
    tokens: list[int]
    position: int
    wants_logits: bool
    source_slot: int
    target_slot: int

    @property
    def written_pages(self) -> "array[int]":
        return self.progress.table.pages[self.position // PAGE_TOKENS : pages_for(self.position + len(self.tokens))]


class DraftRunner:
    """Feeds `model` the sequences of running slots. Before a pass, the host must have seen all their tokens."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        spec = model.spec
        self._first_token = 1 if spec.is_mtp_head else 0  # the index of the token that the row at position 0 takes
        # An MTP head's draft rows had guessed hidden states, and a recurrent state cannot go back to the last good row.
        self._keeps_accepted_rows = not (spec.is_mtp_head or spec.is_recurrent)
        self._progress: dict[Slot, _Progress] = {}
        self._page_keys: dict[int, bytes] = {}  # for each page that is wholly computed, its key in the prefix cache

    def missing_rows(self, slot: Slot) -> int:
        """Return how many rows `catch_up` must compute to get the slot's next logits. It must be called first."""
        tokens = slot.sequences[0].tokens
        needed_rows = len(tokens) - self._first_token
        progress = self._progress.get(slot)
        if progress is None or not progress.is_valid_for(slot) or progress.computed_rows >= needed_rows:
            progress = self._start(slot)
        if self._keeps_accepted_rows:
            for token in progress.draft_tokens:
                if progress.computed_rows + 1 >= needed_rows or token != tokens[progress.computed_rows]:
                    break
                progress.computed_rows += 1
        progress.draft_tokens = []
        self._skip_computed_pages(slot, needed_rows)
        return needed_rows - progress.computed_rows

    def catch_up(self, slots: list[Slot]) -> list[Slot]:
        """Compute as much of what the slots miss as one pass holds. Return those that got logits, in order.

        Of slots that would write the same shared page, the first does, and the others wait for a later call.
        """
        spare_rows = self.model.batch.rows.capacity - len(slots)
        claimed_pages: set[int] = set()
        parts = {}
        for slot in slots:
            progress = self._progress[slot]
            missing = slot.sequences[0].tokens[progress.computed_rows + self._first_token :]
            tokens = missing[: 1 + spare_rows]
            source_slot = progress.state_slot if progress.computed_rows else NO_SLOT
            is_last = len(tokens) == len(missing)
            part = _Rows(progress, tokens, progress.computed_rows, is_last, source_slot, progress.state_slot)
            if claimed_pages.isdisjoint(part.written_pages):
                claimed_pages.update(part.written_pages)
                spare_rows -= len(tokens) - 1
                progress.computed_rows += len(tokens)
                parts[slot] = part
        self._run(list(parts.values()))
        for slot in parts:
            self._note_keys(slot)
        return [slot for slot, part in parts.items() if part.wants_logits]

    def extend(self, new_tokens: dict[Slot, int]) -> None:
        """Compute one more draft token of each slot, whose page is reserved. Each gets a row of logits, in order."""
        parts = []
        for slot, token in new_tokens.items():
            progress = self._progress[slot]
            position = progress.computed_rows + len(progress.draft_tokens)
            draft_slot = progress.state_slot + 1
            source_slot = draft_slot if progress.draft_tokens else progress.state_slot
            parts.append(_Rows(progress, [token], position, True, source_slot, draft_slot))
            progress.draft_tokens.append(token)
        self._run(parts)

    def forget(self, slot: Slot) -> None:
        self._progress.pop(slot, None)

    def _start(self, slot: Slot) -> _Progress:
        self.forget(slot)
        self._progress = {other: progress for other, progress in self._progress.items() if progress.is_valid_for(other)}
        taken_slots = {progress.state_slot for progress in self._progress.values()}
        state_slot = min(set(range(0, self.model.sizes.state_slots, DRAFT_STATE_SLOTS)) - taken_slots)
        progress = self._progress[slot] = _Progress(slot.sequences[0].tables[0], slot.rewound_tokens, state_slot)
        return progress

    def _skip_computed_pages(self, slot: Slot, needed_rows: int) -> None:
        """Move a sequence on past the pages that were computed for the same tokens, in this request or another."""
        sequence, progress = slot.sequences[0], self._progress[slot]
        if not slot.reads_cache or sequence.is_shifted or self.model.spec.is_recurrent:
            return
        max_pages = (needed_rows - 1 - sequence.unseen_tokens) // PAGE_TOKENS
        for index in range(progress.computed_rows // PAGE_TOKENS, max_pages):
            if self._page_keys.get(progress.table.pages[index]) != sequence.page_key(index):
                break
            progress.computed_rows = (index + 1) * PAGE_TOKENS

    def _note_keys(self, slot: Slot) -> None:
        """Note which tokens the newly completed pages were computed for."""
        progress = self._progress[slot]
        sequence = slot.sequences[0]
        full_pages = min(progress.computed_rows, sequence.computed_tokens) // PAGE_TOKENS
        if slot.writes_cache and not sequence.is_shifted:
            for index in range(progress.keyed_pages, full_pages):
                self._page_keys[progress.table.pages[index]] = sequence.page_key(index)
        progress.keyed_pages = full_pages

    def _run(self, parts: list[_Rows]) -> None:
        batch = self.model.batch
        tables = [part.progress.table.pages for part in parts]
        batch.fill(
            [token for part in parts for token in part.tokens],
            [len(part.tokens) for part in parts],
            [part.position for part in parts],
            [1 if part.wants_logits else 0 for part in parts],
            [tables] * len(batch.page_tables),
        )
        tokens = batch.tokens[: batch.rows.count]
        tokens[tokens >= self.model.spec.vocab_size] = 0  # The model's vocabulary may be a little larger.
        if self.model.spec.is_recurrent:
            batch.source_slots[: len(parts)] = [part.source_slot for part in parts]
            batch.target_slots[batch.query_starts[1 : len(parts) + 1] - 1] = [part.target_slot for part in parts]
        for part in parts:
            for page in part.written_pages:
                self._page_keys.pop(page, None)
        self.model.forward()
