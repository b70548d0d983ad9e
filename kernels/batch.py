"""The inputs of one forward pass: a step's tokens, their positions, their pages and their state slots."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.kernels.rope import MROPE_AXES
from treadle.kernels.tensors import Ints, RowCount

PAGE_TOKENS = 16
NO_SLOT = -1  # As a state slot to start from, it means a state of zeros. As one to write to, it means none.

# A sequence's pages: a table for each cache group, [groups, pages], or one table [pages] that all groups have alike.
PageTables = Sequence[int] | Sequence[Sequence[int]] | Ints


def pages_for(tokens: int) -> int:
    """How many pages of the KV cache hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class BatchCopy(NamedTuple):
    """What a `ForwardBatch` held, without the entries of its page tables that were not in use."""

    arrays: Ints  # all but the page tables
    page_tables: Ints


class ForwardBatch:
    """One step's tokens from all of its sequences, with a row for each token.

    Its arrays stay in place from step to step, so that a recorded forward pass finds them again. They are all views
    of `data`, which a device can take in one copy.

    Each cache group has its own pool of pages, and so its own page tables. In a group with a window, the entry for a
    page that lies wholly behind the window of a sequence's first row is never followed, and may hold anything.

    Recurrent layers keep their state in numbered state slots. A sequence starts from the state in its source slot, and
    the state after a row is written to that row's target slot. A sequence may write to its own source. But no slot may
    be the target of two rows, or both one sequence's target and another's source.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_pages: int, max_outputs: int, groups: int = 1) -> None:
        sizes = {
            "num_rows": 1,
            "num_sequences": 1,
            "num_outputs": 1,
            "tokens": max_tokens,
            "positions": max_tokens,
            "sequence_indices": max_tokens,
            "mrope_positions": MROPE_AXES * max_tokens,
            "span_ends": max_tokens,
            "token_types": max_tokens,
            "target_slots": max_tokens,
            "source_slots": max_sequences,
            "output_rows": max_outputs,
            "query_starts": max_sequences + 1,
            "page_tables": groups * max_sequences * max_pages,
        }
        ends = np.cumsum(list(sizes.values()))
        self.data = np.zeros(ends[-1], np.int32)
        views = dict(zip(sizes, np.split(self.data, ends[:-1]), strict=True))

        self.rows = RowCount(max_tokens, views["num_rows"])
        self.sequences = RowCount(max_sequences, views["num_sequences"])
        self.outputs = RowCount(max_outputs, views["num_outputs"])
        self.tokens = views["tokens"]  # [rows]
        self.positions = views["positions"]  # [rows]
        self.sequence_indices = views["sequence_indices"]  # [rows] the sequence that each row belongs to
        self.target_slots = views["target_slots"]  # [rows] a state slot, or NO_SLOT
        self.source_slots = views["source_slots"]  # [sequences] likewise
        self.output_rows = views["output_rows"]  # [outputs] the rows that need logits
        self.query_starts = views["query_starts"]  # [sequences + 1] each sequence's first row
        self.page_tables = views["page_tables"].reshape(groups, max_sequences, max_pages)  # [groups, sequences, pages]
        # `add` and `fill` leave these three alone. The first two are for images.
        self.mrope_positions = views["mrope_positions"].reshape(MROPE_AXES, max_tokens)  # [axes, rows]
        self.span_ends = views["span_ends"]  # [rows] the last position that a row sees under the mask "spans"
        self.token_types = views["token_types"]  # [rows] for an encoder: 1 in the second text of a pair, and else 0
        self._counts = self.data[:3]  # of rows, sequences and outputs
        self._row_numbers = np.arange(max_tokens + 1, dtype=np.int32)
        self._table_entries = views["page_tables"].data  # A memoryview copies a slice much sooner than NumPy does.

    def clear(self) -> None:
        self._counts[:] = 0

    def copy(self) -> BatchCopy:
        page_count = pages_for(int(self.positions[: self.rows.count].max()) + 1)
        tables = self.page_tables[:, : self.sequences.count, :page_count]
        return BatchCopy(self.data[: -self.page_tables.size].copy(), tables.copy())

    def restore(self, copy: BatchCopy) -> None:
        """Take over what a batch of the same capacities held."""
        _, sequence_count, page_count = copy.page_tables.shape
        self.data[: len(copy.arrays)] = copy.arrays
        self.page_tables[:, :sequence_count, :page_count] = copy.page_tables

    def add(
        self,
        tokens: Sequence[int],
        position: int,
        pages: PageTables,
        outputs: int,
        source_slot: int = NO_SLOT,
        target_slots: Sequence[int] = (),
    ) -> None:
        """Append a sequence's `tokens`, the first at `position`, and ask for the logits of its last `outputs` rows.

        `target_slots` are those of its last rows. The rows before those have none.
        """
        start, sequence, first_output = self._counts.tolist()
        end = start + len(tokens)
        tables = np.asarray(pages, np.int32)
        page_count = tables.shape[-1]
        if page_count < pages_for(position + len(tokens)):
            raise ValueError(f"{page_count} pages do not hold {position + len(tokens)} tokens")
        self.rows.count = end
        self.sequences.count = sequence + 1
        self.outputs.count = first_output + outputs
        self.tokens[start:end] = tokens
        self.positions[start:end] = range(position, position + len(tokens))
        self.sequence_indices[start:end] = sequence
        self.output_rows[first_output : first_output + outputs] = range(end - outputs, end)
        self.query_starts[sequence + 1] = end
        self.page_tables[:, sequence, :page_count] = tables
        self.source_slots[sequence] = source_slot
        self.target_slots[start:end] = NO_SLOT
        if target_slots:
            self.target_slots[end - len(target_slots) : end] = target_slots

    def fill(
        self,
        tokens: list[int],
        lengths: list[int],
        positions: list[int],
        outputs: list[int],
        tables: "list[list[array[int]]]",
    ) -> None:
        """Replace the batch by many sequences, as `add` would append them, but with little work for each.

        `tokens` are theirs end to end. `tables` is [groups][sequences], and the other lists have an entry for each
        sequence. No sequence has a source slot, and no row a target.
        """
        row_count, sequence_count = len(tokens), len(lengths)
        self.rows.count = row_count
        self.sequences.count = sequence_count
        self.outputs.count = output_count = sum(outputs)
        self.tokens[:row_count] = tokens
        if row_count == sequence_count == output_count:  # Every sequence decodes.
            self.positions[:row_count] = positions
            self.query_starts[: row_count + 1] = self._row_numbers[: row_count + 1]
            self.sequence_indices[:row_count] = self.output_rows[:row_count] = self._row_numbers[:row_count]
        else:
            counts, first_positions, output_counts = np.array([lengths, positions, outputs], np.int32)
            ends = counts.cumsum(out=self.query_starts[1 : sequence_count + 1])
            rows = self._row_numbers
            self.positions[:row_count] = rows[:row_count] + (first_positions + counts - ends).repeat(counts)
            self.sequence_indices[:row_count] = rows[:sequence_count].repeat(counts)
            output_offsets = ends - output_counts.cumsum()
            self.output_rows[:output_count] = rows[:output_count] + output_offsets.repeat(output_counts)
        self.source_slots[:sequence_count] = NO_SLOT
        self.target_slots[:row_count] = NO_SLOT
        _, max_sequences, max_pages = self.page_tables.shape
        for group, group_tables in enumerate(tables):
            start = group * max_sequences * max_pages
            for pages in group_tables:
                self._table_entries[start : start + len(pages)] = pages
                start += max_pages

    def select_outputs(self, batch: "ForwardBatch", positions_ahead: int = 0) -> None:
        """Hold only the output rows of `batch`, each as a sequence of its own, so that they alone can attend.

        `positions_ahead` is added to their positions.
        """
        count = batch.outputs.count
        rows = batch.output_rows[:count]
        positions = batch.positions[rows] + positions_ahead
        page_count = pages_for(int(positions.max(initial=0)) + 1)
        self.rows.count = self.sequences.count = count
        self.positions[:count] = positions
        self.sequence_indices[:count] = range(count)
        self.query_starts[: count + 1] = range(count + 1)
        self.page_tables[:, :count, :page_count] = batch.page_tables[:, batch.sequence_indices[rows], :page_count]
