"""The inputs of one forward pass: a step's tokens, their positions and their pages in the KV cache."""

from collections.abc import Sequence

import numpy as np

from treadle.kernels.rope import MROPE_AXES
from treadle.kernels.tensors import RowCount

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    """How many pages of the KV cache hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class ForwardBatch:
    """One step's tokens from all of its sequences, with a row for each token.

    Its arrays stay in place from step to step, so that a recorded forward pass finds them again. They are all views
    of `data`, which a device can take in one copy.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_pages: int, max_outputs: int) -> None:
        sizes = {
            "num_rows": 1,
            "num_sequences": 1,
            "num_outputs": 1,
            "tokens": max_tokens,
            "positions": max_tokens,
            "sequence_indices": max_tokens,
            "mrope_positions": MROPE_AXES * max_tokens,
            "output_rows": max_outputs,
            "query_starts": max_sequences + 1,
            "page_tables": max_sequences * max_pages,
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
        self.mrope_positions = views["mrope_positions"].reshape(
            MROPE_AXES, max_tokens
        )  # [axes, rows], which `add` leaves alone
        self.output_rows = views["output_rows"]  # [outputs] the rows that need logits
        self.query_starts = views["query_starts"]  # [sequences + 1] each sequence's first row
        self.page_tables = views["page_tables"].reshape(max_sequences, max_pages)  # [sequences, pages]
        self._counts = self.data[:3]  # of rows, sequences and outputs

    def clear(self) -> None:
        self._counts[:] = 0

    def add(self, tokens: Sequence[int], position: int, pages: Sequence[int], outputs: int) -> None:
        """Append a sequence's `tokens`, the first at `position`, and ask for the logits of its last `outputs` rows."""
        start, sequence, first_output = self._counts.tolist()
        end = start + len(tokens)
        if len(pages) < pages_for(position + len(tokens)):
            raise ValueError(f"{len(pages)} pages do not hold {position + len(tokens)} tokens")
        self.rows.count = end
        self.sequences.count = sequence + 1
        self.outputs.count = first_output + outputs
        self.tokens[start:end] = tokens
        self.positions[start:end] = range(position, position + len(tokens))
        self.sequence_indices[start:end] = sequence
        self.output_rows[first_output : first_output + outputs] = range(end - outputs, end)
        self.query_starts[sequence + 1] = end
        self.page_tables[sequence, : len(pages)] = pages
