"""One stage's share of a model, and what each operation does to it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from treadle.kernels.backend import Backend
from treadle.kernels.page_copier import PageCopier
from treadle.kernels.tensors import Floats
from treadle.workers.config.worker_config import StageConfig
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.memory.footprint import Footprint
from treadle.workers.models.blocks.block import Block, buffers_of
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.page_copiers import page_copiers_for
from treadle.workers.models.spec import ModelSpec, inputs_of
from treadle.workers.models.stage_contents import stage_parts
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.weights import WeightLoader
from treadle.workers.protocol.status import DevicePlacement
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

LAYERS_PART = 0  # Every stage has it.
HEAD_PART = 1  # Only the first stage has it.


class _Carried(NamedTuple):
    """The buffers whose values pass into and out of one part of a stage."""

    inputs: tuple[Buffer, ...]
    outputs: list[Buffer]  # for later parts
    passing: list[Buffer]  # from earlier parts to later ones, and not used here


class StageModel(Transformer):
    """One stage's blocks on one device, which is called `device_name`."""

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
        parts = stage_parts(spec, layers)
        super().__init__(spec, weights, [backend], stage.sizes, parts=parts)
        self._device = self._devices[backend]
        self._is_last = layers.stop == spec.num_layers
        placement = DevicePlacement(backend.device, device_name, len(layers), footprint.total_bytes)
        self._summary = StageSummary(placement, backend.kernels, footprint.pool_bytes, backend.slowest_flops)
        onward_blocks = [block for layer in spec.layers[layers.start :] for block in layer.blocks]
        own_blocks, *head = parts
        self._carried = [_carried_by(own_blocks, later_blocks=onward_blocks[len(own_blocks) :])]
        self._carried += (_carried_by(blocks, later_blocks=[]) for blocks in head)

    def carry_out(self, operation: Operation, part: int = LAYERS_PART) -> Operation:
        """Do one part's share of an operation, and return what the next part is to get."""
        match operation:
            case Forward():
                return self._run_part(operation, part)
            case ReadRows(rows) if self._is_last:
                return ReadRows(rows, self._final_residuals(rows))
            case KvMove():
                self._mover.move(operation, part)
            case WriteAdapter(offset_bytes, packed) if part == LAYERS_PART:  # A stage's parts share one pool.
                super().write_adapter(offset_bytes, packed)
            case ReadPages(group, pages, page_data) if (copier := self._copiers[part][group]).page_bytes:
                return ReadPages(group, pages, (*page_data, copier.read(pages)()))
            case WritePages(group, pages, data):
                copier = self._copiers[part][group]
                copier.write(pages, data[:, : copier.page_bytes])
                return replace(operation, data=data[:, copier.page_bytes :])
            case Introduce(stages, page_bytes):
                own_bytes = (copier.page_bytes for copier in self._copiers[part])
                page_bytes = tuple(map(sum, zip_longest(page_bytes, own_bytes, fillvalue=0)))
                return Introduce((*stages, self._summary) if part == LAYERS_PART else stages, page_bytes)
        return operation

    def _run_part(self, step: Forward, part: int) -> Forward:
        carried = self._carried[part]
        self.batch.restore(step.batch)
        super().use_adapters(step.adapters)
        for buffer in carried.inputs:
            self.backend.write(self._device[buffer], step.activations[buffer])
        if self._images and part == LAYERS_PART:
            self._images.fill(step.images)
        self._select_outputs()
        self.segments[part].run()  # On one device, each part is one segment.
        activations = {buffer: step.activations[buffer] for buffer in carried.passing}
        activations |= {buffer: self.backend.read(self._device[buffer]) for buffer in carried.outputs}
        return Forward(step.batch, step.adapters, [] if self._is_last else step.images, activations)

    def _final_residuals(self, rows: Sequence[int]) -> Floats:
        """Return the head's input for these rows of the last step, [rows, hidden_size]."""
        group_size = self.batch.outputs.capacity
        groups = []
        for start in range(0, len(rows), group_size):
            self._finish_rows(rows[start : start + group_size])
            groups.append(self.backend.read(self._device[self.spec.head.residual]))
        return np.concatenate(groups)

    @cached_property
    def _copiers(self) -> list[list[PageCopier]]:
        """By part, and then by cache group."""
        return [page_copiers_for(self.spec, [self._device], blocks) for blocks in self._parts]


def _carried_by(blocks: tuple[Block, ...], later_blocks: Sequence[Block]) -> _Carried:
    own_buffers = set(buffers_of(blocks))
    wanted = inputs_of(later_blocks)
    outputs = [buffer for buffer in wanted if buffer in own_buffers]
    return _Carried(inputs_of(blocks), outputs, passing=[buffer for buffer in wanted if buffer not in own_buffers])
