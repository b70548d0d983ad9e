"""Moves cached keys and values to other positions, for a context shift."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.rope import Rope
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import KvCache, LayerRope
from treadle.workers.models.segments import PlacedBlock, declared_on
from treadle.workers.models.spec import ModelSpec

_Replay = Callable[[], None]


class KvMover:
    """The recorded copies of K and V, for each of a model's `parts`. It overwrites both batches.

    `target` is the batch of the parts' devices, and `source` another of the same capacities.
    """

    def __init__(
        self, spec: ModelSpec, parts: Sequence[Sequence[PlacedBlock]], target: ForwardBatch, source: ForwardBatch
    ) -> None:
        self._spec = spec
        self._target = target
        self._source = source
        self._inverse_ropes: dict[tuple[LoadedDevice, LayerRope], Rope] = {}
        self._replays = [self._record(blocks) for blocks in parts]

    def move(self, move: KvMove, part: int) -> None:
        """Move one cache group's K and V in one part. It goes in order, so nothing is overwritten unread."""
        target, source = self._target, self._source
        for start in range(0, len(move.source_positions), target.rows.capacity):
            positions = move.source_positions[start : start + target.rows.capacity]
            count = len(positions)
            for batch, pages in ((target, move.target_pages), (source, move.source_pages)):
                batch.clear()
                batch.add([0] * count, move.first_target_position + start, pages, outputs=0)
            source.positions[:count] = positions
            target.mrope_positions[0, :count] = source.positions[:count] - target.positions[:count]
            for replay in self._replays[part][move.group]:
                replay()

    def _record(self, blocks: Sequence[PlacedBlock]) -> list[list[_Replay]]:
        """Return, for each paged group, the copy on each device that has some of these blocks' caches."""
        by_group: list[list[_Replay]] = [[] for _ in self._spec.paged_groups]
        for device in dict.fromkeys(device for _, device in blocks):
            caches = [declared for declared in declared_on(device, blocks) if isinstance(declared, KvCache)]
            for cache in caches:
                if (device, cache.rope) not in self._inverse_ropes:
                    self._inverse_ropes[device, cache.rope] = _inverse_rope(device[cache.rope])
            for group, replays in enumerate(by_group):
                if own_caches := [cache for cache in caches if self._spec.group_of(cache) == group]:
                    replays.append(device.backend.record(partial(self._copy, device, own_caches)))
        return by_group

    def _copy(self, device: LoadedDevice, caches: Sequence[KvCache]) -> None:
        for cache in caches:
            inverse_rope = self._inverse_ropes[device, cache.rope]
            device.backend.fetch(device[cache.qkv], device[cache], self._source)
            device.backend.rope_store(device[cache.qkv], device[cache], inverse_rope, device.batch)


def _inverse_rope(rope: Rope) -> Rope:
    """The rotation that turns cached keys back. The keys are already multiplied by `mscale`, so it is 1 here.

    Every pair reads its distance from M-RoPE axis 0, where `KvMover.move` writes it.
    """
    axes = np.zeros(len(rope.frequencies), np.int32)
    return replace(rope.inverse(), mscale=1.0, mrope_axes=axes, query_scales=None)
