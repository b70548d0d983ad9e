"""The first stage's share of a model, which the engine takes for the whole model."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.lora import LINE_BYTES, LoraUse, packed_bytes
from treadle.kernels.page_copier import PageCopier, PageData
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.vision.inputs import SequenceImages
from treadle.workers.stages.links import StageLinks
from treadle.workers.stages.model import HEAD_PART, StageModel
from treadle.workers.stages.operations import (
    Forward,
    Introduce,
    Operation,
    ReadPages,
    ReadRows,
    StageSummary,
    WriteAdapter,
    WritePages,
)


class PipelineModel(StageModel):
    """The model's first layers and its head, which stand for the whole of it from `join` on.

    Whatever the engine then asks of the model is done at once to the first layers, and sent on to the next stage. The
    head does its share when the operation has come back, and the engine calls `finish_forward` or `catch_up`. So the
    engine may count on the order of its operations, as it does on a GPU.
    """

    _links: StageLinks | None = None

    def join(self, links: StageLinks) -> tuple[StageSummary, ...]:
        """Begin a session, once every stage has. Return their summaries."""
        self._links = links
        self._adapters: list[tuple[LoraUse, ...]] | None = None
        # For each step that has not come back, oldest first: the bytes of the adapters' pool written since it left.
        self._unfinished_steps: deque[list[range]] = deque()
        self._kept_rows: ReadRows | None = None  # of the step that was finished last, once they have come
        self._page_reads: deque[Future[PageData]] = deque()
        self._send(Introduce())
        introduced = self.carry_out(links.receive(), HEAD_PART)
        assert isinstance(introduced, Introduce)
        self._page_bytes = introduced.page_bytes
        self.stage_count = len(introduced.stages)
        return introduced.stages

    def leave(self) -> None:
        """End the session, so that nobody waits for pages that will never come."""
        while self._links and self._page_reads:
            self._page_reads.popleft().set_exception(OSError("a stage of the pipeline was lost"))
        self._links = None

    def use_adapters(self, uses_by_sequence: Sequence[Sequence[LoraUse]] | None) -> None:
        super().use_adapters(uses_by_sequence)  # for the warm-up
        self._adapters = None if uses_by_sequence is None else list(map(tuple, uses_by_sequence))

    def forward(self, images: Sequence[SequenceImages] = ()) -> None:
        self._unfinished_steps.append([])
        self._send(Forward(self.batch.copy(), self._adapters, list(map(self._only_this_step, images))))

    def keep_rows(self, rows: Sequence[int]) -> None:
        if rows and not self._head_selects_rows:
            self._send(ReadRows(list(rows)))

    def finish_forward(self, later_steps: int) -> None:
        while len(self._unfinished_steps) > later_steps:
            self._finish_next()

    def catch_up(self, awaited_steps: int) -> None:
        while self._links and (operation := self._links.peek()):
            if isinstance(operation, Forward) and len(self._unfinished_steps) <= awaited_steps:
                return
            self._finish_next()

    def move_kv(self, move: KvMove) -> None:
        if self._links is None:  # in the warm-up
            super().move_kv(move)
        else:
            self._send(replace(move, source_pages=list(move.source_pages), target_pages=list(move.target_pages)))

    def write_adapter(self, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        for written in self._unfinished_steps:
            written.append(range(offset_bytes, offset_bytes + len(packed)))
        self._send(WriteAdapter(offset_bytes, packed))

    def page_copiers(self) -> list[PageCopier]:
        return [_PipelinePageCopier(self, group, page_bytes) for group, page_bytes in enumerate(self._page_bytes)]

    @property
    def _head_selects_rows(self) -> bool:
        """With an MTP head, `GatherOutputs` is on this stage, and so all of a step's rows come back."""
        return bool(self._pass.finishing_segments)

    def _finish_rows(self, rows: ArrayLike) -> None:
        super()._finish_rows(rows)
        if self._links is None or self._head_selects_rows:
            return
        while self._kept_rows is None:  # They follow their step.
            self._finish_next()
        assert self._kept_rows.residuals is not None
        residuals = self._kept_rows.residuals[np.searchsorted(self._kept_rows.rows, np.asarray(rows))]
        self.backend.write(self._device[self.spec.head.residual], residuals)

    def _send(self, operation: Operation) -> None:
        assert self._links
        self._links.send(self.carry_out(operation))

    def _finish_next(self) -> None:
        """Wait for the next operation to come back, and do the head's share of it."""
        assert self._links
        operation = self._links.receive()
        if isinstance(operation, Forward):
            operation = self._without_overwritten_adapters(operation, self._unfinished_steps.popleft())
            self._kept_rows = None
        match self.carry_out(operation, HEAD_PART):
            case ReadRows() as kept_rows:
                self._kept_rows = kept_rows
            case ReadPages(pages=pages, page_data=page_data):
                no_bytes = np.empty((len(pages), 0), np.uint8)
                self._page_reads.popleft().set_result(np.concatenate([no_bytes, *page_data], axis=1))

    def _without_overwritten_adapters(self, step: Forward, written: list[range]) -> Forward:
        """Leave out each adapter whose table has been overwritten, since the kernels would follow it anywhere.

        An adapter gives up its place only once its requests have ended, so nobody reads their logits.
        """
        if not (written and step.adapters):
            return step
        assert self.lora
        table_bytes = packed_bytes(len(self.lora.targets), [])

        def is_intact(use: LoraUse) -> bool:
            start = use.first_line * LINE_BYTES
            return not any(write.start < start + table_bytes and start < write.stop for write in written)

        return replace(step, adapters=[tuple(filter(is_intact, uses)) for uses in step.adapters])

    def _only_this_step(self, images: SequenceImages) -> SequenceImages:
        """Leave out the pixels, and the embeddings of spans that have no row in `batch`."""
        first_row, end_row = self.batch.query_starts[images.index_in_batch : images.index_in_batch + 2]
        first, last = self.batch.positions[[first_row, end_row - 1]]
        starts = [span.start for span in images.spans if span.start <= last and span.end > first]
        spans = [replace(span, pixels=b"") for span in images.spans]
        return SequenceImages(images.index_in_batch, spans, {start: images.embeddings[start] for start in starts})


class _PipelinePageCopier:
    """The `PageCopier` of one cache group over all stages. A page's bytes lie as they would in one process."""

    def __init__(self, model: PipelineModel, group: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._model = model
        self._group = group

    def read(self, pages: Sequence[int]) -> Callable[[], PageData]:
        data: Future[PageData] = Future()
        self._model._page_reads.append(data)
        self._model._send(ReadPages(self._group, list(pages)))
        return data.result

    def write(self, pages: Sequence[int], data: PageData) -> None:
        self._model._send(WritePages(self._group, list(pages), np.array(data)))
