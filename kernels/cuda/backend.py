"""`Backend` on one GPU: turns each operation of the forward pass into launches of kernels.

An operation never launches anything itself. It adds launches to a `RecordedStep`, each a function of how many rows its
grid must cover. Under `record`, the step is the whole forward pass. Otherwise it is a single operation, run at once.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import CombineMode, HeadNorms, PagedMask, UnpagedMask
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.codebooks import CODEBOOK_FORMATS, codebook
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention.tasks import list_attention_tasks
from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, divide_up
from treadle.kernels.cuda.matmul.experts import ExpertsLauncher
from treadle.kernels.cuda.matmul.multiply import DeviceRows, Epilogue, MatmulLauncher
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, CudaKernel
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.recorded_step import FEWEST_GRAPH_ROWS, RecordedStep
from treadle.kernels.cuda.runtime.step_inputs import (
    FillInput,
    StepInput,
    locate_batch_field,
    write_batch,
    write_row_count,
)
from treadle.kernels.cuda.runtime.variants import EXPERT_KERNELS, ROW_KERNELS, attention_variant, matmul_variant
from treadle.kernels.cuda.sampling.device_sampler import CudaSampler, sampled_token_words
from treadle.kernels.cuda.sampling.logits import CudaLogits
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import (
    Activation,
    Columns,
    DeltaNetWeights,
    DeviceBuffer,
    ExpertWeights,
    Floats,
    Gating,
    Ints,
    LayerKvCache,
    LayerNorm,
    RecurrentState,
    RmsNorm,
    RoutingRule,
    RowCount,
    WeightMatrix,
    WeightVector,
)

_ATTENTION_WARPS = 4  # in a block of `attend`, where a warp takes a task, and of `rope_store`, where it takes a head
# Limits on the grids of `attend` and `merge_splits`. Both kernels loop over whatever their grids do not cover.
_MAX_ATTENTION_BLOCKS = 1024
_MAX_MERGE_TASK_BLOCKS = 64
_MAX_MERGE_QUERY_BLOCKS = 4
_NO_WINDOW = 2**31 - 1


def _refuse(feature: str, is_used: object = True) -> None:
    if is_used:
        raise NotImplementedError(f"the CUDA kernels do not have {feature} yet")


class _DeviceRope(NamedTuple):
    """A `Rope`'s arrays on the device."""

    table: DeviceArray
    streams: DeviceArray | None


class CudaBackend(CudaLogits):
    """`Backend` on one GPU, whose memory is one allocation of `planned_bytes`. A recorded step allocates nothing."""

    device = "cuda"
    kernels = "cuda"
    free_rows = 32  # a cautious estimate
    slowest_flops = 1e11
    warm_up_rows = FEWEST_GRAPH_ROWS
    fused_top_k = None

    def __init__(self, gpu: CudaDevice, planned_bytes: int = 0) -> None:
        super().__init__(gpu, planned_bytes)
        self._recording_step: RecordedStep | None = None
        self._step_inputs: dict[Hashable, StepInput] = {}  # keyed by the object that each is computed from
        self._sampled_tokens: dict[ForwardBatch, DeviceArray] = {}  # what the references in its tokens point into
        self._ropes: dict[Rope, _DeviceRope] = {}
        self._codebooks: dict[str, DeviceArray] = {}  # by format
        self._scratch = DeviceArray(0, np.dtype(np.uint8), 0)  # shared by all operations, which run one after another
        self._reserved_scratch_bytes = 0

    def close(self) -> None:
        self.gpu.close()

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        layout = layouts.WEIGHT_LAYOUTS[format]
        rows, columns = shape
        row_bytes = columns // layout.block_columns * layout.block_bytes
        if blocks.size != rows * row_bytes:
            raise ValueError(f"{blocks.size} bytes are not a {format} matrix of {rows} by {columns}")
        if format in CODEBOOK_FORMATS and format not in self._codebooks:
            self._codebooks[format] = self.memory.copy_of(codebook(format).view(np.uint32))
        packed = self.memory.zeros(layouts.matrix_bytes(format, rows, columns), np.uint8)
        pack = self._kernels[matmul_variant(format)]["pack"]
        # The file's bytes pass through the staging buffer in whole strips, half a buffer at a time.
        chunk_strips = max(1, layouts.STAGING_BYTES // 2 // (STRIP_ROWS * row_bytes))
        chunk_rows = chunk_strips * STRIP_ROWS
        for first_row in range(0, rows, chunk_rows):
            count = min(chunk_rows, rows - first_row)
            [staged] = self._staging.upload([blocks[first_row * row_bytes : (first_row + count) * row_bytes]], [])
            grid = divide_up(count, STRIP_ROWS), divide_up(columns, PANEL_COLUMNS)
            out = packed.after(layouts.matrix_bytes(format, first_row, columns))
            pack(grid, out, staged, count, columns)
        return WeightMatrix(format, rows, columns, packed)

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        return RmsNorm(epsilon, self.memory.copy_of(np.ascontiguousarray(weights, np.float32)))

    def vector(self, values: Floats) -> WeightVector:
        return WeightVector(self.memory.copy_of(np.ascontiguousarray(values, np.float32)))

    def cache(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        key_type: str = "f16",
        value_type: str | None = "f16",
        group: int = 0,
    ) -> LayerKvCache:
        _refuse(f"heads of {head_dim} values", head_dim > layouts.HEAD_DIMS[-1])
        size_bytes = pages * layouts.page_bytes(kv_heads, head_dim, key_type, value_type)
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, self.memory.zeros(size_bytes, np.uint8), group)

    def state(self, slots: int, width: int) -> RecurrentState:
        return RecurrentState(slots, width, self.memory.zeros(slots * width, np.float32))

    def buffer(self, rows: RowCount, width: int) -> DeviceBuffer:
        return DeviceBuffer(rows, width, self.memory.zeros(rows.capacity * width, np.float32))

    def write(self, buffer: DeviceBuffer, values: Floats) -> None:
        self.memory.write(buffer.data, np.ascontiguousarray(values))

    def read(self, buffer: DeviceBuffer) -> Floats:
        values = np.empty((buffer.rows.count, buffer.width), np.float32)
        self.memory.read(values, buffer.data)
        return values

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        with self._recording() as step:
            operations()
        return step.run

    def embed(self, out: DeviceBuffer, table: WeightMatrix, batch: ForwardBatch, scale: float = 1.0) -> None:
        kernel = self._kernels[matmul_variant(table.format)]["embed"]
        with self._operation() as step:
            arguments = (
                out.data,
                self._row_count(out.rows),
                out.width,
                table.data,
                self._codebooks.get(table.format),
                self._batch_field(batch, batch.tokens),
                self._sampled_tokens_for(batch),
                float(scale),
            )
            step.add_launch(out.rows, lambda rows: kernel((rows, divide_up(out.width, PANEL_COLUMNS)), *arguments))

    def project(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        matrices: Sequence[WeightMatrix],
        norm: RmsNorm | None = None,
        add: bool = False,
        bias: WeightVector | None = None,
        cap: float = 0.0,
    ) -> None:
        with self._operation() as step:
            column = 0
            epilogue: Epilogue = "add" if add else "write"
            for format, neighbours in groupby(matrices, lambda matrix: matrix.format):
                same_format = list(neighbours)
                self._prepare(step, format, x, norm)
                self._multiply(step, out, column, same_format, epilogue, bias, cap)
                column += sum(matrix.rows for matrix in same_format)

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Gating = "silu",
        bias: WeightVector | None = None,
    ) -> None:
        if activation not in ("silu", "gelu"):
            _refuse(f"the gating {activation}")
            return
        with self._operation() as step:
            self.project(out, x, [gate], norm, bias=bias)
            if up.format != gate.format:
                self._prepare(step, up.format, x, norm)
            self._multiply(step, out, 0, [up], activation, bias and WeightVector(bias.data.after(out.width)))

    def project_heads(self, out: Columns, x: Columns, stack: WeightMatrix) -> None:
        _refuse("project_heads")

    def normalize(self, out: Columns, x: Columns, norm: RmsNorm | LayerNorm, add: bool = False) -> None:
        if isinstance(norm, LayerNorm) or not x.width == x.buffer.width == out.buffer.width:
            _refuse("a layer norm, or a norm of part of a row")
            return
        kernel = self._kernels[ROW_KERNELS]["normalize"]
        with self._operation() as step:
            row_count = self._row_count(out.buffer.rows)
            arguments = out.buffer.data, row_count, out.width, x.buffer.data, norm.data, norm.epsilon, add
            step.add_launch(out.buffer.rows, lambda rows: kernel((rows,), *arguments))

    def combine(
        self, out: Columns, x: Columns, mode: CombineMode, activation: Activation = "identity", factor: float = 1.0
    ) -> None:
        _refuse("combine")

    def route(self, routing: DeviceBuffer, logits: DeviceBuffer, rule: RoutingRule) -> None:
        _refuse("any routing but a renormalised softmax", rule != RoutingRule(rule.experts_per_token))
        kernel = self._kernels[EXPERT_KERNELS]["choose_experts"]
        with self._operation() as step:
            arguments = routing.data, logits.data, self._row_count(logits.rows), logits.width, rule.experts_per_token
            step.add_launch(logits.rows, lambda rows: kernel((rows,), *arguments))

    def mix_experts(
        self, out: DeviceBuffer, x: DeviceBuffer, routing: DeviceBuffer, experts: ExpertWeights, add: bool = True
    ) -> None:
        _refuse("experts with biases or without SiLU", experts.biases or experts.gating != "silu")
        _refuse("experts that do not add", not add)
        with self._operation() as step:
            launcher = ExpertsLauncher(self._kernels, self._codebooks, out.data, self._device_rows(x), routing, experts)
            self._reserve_scratch(launcher.scratch_bytes)
            step.add_launch(x.rows, lambda rows: launcher.launch(self._scratch, rows))

    def rotate(self, heads: Columns, rope: Rope, batch: ForwardBatch, norm: RmsNorm | None = None) -> None:
        _refuse("rotate")

    def attend_unpaged(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        head_dim: int,
        scale: float,
        batch: ForwardBatch,
        mask: UnpagedMask = "bidirectional",
        window: int = 0,
    ) -> None:
        _refuse("attend_unpaged")

    def convolve(
        self,
        out: DeviceBuffer,
        x: Columns,
        taps: WeightVector,
        state: RecurrentState,
        batch: ForwardBatch,
        activation: Activation = "identity",
    ) -> None:
        _refuse("convolve")

    def delta_net(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        gates: Columns,
        weights: DeltaNetWeights,
        state: RecurrentState,
        batch: ForwardBatch,
    ) -> None:
        _refuse("delta_net")

    def rope_store(
        self, qkv: DeviceBuffer, cache: LayerKvCache, rope: Rope, batch: ForwardBatch, norms: HeadNorms | None = None
    ) -> None:
        _refuse("a norm of V", norms and len(norms) > 2)
        _refuse("scales of Q by position", rope.query_scales is not None)
        kernel = self._attention_kernels(cache)["rope_store"]
        qkv_heads = qkv.width // cache.head_dim
        query_heads = qkv_heads - 2 * cache.kv_heads
        head_blocks = divide_up(qkv_heads, _ATTENTION_WARPS)
        device_rope = self._device_rope(rope)
        query_norm, key_norm = norms[:2] if norms else (None, None)
        with self._operation() as step:
            arguments = (
                qkv.data,
                self._row_count(qkv.rows),
                query_heads,
                cache.kv_heads,
                cache.head_dim,
                query_norm.data if query_norm else None,
                key_norm.data if key_norm else None,
                query_norm.epsilon if query_norm else 0.0,
                device_rope.table,
                len(rope.frequencies),
                int(rope.is_neox_style),
                device_rope.streams,
                self._batch_field(batch, batch.mrope_positions),
                batch.rows.capacity,
                cache.data,
                self._batch_field(batch, batch.positions),
                self._batch_field(batch, batch.sequence_indices),
                self._page_tables(batch, cache),
            )
            step.add_launch(qkv.rows, lambda rows: kernel((rows, head_blocks), *arguments))

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        kernel = self._attention_kernels(cache)["fetch"]
        threads = layouts.padded_head_dim(cache.head_dim)
        with self._operation() as step:
            arguments = (
                qkv.data,
                self._row_count(qkv.rows),
                qkv.width,
                cache.head_dim,
                cache.data,
                self._batch_field(source, source.positions),
                self._batch_field(source, source.sequence_indices),
                self._page_tables(source, cache),
            )
            step.add_launch(qkv.rows, lambda rows: kernel((rows, cache.kv_heads), *arguments, threads=threads))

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
        _refuse("attention sinks", sinks)
        _refuse(f"the mask {mask}", mask != "causal")
        _refuse("attention from Q alone", qkv.width != out.width + cache.stored_heads * cache.head_dim)
        kernels = self._attention_kernels(cache)
        group_size = out.width // cache.head_dim // cache.kv_heads  # the query heads that share a KV head
        tiles_per_row = divide_up(group_size, layouts.TILE_QUERIES)
        split_tasks = layouts.max_split_tasks(*batch.page_tables.shape[1:])
        merge_grid = min(split_tasks, _MAX_MERGE_TASK_BLOCKS), cache.kv_heads, min(group_size, _MAX_MERGE_QUERY_BLOCKS)
        merge_threads = layouts.padded_head_dim(cache.head_dim)

        # The kernels' softmax uses exp2, and they cap a score before they scale it.
        log2_scale = float(scale * math.log2(math.e))
        unscaled_cap = float(cap / scale) if cap else 0.0
        window_tokens = min(window or _NO_WINDOW, _NO_WINDOW)
        settings = group_size, cache.head_dim, log2_scale, window_tokens

        with self._operation() as step:
            self._reserve_scratch(
                layouts.attention_scratch_bytes(cache.kv_heads, cache.head_dim, *batch.page_tables.shape[1:])
            )
            task_list = self._step_input(
                (batch, group_size),
                layouts.attention_task_list_ints(group_size, batch.rows.capacity, *batch.page_tables.shape[1:]),
                lambda ints: list_attention_tasks(ints, batch, group_size),
            )
            positions = self._batch_field(batch, batch.positions)
            page_tables = self._page_tables(batch, cache)

            def launch(rows: int) -> None:
                partials = self._scratch.viewed_as(np.float32)
                max_tasks = split_tasks + rows * tiles_per_row
                grid = min(divide_up(max_tasks, _ATTENTION_WARPS), _MAX_ATTENTION_BLOCKS), cache.kv_heads
                kernels["attend"](
                    grid,
                    out.data,
                    qkv.data,
                    *settings,
                    unscaled_cap,
                    cache.data,
                    positions,
                    page_tables,
                    task_list,
                    partials,
                )
                kernels["merge_splits"](
                    merge_grid, out.data, *settings, positions, task_list, partials, threads=merge_threads
                )

            step.add_launch(out.rows, launch)

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch, indices: Ints | None = None) -> None:
        indices = batch.output_rows if indices is None else indices
        kernel = self._kernels[ROW_KERNELS]["gather"]
        with self._operation() as step:
            row_count = self._row_count(out.rows)
            arguments = out.data, row_count, out.width, x.data, self._batch_field(batch, indices)
            step.add_launch(
                out.rows, lambda rows: kernel((rows, divide_up(out.width, ELEMENTWISE_THREADS)), *arguments)
            )

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> CudaSampler:
        return CudaSampler(self.gpu, self.memory, self._kernels, logits, self._sampled_tokens_for(batch))

    def _sampled_tokens_for(self, batch: ForwardBatch) -> DeviceArray:
        if batch not in self._sampled_tokens:
            self._sampled_tokens[batch] = self.memory.zeros(sampled_token_words(batch.outputs.capacity), np.int32)
        return self._sampled_tokens[batch]

    def _prepare(self, step: RecordedStep, format: str, x: DeviceBuffer, norm: RmsNorm | None) -> None:
        """Norm `x` into the scratch space, in the form that weights of `format` multiply."""
        matmul = self._matmul(format)
        x_rows = self._device_rows(x)
        self._reserve_scratch(layouts.matmul_scratch_bytes(format, x.rows.capacity, x.width))
        step.add_launch(x.rows, lambda rows: matmul.prepare(self._scratch, rows, x_rows, norm))

    def _multiply(
        self,
        step: RecordedStep,
        out: DeviceBuffer,
        column: int,
        matrices: list[WeightMatrix],
        epilogue: Epilogue,
        bias: WeightVector | None = None,
        cap: float = 0.0,
    ) -> None:
        """Multiply the activations from the last `_prepare` by matrices of one format, into `out` from `column` on."""
        matmul = self._matmul(matrices[0].format)
        out_rows = self._device_rows(out, column)
        own_bias = bias.data.after(column) if bias else None
        step.add_launch(
            out.rows, lambda rows: matmul.multiply(out_rows, rows, self._scratch, matrices, epilogue, own_bias, cap)
        )

    def _matmul(self, format: str) -> MatmulLauncher:
        return MatmulLauncher(self._kernels, format, self._codebooks.get(format))

    def _device_rows(self, buffer: DeviceBuffer, column: int = 0) -> DeviceRows:
        return DeviceRows(buffer.data.after(column), buffer.width, self._row_count(buffer.rows))

    def _device_rope(self, rope: Rope) -> _DeviceRope:
        """Upload a `Rope`'s arrays, once for all the layers that share it."""
        if rope not in self._ropes:
            streams = None if rope.mrope_axes is None else self.memory.copy_of(rope.mrope_axes)
            self._ropes[rope] = _DeviceRope(self.memory.copy_of(rope.table), streams)
        return self._ropes[rope]

    def _attention_kernels(self, cache: LayerKvCache) -> dict[str, CudaKernel]:
        _refuse("a latent cache", cache.is_latent)
        return self._kernels[attention_variant(cache.head_dim, cache.key_type, cache.value_type or "")]

    @contextmanager
    def _recording(self) -> Iterator[RecordedStep]:
        """Collect the operations of a `with` block in a new step, and then allocate the scratch space they reserved."""
        step = RecordedStep(self.gpu)
        self._recording_step = step
        try:
            yield step
        finally:
            self._recording_step = None
        if self._reserved_scratch_bytes > self._scratch.size:  # The old space stays, for graphs that hold its address.
            self._scratch = self.memory.zeros(self._reserved_scratch_bytes, np.uint8)

    @contextmanager
    def _operation(self) -> Iterator[RecordedStep]:
        """Yield the step that is being recorded, or else a new step that runs as soon as the `with` block ends."""
        if self._recording_step:
            yield self._recording_step
            return
        with self._recording() as step:
            yield step
        step.run_eagerly()

    def _reserve_scratch(self, size_bytes: int) -> None:
        self._reserved_scratch_bytes = max(self._reserved_scratch_bytes, size_bytes)

    def _step_input(self, key: Hashable, size: int, fill: FillInput) -> DeviceArray:
        """Return the device array that `fill` refreshes before each run of this step. One `key` has one array."""
        if key not in self._step_inputs:
            self._step_inputs[key] = StepInput(self.gpu, self.memory, size, fill)
        step_input = self._step_inputs[key]
        if self._recording_step:
            self._recording_step.add_input(step_input)
        return step_input.array

    def _batch_field(self, batch: ForwardBatch, field: Ints) -> DeviceArray:
        """Return the device's copy of one of a batch's arrays."""
        size = layouts.batch_ints(batch)
        device_batch = self._step_input(batch, size, partial(write_batch, batch))
        return locate_batch_field(device_batch, batch, field)

    def _page_tables(self, batch: ForwardBatch, cache: LayerKvCache) -> DeviceArray:
        """Return the device's copy of the page tables of a cache's group. Each earlier group's has a length first."""
        return self._batch_field(batch, batch.page_tables[cache.group]).after(cache.group)

    def _row_count(self, rows: RowCount) -> DeviceArray:
        """Return the device's copy of `rows.count`, as int32 [1]."""
        return self._step_input(rows, 1, partial(write_row_count, rows))
