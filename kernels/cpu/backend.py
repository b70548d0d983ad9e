"""`Backend` over the C kernels. A recorded step is one list of operations, run by one call without the GIL."""

import os
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Activation
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.codebooks import CODEBOOK_FORMATS
from treadle.kernels.cpu.codebooks import packed_codebook
from treadle.kernels.cpu.free_rows import cpu_free_rows
from treadle.kernels.cpu.library import load_library
from treadle.kernels.cpu.memory import WeightArena, allocate_lazily
from treadle.kernels.host.history import TokenHistory
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import MAX_CANDIDATES, mask_words
from treadle.kernels.tensors import (
    MAX_HEAD_DIM,
    Bias,
    DeviceBuffer,
    ExpertWeights,
    Floats,
    Ints,
    LayerKvCache,
    RmsNorm,
    RowCount,
    WeightMatrix,
)

_ARRAY_TYPES: dict[object, str] = {
    np.dtype("f4"): "float[]",
    np.dtype("i4"): "int32_t[]",
    np.dtype("u2"): "uint16_t[]",
    np.dtype("u1"): "uint8_t[]",
}


class _CpuOperation(NamedTuple):
    """A `struct op` of api.h."""

    kind: int
    arguments: Any


def instruction_sets() -> list[str]:
    """The instruction sets that have kernels and that this processor runs, best first."""
    ffi, library = load_library()
    names = takewhile(bool, map(library.treadle_instruction_set, count()))
    return [os.fsdecode(ffi.string(name)) for name in names]


def matrix_bytes(format: str, rows: int, columns: int) -> int:
    """The size of a matrix once it is packed for the kernels."""
    _, library = load_library()
    return int(library.treadle_matrix_bytes(getattr(library, format), rows, columns))


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str) -> int:
    """The size of one page of one layer's KV cache."""
    _, library = load_library()
    return int(library.treadle_page_bytes(kv_heads, head_dim, _cache_format(key_type), _cache_format(value_type)))


def _cache_format(cache_type: str) -> int:
    """The `enum format` for one of `KV_CACHE_TYPES`."""
    _, library = load_library()
    return int(getattr(library, cache_type.upper()))


class CpuBackend:
    """Runs the operations on a pool of threads, with the kernels of one instruction set.

    `Backend` and `SamplingBackend` say what each operation does.
    """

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
        self._weights = WeightArena()
        self._recording: list[_CpuOperation] | None = None
        self._in_use: list[object] = []  # what the operations since the last `_compile` point into

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> None:
        return None

    def close(self) -> None:
        self._ffi.release(self._device)

    # Memory.

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        rows, columns = shape
        if blocks.size != rows * self._library.treadle_row_bytes(getattr(self._library, format), columns):
            raise ValueError(f"{blocks.size} bytes are not a {format} matrix of {rows} by {columns}")
        matrix = WeightMatrix(format, rows, columns, self._weights.allocate(matrix_bytes(format, rows, columns)))
        self._submit("pack", out=self._matrix_struct(matrix), blocks=self._pointer(blocks))
        return matrix

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        return RmsNorm(epsilon, np.array(weights, np.float32))

    def bias(self, values: Floats) -> Bias:
        return Bias(np.array(values, np.float32))

    def cache(
        self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16"
    ) -> LayerKvCache:
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head of {head_dim} values is more than {MAX_HEAD_DIM}")
        size_bytes = pages * page_bytes(kv_heads, head_dim, key_type, value_type)
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, allocate_lazily(size_bytes))

    def buffer(self, rows: RowCount, width: int) -> DeviceBuffer:
        memory = allocate_lazily(rows.capacity * width * np.float32().itemsize)
        return DeviceBuffer(rows, width, memory.view(np.float32).reshape(-1, width))

    def write(self, buffer: DeviceBuffer, values: Floats) -> None:
        buffer.data[: len(values)] = values

    def read(self, buffer: DeviceBuffer) -> Floats:
        return np.array(buffer.data[: buffer.rows.count])

    # The forward pass.

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        recorded: list[_CpuOperation] = []
        self._recording = recorded
        try:
            operations()
        finally:
            self._recording = None
        return self._compile(recorded)

    def embed(self, out: DeviceBuffer, table: WeightMatrix, batch: ForwardBatch, scale: float = 1.0) -> None:
        self._submit(
            "embed", out=self._buffer_struct(out), table=self._matrix_struct(table), batch=self._batch_struct(batch)
        )
        if scale != 1:
            self._submit("scale", x=self._buffer_struct(out), factor=scale)

    def project(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        matrices: Sequence[WeightMatrix],
        norm: RmsNorm | None = None,
        add: bool = False,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        mode = self._library.PROJECT_ADD if add else self._library.PROJECT_WRITE
        bias_pointer = self._pointer(bias.data) if bias else self._ffi.NULL
        self._project(out, x, matrices, norm, mode=mode, bias=bias_pointer, cap=cap)

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Activation = "silu",
    ) -> None:
        mode = self._library.PROJECT_GATED_GELU if activation == "gelu" else self._library.PROJECT_GATED
        self._project(out, x, [gate, up], norm, mode=mode)

    def add_normed(self, out: DeviceBuffer, x: DeviceBuffer, norm: RmsNorm) -> None:
        self._submit("add_normed", out=self._buffer_struct(out), x=self._buffer_struct(x), **self._norm_fields(norm))

    def add_experts(self, x: DeviceBuffer, experts: ExpertWeights, norm: RmsNorm) -> None:
        self._submit(
            "experts",
            x=self._buffer_struct(x),
            router=self._matrix_struct(experts.router),
            gate=self._matrix_struct(experts.gate),
            up=self._matrix_struct(experts.up),
            down=self._matrix_struct(experts.down),
            used=experts.experts_per_token,
            **self._norm_fields(norm),
        )

    def rope_store(
        self,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        rope: Rope,
        batch: ForwardBatch,
        norms: tuple[RmsNorm, RmsNorm] | None = None,
    ) -> None:
        self._submit(
            "rope_store",
            qkv=self._buffer_struct(qkv),
            cache=self._cache_struct(cache),
            table=self._pointer(rope.table),
            pairs=len(rope.frequencies),
            halves=rope.is_neox_style,
            streams=self._ffi.NULL if rope.mrope_axes is None else self._pointer(rope.mrope_axes),
            q_norm=self._pointer(norms[0].data) if norms else self._ffi.NULL,
            k_norm=self._pointer(norms[1].data) if norms else self._ffi.NULL,
            epsilon=norms[0].epsilon if norms else 0,
            batch=self._batch_struct(batch),
        )

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        self._submit(
            "fetch", qkv=self._buffer_struct(qkv), cache=self._cache_struct(cache), source=self._batch_struct(source)
        )

    def attend(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        scale: float,
        batch: ForwardBatch,
        window: int = 0,
        cap: float = 0.0,
    ) -> None:
        self._submit(
            "attend",
            out=self._buffer_struct(out),
            qkv=self._buffer_struct(qkv),
            cache=self._cache_struct(cache),
            scale=scale,
            window=window,
            cap=cap,
            batch=self._batch_struct(batch),
        )

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch) -> None:
        self._submit("gather", out=self._buffer_struct(out), x=self._buffer_struct(x), batch=self._batch_struct(batch))

    # Sampling.

    def copy_rows(self, out: DeviceBuffer, logits: DeviceBuffer, rows: Ints) -> None:
        for row in rows.tolist():
            out.data[row] = logits.data[row]

    def read_row(self, logits: DeviceBuffer, row: int) -> Floats:
        return np.array(logits.data[row])

    def guide(self, logits: DeviceBuffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        self._submit_for_rows("guide", logits, rows, negative_rows=negative_rows, scales=scales)

    def mask(self, logits: DeviceBuffer, rows: Ints, allowed: Ints) -> None:
        if allowed.shape != (len(rows), mask_words(logits.width)):
            raise ValueError(f"masks of shape {allowed.shape} do not fit {len(rows)} rows of {logits.width}")
        self._submit_for_rows("mask", logits, rows, allowed=allowed)

    def edit(self, logits: DeviceBuffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        self._submit_for_rows("edit", logits, rows, tokens=tokens, divisors=divisors, biases=biases)

    def divide(self, logits: DeviceBuffer, rows: Ints, divisors: Floats) -> None:
        self._submit_for_rows("divide", logits, rows, divisors=divisors)

    def cut(self, logits: DeviceBuffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        self._submit_for_rows("cut", logits, rows, top_k=top_k, top_p=top_p, depths=depths, min_keep=min_keep)

    def pick(self, logits: DeviceBuffer, rows: Ints, tokens: Ints) -> Floats:
        return np.asarray(logits.data[rows, tokens])

    def log_sum_exp(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._submit_for_rows("log_sum_exp", logits, rows, out=out)
        return out

    def deviation(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        out = np.empty(len(rows), np.float32)
        self._submit_for_rows("deviation", logits, rows, out=out)
        return out

    def top_k(self, logits: DeviceBuffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        return self._top_k(logits, rows, k, self._ffi.NULL)

    def fused_top_k(
        self, logits: DeviceBuffer, rows: Ints, k: int, histories: Sequence[TokenHistory | None]
    ) -> tuple[Ints, Floats]:
        """Top-k with the penalties applied on the way, as a `FusedTopK`. They need no pass of their own over a row."""
        null = self._ffi.NULL
        handles = [history.handle if history else null for history in histories]
        return self._top_k(logits, rows, k, self._ffi.new("struct history *[]", handles))

    def draw(self, logits: DeviceBuffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.empty(len(rows), np.int32)
        self._submit_for_rows("draw", logits, rows, uniforms=uniforms, tokens=tokens)
        return tokens

    # Submitting operations.

    def _top_k(self, logits: DeviceBuffer, rows: Ints, k: int, history_handles: Any) -> tuple[Ints, Floats]:
        if not 1 <= k <= MAX_CANDIDATES:
            raise ValueError(f"k is {k}, but must be from 1 to {MAX_CANDIDATES}")
        tokens = np.empty((len(rows), k), np.int32)
        values = np.empty((len(rows), k), np.float32)
        self._submit_for_rows("top_k", logits, rows, k=k, tokens=tokens, values=values, histories=history_handles)
        return tokens, values

    def _submit_for_rows(self, name: str, logits: DeviceBuffer, rows: Ints, **arguments: object) -> None:
        """Submit an operation on some rows of logits. The arrays among its arguments become pointers."""
        fields = {
            field: self._pointer(value) if isinstance(value, np.ndarray) else value
            for field, value in arguments.items()
        }
        logits_struct = self._pointer(logits.data), logits.width, self._pointer(rows), len(rows)
        self._submit(name, logits=logits_struct, **fields)

    def _project(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        matrices: Sequence[WeightMatrix],
        norm: RmsNorm | None,
        **fields: object,
    ) -> None:
        self._submit(
            "project",
            out=self._buffer_struct(out),
            x=self._buffer_struct(x),
            matrices=[self._matrix_struct(matrix) for matrix in matrices],
            matrix_count=len(matrices),
            **self._norm_fields(norm),
            **fields,
        )

    def _submit(self, name: str, **fields: object) -> None:
        """Run the operation whose arguments are a `struct NAME_op` with these fields, or add it to the recording."""
        kind = getattr(self._library, f"OP_{name.upper()}")
        operation = _CpuOperation(kind, self._ffi.new(f"struct {name}_op *", fields))
        if self._recording is None:
            self._compile([operation])()
        else:
            self._recording.append(operation)

    def _compile(self, operations: list[_CpuOperation]) -> Callable[[], None]:
        """Return a function that runs the operations. It keeps their arrays alive, which C pointers alone would not."""
        array = self._ffi.new("struct op[]", operations)
        referents = operations, self._in_use
        self._in_use = []

        def run(_referents: object = referents) -> None:
            if not self._library.treadle_run(self._device, array, len(array)):
                raise MemoryError("no memory for the kernels' scratch space")

        return run

    # The structs of api.h, as cffi takes them: a tuple has a struct's fields in order.

    def _pointer(self, array: NDArray[Any]) -> Any:
        """A pointer to the array's data. cffi refuses an array that is not contiguous, or has the wrong dtype."""
        self._in_use.append(array)
        return self._ffi.from_buffer(_ARRAY_TYPES[array.dtype], array)

    def _norm_fields(self, norm: RmsNorm | None) -> dict[str, object]:
        return {"norm": self._pointer(norm.data), "epsilon": norm.epsilon} if norm else {}

    def _buffer_struct(self, buffer: DeviceBuffer) -> tuple[object, ...]:
        return self._pointer(buffer.data), self._pointer(buffer.rows.storage), buffer.width

    def _matrix_struct(self, matrix: WeightMatrix) -> tuple[object, ...]:
        format = matrix.format
        codebook = self._pointer(packed_codebook(format)) if format in CODEBOOK_FORMATS else self._ffi.NULL
        return self._pointer(matrix.data), getattr(self._library, format), matrix.rows, matrix.columns, codebook

    def _cache_struct(self, cache: LayerKvCache) -> tuple[object, ...]:
        key_format = _cache_format(cache.key_type)
        value_format = _cache_format(cache.value_type)
        return self._pointer(cache.data), cache.kv_heads, cache.head_dim, key_format, value_format

    def _batch_struct(self, batch: ForwardBatch) -> tuple[object, ...]:
        max_pages = batch.page_tables.shape[1]
        return (
            self._pointer(batch.sequences.storage),
            self._pointer(batch.tokens),
            self._pointer(batch.positions),
            self._pointer(batch.sequence_indices),
            self._pointer(batch.output_rows),
            self._pointer(batch.query_starts),
            self._pointer(batch.page_tables),
            max_pages,
            self._pointer(batch.mrope_positions),
            batch.rows.capacity,
        )
