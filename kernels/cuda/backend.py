"""`Backend` on one GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from math import e, log2

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Activation, Batch, Bias, Buffer, Cache, Experts, Floats, Ints, Matrix, Norm, Rows
from treadle.kernels.codebooks import CODEBOOK_FORMATS, codebook
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention_work import list_work
from treadle.kernels.cuda.device import Device
from treadle.kernels.cuda.experts import Mixture
from treadle.kernels.cuda.launcher import Kernel
from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, divide_up
from treadle.kernels.cuda.logits import CudaLogits
from treadle.kernels.cuda.matmul import Matmul, Mode, Table
from treadle.kernels.cuda.memory import Array
from treadle.kernels.cuda.program import FEWEST_GRAPH_ROWS, Mirror, Program, copy_batch, within
from treadle.kernels.rope import Rope

_MAX_ATTENTION_BLOCKS = 1024
_NO_WINDOW = 2**31 - 1


class CudaBackend(CudaLogits):
    """Takes `planned_bytes` in one allocation. Once a step is recorded, running it allocates nothing."""

    device = "cuda"
    kernels = "cuda"
    free_rows = 32  # a cautious estimate
    slowest_flops = 1e11
    warm_up_rows = FEWEST_GRAPH_ROWS
    fused_top_k = None

    def __init__(self, gpu: Device, planned_bytes: int = 0, use_graphs: bool = True) -> None:
        super().__init__(gpu, planned_bytes)
        self._use_graphs = use_graphs
        self._program: Program | None = None
        self._mirrors: dict[Hashable, Mirror] = {}
        self._tables: dict[Rope, tuple[Array, Array | None]] = {}
        self._codebooks: dict[str, Array] = {}  # by format
        self._scratch = Array(0, np.dtype(np.uint8), 0)  # shared by all operations, which run one after another
        self._scratch_bytes = 0

    def close(self) -> None:
        self.gpu.close()

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> Matrix:
        layout, (rows, columns) = layouts.LAYOUTS[format], shape
        row_bytes = columns // layout.block_columns * layout.block_bytes
        if blocks.size != rows * row_bytes:
            raise ValueError(f"{blocks.size} bytes are not a {format} matrix of {rows} by {columns}")
        if format in CODEBOOK_FORMATS and format not in self._codebooks:
            self._codebooks[format] = self.memory.copy_of(codebook(format).view(np.uint32))
        packed = self.memory.zeros(layouts.matrix_bytes(format, rows, columns), np.uint8)
        pack = self._kernels[layouts.matmul_variant(format)]["pack"]
        step = max(1, layouts.STAGING_BYTES // 2 // (STRIP_ROWS * row_bytes)) * STRIP_ROWS
        for first in range(0, rows, step):
            count = min(step, rows - first)
            [staged] = self._staging.place([blocks[first * row_bytes : (first + count) * row_bytes]], [])
            grid = divide_up(count, STRIP_ROWS), divide_up(columns, PANEL_COLUMNS)
            out = packed.after(layouts.matrix_bytes(format, first, columns))
            pack(grid, out, staged, count, columns)
        return Matrix(format, rows, columns, packed)

    def norm(self, weights: Floats, epsilon: float) -> Norm:
        return Norm(epsilon, self.memory.copy_of(np.ascontiguousarray(weights, np.float32)))

    def bias(self, values: Floats) -> Bias:
        return Bias(self.memory.copy_of(np.ascontiguousarray(values, np.float32)))

    def cache(self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16") -> Cache:
        size = pages * layouts.page_bytes(kv_heads, head_dim, key_type, value_type)
        return Cache(kv_heads, head_dim, key_type, value_type, self.memory.zeros(size, np.uint8))

    def buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(rows, width, self.memory.zeros(rows.capacity * width, np.float32))

    def write(self, buffer: Buffer, values: Floats) -> None:
        self.memory.write(buffer.data, np.ascontiguousarray(values))

    def read(self, buffer: Buffer) -> Floats:
        values = np.empty((buffer.rows.count, buffer.width), np.float32)
        self.memory.read(values, buffer.data)
        return values

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        with self._recording(self._use_graphs) as program:
            operations()
        return program

    def embed(self, out: Buffer, table: Matrix, batch: Batch, scale: float = 1.0) -> None:
        kernel = self._kernels[layouts.matmul_variant(table.format)]["embed"]
        with self._operation() as program:
            arguments = (
                out.data,
                self._count(out.rows),
                out.width,
                table.data,
                self._codebooks.get(table.format),
                self._part(batch, batch.tokens),
                float(scale),
            )
            program.add(out.rows, lambda rows: kernel((rows, divide_up(out.width, PANEL_COLUMNS)), *arguments))

    def project(
        self,
        out: Buffer,
        x: Buffer,
        matrices: Sequence[Matrix],
        norm: Norm | None = None,
        add: bool = False,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        with self._operation() as program:
            column = 0
            for format, alike in groupby(matrices, lambda matrix: matrix.format):
                together = list(alike)
                self._prepare(program, format, x, norm)
                self._multiply(program, out, column, together, "add" if add else "write", bias, cap)
                column += sum(matrix.rows for matrix in together)

    def project_gated(
        self,
        out: Buffer,
        x: Buffer,
        gate: Matrix,
        up: Matrix,
        norm: Norm | None = None,
        activation: Activation = "silu",
    ) -> None:
        with self._operation() as program:
            self.project(out, x, [gate], norm)
            if up.format != gate.format:
                self._prepare(program, up.format, x, norm)
            self._multiply(program, out, 0, [up], activation)

    def add_normed(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        kernel = self._kernels[layouts.ROWS]["add_normed"]
        with self._operation() as program:
            arguments = out.data, self._count(out.rows), out.width, x.data, norm.data, norm.epsilon
            program.add(out.rows, lambda rows: kernel((rows,), *arguments))

    def add_experts(self, x: Buffer, experts: Experts, norm: Norm) -> None:
        with self._operation() as program:
            mixture = Mixture(self._kernels, self._codebooks, self._table(x), x.rows.capacity, experts, norm)
            self._need_scratch(mixture.scratch_bytes)
            program.add(x.rows, lambda rows: mixture.launch(self._scratch, rows))

    def rope_store(
        self, qkv: Buffer, cache: Cache, rope: Rope, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> None:
        kernel, all_heads = self._attention_kernels(cache)["rope_store"], qkv.width // cache.head_dim
        if rope not in self._tables:
            streams = None if rope.streams is None else self.memory.copy_of(rope.streams)
            self._tables[rope] = self.memory.copy_of(rope.table), streams
        table, streams = self._tables[rope]
        with self._operation() as program:
            arguments = (
                *(qkv.data, self._count(qkv.rows), all_heads - 2 * cache.kv_heads, cache.kv_heads, cache.head_dim),
                *((norms[0].data, norms[1].data, norms[0].epsilon) if norms else (None, None, 0.0)),
                *(table, len(rope.frequencies), int(rope.halves), streams),
                *(self._part(batch, batch.streams), batch.rows.capacity, cache.data),
                *(self._part(batch, part) for part in (batch.positions, batch.owners, batch.pages)),
            )
            program.add(qkv.rows, lambda rows: kernel((rows, divide_up(all_heads, 4)), *arguments))

    def fetch(self, qkv: Buffer, cache: Cache, source: Batch) -> None:
        kernel, threads = self._attention_kernels(cache)["fetch"], layouts.padded_dim(cache.head_dim)
        with self._operation() as program:
            arguments = (
                *(qkv.data, self._count(qkv.rows), qkv.width, cache.head_dim, cache.data),
                *(self._part(source, part) for part in (source.positions, source.owners, source.pages)),
            )
            program.add(qkv.rows, lambda rows: kernel((rows, cache.kv_heads), *arguments, threads=threads))

    def attend(
        self, out: Buffer, qkv: Buffer, cache: Cache, scale: float, batch: Batch, window: int = 0, cap: float = 0.0
    ) -> None:
        kernels, dim = self._attention_kernels(cache), cache.head_dim
        group, split_tasks = out.width // dim // cache.kv_heads, layouts.split_tasks(*batch.pages.shape)
        with self._operation() as program:
            self._need_scratch(layouts.parts_bytes(cache.kv_heads, dim, *batch.pages.shape))
            size = layouts.work_ints(group, batch.rows.capacity, *batch.pages.shape)
            work = self._mirror((batch, group), size, lambda ints: list_work(ints, batch, group))
            positions, tables = self._part(batch, batch.positions), self._part(batch, batch.pages)
            shape = group, dim, float(scale * log2(e)), min(window or _NO_WINDOW, _NO_WINDOW)
            sources = float(cap and cap / scale), cache.data, positions, tables

            def launch(rows: int) -> None:
                parts = self._scratch.viewed_as(np.float32)
                tasks = split_tasks + rows * divide_up(group, layouts.TILE_QUERIES)
                grid: tuple[int, ...] = min(divide_up(tasks, 4), _MAX_ATTENTION_BLOCKS), cache.kv_heads
                kernels["attend"](grid, out.data, qkv.data, *shape, *sources, work, parts)
                grid = min(split_tasks, 64), cache.kv_heads, min(group, 4)
                kernels["merge"](grid, out.data, *shape, positions, work, parts, threads=layouts.padded_dim(dim))

            program.add(out.rows, launch)

    def gather(self, out: Buffer, x: Buffer, batch: Batch) -> None:
        kernel = self._kernels[layouts.ROWS]["gather"]
        with self._operation() as program:
            arguments = out.data, self._count(out.rows), out.width, x.data, self._part(batch, batch.output_rows)
            program.add(out.rows, lambda rows: kernel((rows, divide_up(out.width, 256)), *arguments))

    def _prepare(self, program: Program, format: str, x: Buffer, norm: Norm | None) -> None:
        matmul, table = self._matmul(format), self._table(x)
        self._need_scratch(layouts.inputs_bytes(format, x.rows.capacity, x.width))
        program.add(x.rows, lambda rows: matmul.prepare(self._scratch, rows, table, norm))

    def _multiply(
        self,
        program: Program,
        out: Buffer,
        column: int,
        matrices: list[Matrix],
        mode: Mode,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        """Multiply what was last prepared by matrices of one format."""
        matmul, table = self._matmul(matrices[0].format), self._table(out, column)
        added = bias.data.after(column) if bias else None
        program.add(out.rows, lambda rows: matmul.multiply(table, rows, self._scratch, matrices, mode, added, cap))

    def _matmul(self, format: str) -> Matmul:
        return Matmul(self._kernels, format, self._codebooks.get(format))

    def _table(self, buffer: Buffer, column: int = 0) -> Table:
        return Table(buffer.data.after(column), buffer.width, self._count(buffer.rows))

    def _attention_kernels(self, cache: Cache) -> dict[str, Kernel]:
        return self._kernels[layouts.attention_variant(cache.head_dim, cache.key_type, cache.value_type)]

    @contextmanager
    def _recording(self, use_graphs: bool) -> Iterator[Program]:
        program = self._program = Program(self.gpu, use_graphs)
        try:
            yield program
        finally:
            self._program = None
        if self._scratch_bytes > self._scratch.size:  # The old one stays, for graphs that hold its address.
            self._scratch = self.memory.zeros(self._scratch_bytes, np.uint8)

    @contextmanager
    def _operation(self) -> Iterator[Program]:
        """The program being recorded, or else one that runs as soon as the block ends."""
        if self._program:
            yield self._program
            return
        with self._recording(use_graphs=False) as program:
            yield program
        program()

    def _need_scratch(self, size_bytes: int) -> None:
        self._scratch_bytes = max(self._scratch_bytes, size_bytes)

    def _mirror(self, key: Hashable, size: int, fill: Callable[[Ints], int]) -> Array:
        if key not in self._mirrors:
            self._mirrors[key] = Mirror(self.gpu, self.memory, size, fill)
        if self._program and self._mirrors[key] not in self._program.mirrors:
            self._program.mirrors.append(self._mirrors[key])
        return self._mirrors[key].array

    def _part(self, batch: Batch, part: Ints) -> Array:
        return within(self._mirror(batch, batch.data.size + 1, lambda ints: copy_batch(ints, batch)), batch, part)

    def _count(self, rows: Rows) -> Array:
        def fill(ints: Ints) -> int:
            ints[0] = rows.count
            return 1

        return self._mirror(rows, 1, fill)
