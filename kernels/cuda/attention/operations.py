"""Records the launches of attention.cu and unpaged.cu."""

import math
from typing import NamedTuple

import numpy as np

from treadle.kernels.backend import HeadNorms, PagedMask, UnpagedMask
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention.tasks import AttentionWork, plan_attention
from treadle.kernels.cuda.layouts import TILE_ROWS, divide_up
from treadle.kernels.cuda.rows.operations import locate_columns
from treadle.kernels.cuda.runtime.launcher import CudaKernel, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import UNPAGED_KERNELS, attention_variant
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import Columns, DeviceBuffer, LayerKvCache, RmsNorm, WeightVector

_ROPE_BLOCK_HEADS = 4  # a warp of `rope_store` takes a head
_MERGE_QUERY_BLOCKS = 4  # `merge_splits` loops over whatever its grid does not cover
_NO_WINDOW = 2**31 - 1


class _DeviceRope(NamedTuple):
    """A `Rope`'s arrays on the device."""

    table: DeviceArray
    mrope_axes: DeviceArray | None
    query_scales: DeviceArray | None


class AttentionOperations:
    """The `Backend` operations of RoPE, the KV cache and attention."""

    def __init__(self, recorder: StepRecorder, kernels: KernelCache, memory: DeviceArena, multiprocessors: int) -> None:
        self._recorder = recorder
        self._kernels = kernels
        self._memory = memory
        self._resident_blocks = layouts.ATTENTION_BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        self._ropes: dict[Rope, _DeviceRope] = {}

    def rotate(self, heads: Columns, rope: Rope, batch: ForwardBatch, norm: RmsNorm | None = None) -> None:
        self._rotate_and_store(heads, None, rope, batch, [norm] if norm else [])

    def rope_store(
        self, qkv: DeviceBuffer, cache: LayerKvCache, rope: Rope, batch: ForwardBatch, norms: HeadNorms | None = None
    ) -> None:
        self._rotate_and_store(qkv.heads(cache.head_dim), cache, rope, batch, list(norms or ()))

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        kernel = self._kernels_for(cache)["fetch"]
        threads = layouts.padded_head_dim(cache.head_dim)
        recorder = self._recorder
        with recorder.operation():
            arguments = qkv.data, recorder.row_count(qkv.rows), qkv.width, cache.head_dim, *self._places(cache, source)
            recorder.add_launch(qkv.rows, lambda rows: kernel((rows, cache.kv_heads), *arguments, threads=threads))

    def attend(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        scale: float,
        batch: ForwardBatch,
        window: int = 0,
        cap: float = 0.0,
        sinks: WeightVector | None = None,
        mask: PagedMask = "causal",
    ) -> None:
        kernels = self._kernels_for(cache)
        _, max_sequences, max_pages = batch.page_tables.shape
        sizes = layouts.attention_sizes(cache.kv_heads, cache.head_dim, max_sequences, max_pages)
        work = AttentionWork(
            kv_heads=cache.kv_heads,
            group_size=out.width // cache.head_dim // cache.kv_heads,
            block_queries=layouts.attention_block_queries(cache.head_dim),
            thread_blocks=min(sizes.thread_blocks, self._resident_blocks),
            window_tokens=min(window or _NO_WINDOW, _NO_WINDOW),
        )
        last_visible = batch.span_ends if mask == "spans" else batch.positions
        heads = cache.kv_heads, work.group_size, cache.head_dim
        sink_values = sinks.data if sinks else None
        recorder = self._recorder
        with recorder.operation():
            recorder.reserve_scratch(sizes.scratch_bytes)
            plan = recorder.step_input(
                (batch, work, cache.head_dim, mask),
                layouts.attention_plan_ints(work.group_size, batch.rows.capacity, max_sequences, max_pages),
                lambda ints: plan_attention(ints, batch, last_visible, work),
            )
            arguments = (
                out.data,
                qkv.data,
                qkv.width,
                *heads,
                scale * math.log2(math.e),
                work.window_tokens,
                cap * math.log2(math.e),
                sink_values,
                cache.data,
                recorder.batch_field(batch, batch.positions),
                recorder.batch_field(batch, last_visible),
                recorder.batch_field(batch, batch.page_tables),
                cache.group,
                plan,
            )

            def launch(rows: int) -> None:
                partials = recorder.scratch.viewed_as(np.float32)
                stacks = partials.after(sizes.partials_bytes // layouts.WORD_BYTES) if sizes.stack_levels else None
                kernels["attend"]((work.thread_blocks,), *arguments, partials, stacks, sizes.stack_levels)
                merge_grid = min(work.thread_blocks, rows * cache.kv_heads), _MERGE_QUERY_BLOCKS
                kernels["merge_splits"](merge_grid, out.data, *heads, sink_values, plan, partials)

            recorder.add_launch(out.rows, launch)

    def attend_unpaged(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        head_dim: int,
        scale: float,
        batch: ForwardBatch,
        mask: UnpagedMask = "bidirectional",
        window: int = 0,
        allows_int16: bool = False,
    ) -> None:
        kernel = self._kernels[UNPAGED_KERNELS]["attend_unpaged"]
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                out.data,
                recorder.row_count(out.rows),
                qkv.data,
                (qkv.width - out.width) // (2 * head_dim),  # kv_heads
                head_dim,
                float(scale),
                mask == "causal",
                min(window or _NO_WINDOW, _NO_WINDOW),
                recorder.batch_field(batch, batch.sequence_indices),
                recorder.batch_field(batch, batch.query_starts),
            )
            heads = out.width // head_dim
            recorder.add_launch(out.rows, lambda rows: kernel((divide_up(rows, TILE_ROWS), heads), *arguments))

    def _rotate_and_store(
        self, heads: Columns, cache: LayerKvCache | None, rope: Rope, batch: ForwardBatch, norms: list[RmsNorm]
    ) -> None:
        """The last of `heads` are K and V, and go to the `cache`. With none they are all Q. `norms` are from Q's on."""
        kernels = self._kernels_for(cache) if cache else self._kernels[attention_variant(heads.width, "f16", "f16")]
        head_blocks = divide_up(heads.count, _ROPE_BLOCK_HEADS)
        device_rope = self._device_rope(rope)
        rows_in_use = heads.buffer.rows
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                *locate_columns(heads),
                recorder.row_count(rows_in_use),
                heads.count - (cache.stored_heads if cache else 0),
                cache.kv_heads if cache else 0,
                heads.width,
                *(norms[index].data if index < len(norms) else None for index in range(3)),
                norms[0].epsilon if norms else 0.0,
                device_rope.table,
                len(rope.frequencies),
                rope.is_neox_style,
                device_rope.mrope_axes,
                recorder.batch_field(batch, batch.mrope_positions),
                batch.rows.capacity,
                device_rope.query_scales,
                rope.query_scale_tokens,
                *self._places(cache, batch),
            )
            recorder.add_launch(rows_in_use, lambda rows: kernels["rope_store"]((rows, head_blocks), *arguments))

    def _places(self, cache: LayerKvCache | None, batch: ForwardBatch) -> tuple[object, ...]:
        """The arguments by which a kernel finds each row's place in the cache."""
        fields = batch.positions, batch.sequence_indices, batch.page_tables
        device_fields = [self._recorder.batch_field(batch, field) for field in fields]
        return (cache.data, *device_fields, cache.group) if cache else (None, *device_fields, 0)

    def _device_rope(self, rope: Rope) -> _DeviceRope:
        """Upload a `Rope`'s arrays, once for all the layers that share it."""
        if rope not in self._ropes:
            copy_of = self._memory.copy_of
            self._ropes[rope] = _DeviceRope(
                copy_of(rope.table),
                None if rope.mrope_axes is None else copy_of(rope.mrope_axes),
                None if rope.query_scales is None else copy_of(rope.query_scales),
            )
        return self._ropes[rope]

    def _kernels_for(self, cache: LayerKvCache) -> dict[str, CudaKernel]:
        return self._kernels[attention_variant(cache.head_dim, cache.key_type, cache.value_type)]
