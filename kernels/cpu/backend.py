"""`Backend` over the C kernels. A recorded step is one list of operations, run by one call without the GIL."""

import os
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import (
    MAX_CANDIDATES,
    MAX_HEAD_DIM,
    Activation,
    Batch,
    Bias,
    Buffer,
    Cache,
    Experts,
    Floats,
    Ints,
    Matrix,
    Norm,
    Rows,
)
from treadle.kernels.codebooks import CODEBOOK_FORMATS
from treadle.kernels.cpu.codebooks import packed_codebook
from treadle.kernels.cpu.free_rows import cpu_free_rows
from treadle.kernels.cpu.library import load_library
from treadle.kernels.cpu.memory import Arena, untouched
from treadle.kernels.host.history import History
from treadle.kernels.rope import Rope

_ARRAY_TYPES: dict[object, str] = {
    np.dtype("f4"): "float[]",
    np.dtype("i4"): "int32_t[]",
    np.dtype("u2"): "uint16_t[]",
    np.dtype("u1"): "uint8_t[]",
}


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    ffi, library = load_library()
    names = takewhile(bool, map(library.treadle_instruction_set, count()))
    return [os.fsdecode(ffi.string(name)) for name in names]


def matrix_bytes(format: str, rows: int, columns: int) -> int:
    _, library = load_library()
    return int(library.treadle_matrix_bytes(getattr(library, format), rows, columns))


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str) -> int:
    _, library = load_library()
    formats = (getattr(library, each.upper()) for each in (key_type, value_type))
    return int(library.treadle_page_bytes(kv_heads, head_dim, *formats))


class CpuBackend:
    device = "cpu"
    slowest_flops = 1e9
    warm_up_rows: tuple[int, ...] = ()

    def __init__(self, threads: int, kernels: str) -> None:
        self.kernels = kernels
        self.free_rows = cpu_free_rows(threads)
        self._ffi, self._library = load_library()
        if kernels not in instruction_sets():
            raise ValueError(f"this processor cannot run the {kernels} kernels")
        device = self._library.treadle_open(kernels.encode(), threads)
        if not device:
            raise OSError(f"cannot start {threads} threads")
        self._device = self._ffi.gc(device, self._library.treadle_close)
        self._weights = Arena()
        self._recording: list[tuple[int, Any]] | None = None
        self._in_use: list[object] = []  # the arrays that operations not yet run point into

    def close(self) -> None:
        self._ffi.release(self._device)

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> Matrix:
        rows, columns = shape
        if blocks.size != rows * self._library.treadle_row_bytes(getattr(self._library, format), columns):
            raise ValueError(f"{blocks.size} bytes are not a {format} matrix of {rows} by {columns}")
        matrix = Matrix(format, rows, columns, self._weights.take(matrix_bytes(format, rows, columns)))
        self._submit("pack", out=self._matrix(matrix), blocks=self._pointer(blocks))
        return matrix

    def norm(self, weights: Floats, epsilon: float) -> Norm:
        return Norm(epsilon, np.array(weights, np.float32))

    def bias(self, values: Floats) -> Bias:
        return Bias(np.array(values, np.float32))

    def cache(self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16") -> Cache:
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head of {head_dim} values is more than {MAX_HEAD_DIM}")
        size = pages * page_bytes(kv_heads, head_dim, key_type, value_type)
        return Cache(kv_heads, head_dim, key_type, value_type, untouched(size))

    def buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(rows, width, untouched(4 * rows.capacity * width).view(np.float32).reshape(-1, width))

    def write(self, buffer: Buffer, values: Floats) -> None:
        buffer.data[: len(values)] = values

    def read(self, buffer: Buffer) -> Floats:
        return np.array(buffer.data[: buffer.rows.count])

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        recorded: list[tuple[int, Any]] = []
        self._recording = recorded
        try:
            operations()
        finally:
            self._recording = None
        return self._program(recorded)

    def embed(self, out: Buffer, table: Matrix, batch: Batch, scale: float = 1.0) -> None:
        self._submit("embed", out=self._buffer(out), table=self._matrix(table), batch=self._batch(batch))
        if scale != 1:
            self._submit("scale", x=self._buffer(out), factor=scale)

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
        mode = self._library.PROJECT_ADD if add else self._library.PROJECT_WRITE
        self._project(
            out, x, matrices, norm, mode=mode, bias=self._pointer(bias.data) if bias else self._ffi.NULL, cap=cap
        )

    def project_gated(
        self,
        out: Buffer,
        x: Buffer,
        gate: Matrix,
        up: Matrix,
        norm: Norm | None = None,
        activation: Activation = "silu",
    ) -> None:
        mode = self._library.PROJECT_GATED_GELU if activation == "gelu" else self._library.PROJECT_GATED
        self._project(out, x, [gate, up], norm, mode=mode)

    def add_normed(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        self._submit("add_normed", out=self._buffer(out), x=self._buffer(x), **self._norm(norm))

    def add_experts(self, x: Buffer, experts: Experts, norm: Norm) -> None:
        matrices = {name: self._matrix(getattr(experts, name)) for name in ("router", "gate", "up", "down")}
        self._submit("experts", x=self._buffer(x), used=experts.used, **matrices, **self._norm(norm))

    def rope_store(
        self, qkv: Buffer, cache: Cache, rope: Rope, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> None:
        self._submit(
            "rope_store",
            qkv=self._buffer(qkv),
            cache=self._cache(cache),
            table=self._pointer(rope.table),
            pairs=len(rope.frequencies),
            halves=rope.halves,
            streams=self._ffi.NULL if rope.streams is None else self._pointer(rope.streams),
            q_norm=self._pointer(norms[0].data) if norms else self._ffi.NULL,
            k_norm=self._pointer(norms[1].data) if norms else self._ffi.NULL,
            epsilon=norms[0].epsilon if norms else 0,
            batch=self._batch(batch),
        )

    def fetch(self, qkv: Buffer, cache: Cache, source: Batch) -> None:
        self._submit("fetch", qkv=self._buffer(qkv), cache=self._cache(cache), source=self._batch(source))

    def attend(
        self, out: Buffer, qkv: Buffer, cache: Cache, scale: float, batch: Batch, window: int = 0, cap: float = 0.0
    ) -> None:
        self._submit(
            "attend",
            out=self._buffer(out),
            qkv=self._buffer(qkv),
            cache=self._cache(cache),
            scale=scale,
            window=window,
            cap=cap,
            batch=self._batch(batch),
        )

    def gather(self, out: Buffer, x: Buffer, batch: Batch) -> None:
        self._submit("gather", out=self._buffer(out), x=self._buffer(x), batch=self._batch(batch))

    def copy_rows(self, out: Buffer, logits: Buffer, rows: Ints) -> None:
        for row in rows.tolist():
            out.data[row] = logits.data[row]

    def read_row(self, logits: Buffer, row: int) -> Floats:
        return np.array(logits.data[row])

    def guide(self, logits: Buffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        self._for_rows("guide", logits, rows, negative_rows=negative_rows, scales=scales)

    def mask(self, logits: Buffer, rows: Ints, allowed: Ints) -> None:
        if allowed.shape != (len(rows), -(-logits.width // 32)):
            raise ValueError(f"masks of shape {allowed.shape} do not fit {len(rows)} rows of {logits.width}")
        self._for_rows("mask", logits, rows, allowed=allowed)

    def edit(self, logits: Buffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        self._for_rows("edit", logits, rows, tokens=tokens, divisors=divisors, biases=biases)

    def divide(self, logits: Buffer, rows: Ints, divisors: Floats) -> None:
        self._for_rows("divide", logits, rows, divisors=divisors)

    def cut(self, logits: Buffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        self._for_rows("cut", logits, rows, top_k=top_k, top_p=top_p, depths=depths, min_keep=min_keep)

    def pick(self, logits: Buffer, rows: Ints, tokens: Ints) -> Floats:
        return np.asarray(logits.data[rows, tokens])

    def log_sum_exp(self, logits: Buffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._for_rows("log_sum_exp", logits, rows, out=out)
        return out

    def deviation(self, logits: Buffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._for_rows("deviation", logits, rows, out=out)
        return out

    def top_k(
        self, logits: Buffer, rows: Ints, k: int, histories: Sequence[History | None] = ()
    ) -> tuple[Ints, Floats]:
        """A row with a history also gets the stages of its `Fusion`, and those before the cut change `logits`."""
        if not 1 <= k <= MAX_CANDIDATES:
            raise ValueError(f"k is {k}, but must be from 1 to {MAX_CANDIDATES}")
        tokens, values = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
        null = self._ffi.NULL
        handles = self._ffi.new("struct history *[]", [each.handle if each else null for each in histories])
        self._for_rows(
            "top_k", logits, rows, k=k, tokens=tokens, values=values, histories=handles if histories else null
        )
        return tokens, values

    def draw(self, logits: Buffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.empty(len(rows), np.int32)
        self._for_rows("draw", logits, rows, uniforms=uniforms, tokens=tokens)
        return tokens

    def _for_rows(self, name: str, logits: Buffer, rows: Ints, **arguments: object) -> None:
        fields = {key: self._pointer(each) if isinstance(each, np.ndarray) else each for key, each in arguments.items()}
        self._submit(name, logits=(self._pointer(logits.data), logits.width, self._pointer(rows), len(rows)), **fields)

    def _project(self, out: Buffer, x: Buffer, matrices: Sequence[Matrix], norm: Norm | None, **more: object) -> None:
        self._submit(
            "project",
            out=self._buffer(out),
            x=self._buffer(x),
            matrices=[self._matrix(matrix) for matrix in matrices],
            matrix_count=len(matrices),
            **self._norm(norm),
            **more,
        )

    def _submit(self, name: str, **arguments: object) -> None:
        operation = getattr(self._library, f"OP_{name.upper()}"), self._ffi.new(f"struct {name}_op *", arguments)
        if self._recording is None:
            self._program([operation])()
        else:
            self._recording.append(operation)

    def _program(self, operations: list[tuple[int, Any]]) -> Callable[[], None]:
        array = self._ffi.new("struct op[]", operations)
        kept, self._in_use = (operations, self._in_use), []

        def run(_kept: object = kept) -> None:
            if not self._library.treadle_run(self._device, array, len(array)):
                raise MemoryError("no memory for the kernels' scratch space")

        return run

    # The structs of api.h, as cffi takes them.

    def _pointer(self, array: NDArray[Any]) -> Any:
        """cffi refuses an array with gaps, and a pointer of another type than the struct's."""
        self._in_use.append(array)
        return self._ffi.from_buffer(_ARRAY_TYPES[array.dtype], array)

    def _norm(self, norm: Norm | None) -> dict[str, object]:
        return {"norm": self._pointer(norm.data), "epsilon": norm.epsilon} if norm else {}

    def _buffer(self, buffer: Buffer) -> tuple[object, ...]:
        return self._pointer(buffer.data), self._pointer(buffer.rows.cell), buffer.width

    def _matrix(self, matrix: Matrix) -> tuple[object, ...]:
        format = matrix.format
        codebook = self._pointer(packed_codebook(format)) if format in CODEBOOK_FORMATS else self._ffi.NULL
        return self._pointer(matrix.data), getattr(self._library, format), matrix.rows, matrix.columns, codebook

    def _cache(self, cache: Cache) -> tuple[object, ...]:
        formats = (getattr(self._library, each.upper()) for each in (cache.key_type, cache.value_type))
        return self._pointer(cache.data), cache.kv_heads, cache.head_dim, *formats

    def _batch(self, batch: Batch) -> tuple[object, ...]:
        arrays = batch.tokens, batch.positions, batch.owners, batch.output_rows, batch.starts, batch.pages
        pointers = map(self._pointer, (batch.sequences.cell, *arrays))
        return *pointers, batch.pages.shape[1], self._pointer(batch.streams), batch.rows.capacity
