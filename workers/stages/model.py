"""A stage's run of layers, and the last stage's, which the engine takes for the whole model."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.lora import LoraUse
from treadle.kernels.page_copier import PageCopier, PageData
from treadle.workers.config.worker_config import StageConfig
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.memory.footprint import Footprint
from treadle.workers.models.blocks.block import buffers_of
from treadle.workers.models.spec import ModelSpec, inputs_of
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.vision.inputs import SequenceImages
from treadle.workers.models.weights import WeightLoader
from treadle.workers.protocol.status import DevicePlacement
from treadle.workers.stages.links import StageLinks
from treadle.workers.stages.operations import (
    Forward,
    Introduce,
    Operation,
    ReadPages,
    StageSummary,
    WriteAdapter,
    WritePages,
)


class StageModel(Transformer):
    """One stage's layers on one device, which is called `device_name`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightLoader,
        backend: Backend,
        stage: StageConfig,
        device_name: str,
        footprint: Footprint,
    ) -> None:
        layers = stage.layers
        super().__init__(spec, weights, [backend] * len(layers), stage.sizes, layers=layers)
        self._placement = DevicePlacement(backend.device, device_name, len(layers), footprint.total_bytes)
        self._pool_bytes = footprint.pool_bytes
        own_blocks = [block for block, _ in self._blocks]
        later_blocks = [block for layer in spec.layers[layers.stop :] for block in layer.blocks]
        own_buffers = set(buffers_of(tuple(own_blocks)))
        self._inputs = inputs_of(own_blocks)
        self._outputs = [buffer for buffer in inputs_of(later_blocks) if buffer in own_buffers]

    def carry_out(self, operation: Operation) -> Operation:
        """Do this stage's part of an operation, and return what the next stage is to get."""
        match operation:
            case Forward():
                return self._run_layers(operation)
            case KvMove():
                super().move_kv(operation)
            case WriteAdapter(offset_bytes, packed):
                super().write_adapter(offset_bytes, packed)
            case ReadPages(group, pages, parts):
                copier = self._own_copiers[group]
                return replace(operation, parts=(*parts, copier.read(pages)())) if copier.page_bytes else operation
            case WritePages(group, pages, data):
                copier = self._own_copiers[group]
                copier.write(pages, data[:, : copier.page_bytes])
                return replace(operation, data=data[:, copier.page_bytes :])
            case Introduce(stages):
                return Introduce((*stages, self._summary()))
        return operation

    def _run_layers(self, step: Forward) -> Forward:
        device = self._devices[self.backend]
        self.batch.restore(step.batch)
        super().use_adapters(step.adapters)
        for buffer in self._inputs:
            self.backend.write(device[buffer], step.activations[buffer])
        super().forward(step.images)
        outputs = {buffer: self.backend.read(device[buffer]) for buffer in self._outputs}
        return replace(step, activations=step.activations | outputs)

    @cached_property
    def _own_copiers(self) -> list[PageCopier]:
        return super().page_copiers()

    def _summary(self) -> StageSummary:
        page_bytes = tuple(copier.page_bytes for copier in self._own_copiers)
        backend = self.backend
        return StageSummary(self._placement, backend.kernels, self._pool_bytes, page_bytes, backend.slowest_flops)


class LastStageModel(StageModel):
    """The last stage's layers, which stand for all of them from `join` on.

    Whatever the engine then asks of the model is only sent to the first stage. This stage does its own part when the
    operation has come back to it, and the engine calls `finish_forward` or `catch_up`. So the engine may count on the
    order of its operations, as it does on a GPU.
    """

    _links: StageLinks | None = None

    def join(self, links: StageLinks) -> tuple[StageSummary, ...]:
        """Begin a session, once every stage has. Return their summaries."""
        self._links = links
        self._adapters: list[tuple[LoraUse, ...]] | None = None
        self._unfinished_steps = 0
        self._page_reads: deque[Future[PageData]] = deque()
        links.send(Introduce())
        introduced = self.carry_out(links.receive())
        assert isinstance(introduced, Introduce)
        self._stages = introduced.stages
        self.stage_count = len(self._stages)
        return self._stages

    def leave(self) -> None:
        """End the session, so that nobody waits for pages that will never come."""
        while self._links and self._page_reads:
            self._page_reads.popleft().set_exception(OSError("a stage of the pipeline was lost"))
        self._links = None

    def use_adapters(self, uses_by_sequence: Sequence[Sequence[LoraUse]] | None) -> None:
        super().use_adapters(uses_by_sequence)  # for the warm-up
        self._adapters = None if uses_by_sequence is None else list(map(tuple, uses_by_sequence))

    def forward(self, images: Sequence[SequenceImages] = ()) -> None:
        self._unfinished_steps += 1
        self._send(Forward(self.batch.copy(), self._adapters, list(map(self._only_this_step, images))))

    def finish_forward(self, later_steps: int) -> None:
        while self._unfinished_steps > later_steps:
            self._carry_out_next()

    def catch_up(self, awaited_steps: int) -> None:
        while self._links and (operation := self._links.peek()):
            if isinstance(operation, Forward) and self._unfinished_steps <= awaited_steps:
                return
            self._carry_out_next()

    def move_kv(self, move: KvMove) -> None:
        if self._links is None:  # in the warm-up
            super().move_kv(move)
        else:
            self._send(replace(move, source_pages=list(move.source_pages), target_pages=list(move.target_pages)))

    def write_adapter(self, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        self._send(WriteAdapter(offset_bytes, packed))

    def page_copiers(self) -> list[PageCopier]:
        by_group = zip(*(stage.page_bytes for stage in self._stages), strict=True)
        return [_PipelinePageCopier(self, group, sum(page_bytes)) for group, page_bytes in enumerate(by_group)]

    def _send(self, operation: Operation) -> None:
        assert self._links
        self._links.send(operation)

    def _carry_out_next(self) -> None:
        assert self._links
        done = self.carry_out(self._links.receive())
        if isinstance(done, Forward):
            self._unfinished_steps -= 1
        elif isinstance(done, ReadPages):
            no_bytes = np.empty((len(done.pages), 0), np.uint8)
            self._page_reads.popleft().set_result(np.concatenate([no_bytes, *done.parts], axis=1))

    def _only_this_step(self, images: SequenceImages) -> SequenceImages:
        """Leave out the pixels, and the embeddings of spans that have no row in `batch`."""
        first_row, end_row = self.batch.query_starts[images.index_in_batch : images.index_in_batch + 2]
        first, last = self.batch.positions[[first_row, end_row - 1]]
        starts = [span.start for span in images.spans if span.start <= last and span.end > first]
        spans = [replace(span, pixels=b"") for span in images.spans]
        return SequenceImages(images.index_in_batch, spans, {start: images.embeddings[start] for start in starts})


class _PipelinePageCopier:
    """The `PageCopier` of one cache group over all stages. A page's bytes lie as they would in one process."""

    def __init__(self, model: LastStageModel, group: int, page_bytes: int) -> None:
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
