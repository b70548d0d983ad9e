"""Gives a language model the images among a step's rows: their embeddings, their positions and what they see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.tensors import Floats
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.segments import PlacedBlock
from treadle.workers.protocol.images import ImageSpan

_ROW_AXIS = 1  # of M-RoPE. Its other axes but the next are time.
_COLUMN_AXIS = 2


@dataclass(frozen=True, slots=True)
class AddImageRows:
    """residual = residual · kept + image_rows. A row of text is kept whole and has zeros added, and so is unchanged."""

    residual: Buffer
    image_rows: Buffer
    kept: Buffer | None = None  # [1] 0 where an image's embedding replaces a placeholder's. None keeps every row
    depth: int = 0  # which of the tower's outputs `image_rows` gets

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        residual = device[self.residual].columns()
        if self.kept:
            device.backend.combine(residual, device[self.kept].columns(), "multiply")
        device.backend.combine(residual, device[self.image_rows].columns(), "add")


@dataclass(frozen=True, slots=True)
class ImageRules:
    """How a language model treats an image's tokens."""

    is_bidirectional: bool  # In some layers they see each other, and so a span must end in the step that begins it.
    mrope_sections: tuple[int, ...]  # empty without M-RoPE
    padding_token: int  # what any other table of embeddings looks up for them
    placeholder_token: int  # what stands for them in a prompt


class SequenceImages(NamedTuple):
    """The images of one of a batch's sequences."""

    index_in_batch: int
    spans: Sequence[ImageSpan]  # all of its prompt's
    embeddings: Mapping[int, Floats]  # by a span's start, as the tower gives them: at least those in this step


class ImageInputs:
    """Fills the buffers of a model's `AddImageRows` blocks, and the parts of its batch that only images use."""

    def __init__(self, rules: ImageRules, blocks: Sequence[PlacedBlock], batch: ForwardBatch) -> None:
        self._rules = rules
        self._batch = batch
        self._blocks = [(block, device) for block, device in blocks if isinstance(block, AddImageRows)]
        self._written_rows = batch.rows.capacity  # From this row on, the buffers are as text needs them.
        self._write_buffers([])

    def fill(self, sequences: Sequence[SequenceImages]) -> None:
        """Call it once the batch is filled, before each forward pass."""
        batch = self._batch
        positions = batch.positions[: batch.rows.count]
        batch.span_ends[: len(positions)] = batch.mrope_positions[:, : len(positions)] = positions
        placed: list[tuple[slice, Floats]] = []
        for images in sequences:
            placed += self._fill_sequence(images)
        if placed or self._written_rows:
            self._write_buffers(placed)

    def _fill_sequence(self, images: SequenceImages) -> list[tuple[slice, Floats]]:
        """Fill the batch for one sequence, and return each span's rows in it with their embeddings.

        Under M-RoPE a span takes only as many positions as its longer side, so all that follows it moves down.
        """
        batch = self._batch
        first_row, end_row = batch.query_starts[images.index_in_batch : images.index_in_batch + 2].tolist()
        start = int(batch.positions[first_row])
        end = start + end_row - first_row
        saved_positions = 0
        placed = []
        text_row = first_row  # the first whose M-RoPE position is not yet settled
        for span in images.spans:
            if span.start >= end:
                break
            if span.end > start:
                first, last = max(span.start, start), min(span.end, end)
                rows = slice(first_row + first - start, first_row + last - start)
                offsets = np.arange(first - span.start, last - span.start)
                placed.append((rows, images.embeddings[span.start][:, offsets]))
                batch.tokens[rows] = self._rules.padding_token
                batch.span_ends[rows] = last - 1
                batch.mrope_positions[:, text_row : rows.start] -= saved_positions
                batch.mrope_positions[:, rows] = span.start - saved_positions
                batch.mrope_positions[_ROW_AXIS, rows] += offsets // span.columns
                batch.mrope_positions[_COLUMN_AXIS, rows] += offsets % span.columns
                text_row = rows.stop
            saved_positions += span.token_count - max(span.rows, span.columns)
        batch.mrope_positions[:, text_row:end_row] -= saved_positions
        return placed

    def _write_buffers(self, placed: list[tuple[slice, Floats]]) -> None:
        end_row = placed[-1][0].stop if placed else 0
        row_count = max(end_row, self._written_rows)
        self._written_rows = end_row
        for block, device in self._blocks:
            values = np.zeros((row_count, block.image_rows.width), np.float32)
            kept = np.ones((row_count, 1), np.float32)
            for rows, embeddings in placed:
                values[rows] = embeddings[block.depth]
                kept[rows] = 0
            device.backend.write(device[block.image_rows], values)
            if block.kept:
                device.backend.write(device[block.kept], kept)
