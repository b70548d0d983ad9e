"""`Backend` over the C kernels. A recorded step is one list of operations, run by one call without the GIL."""

import os
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import CombineMode, HeadNorms, PagedMask, UnpagedMask
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.codebooks import CODEBOOK_FORMATS
from treadle.kernels.cpu.codebooks import packed_codebook
from treadle.kernels.cpu.free_rows import cpu_free_rows
from treadle.kernels.cpu.library import load_library
from treadle.kernels.cpu.memory import WeightArena, allocate_lazily
from treadle.kernels.host.history import TokenHistory
from treadle.kernels.lora import LoraBatch, LoraPool, LoraTarget
from treadle.kernels.page_copier import HostPageCopier, PagedMemory
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import MAX_CANDIDATES, mask_words
from treadle.kernels.tensors import (
    LATENT_ALIGNMENT,
    MAX_CONVOLUTION_TAPS,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    Activation,
    Bias,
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


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str | None) -> int:
    """The size of one page of one layer's KV cache. With no `value_type` it is a latent cache."""
    ffi, library = load_library()
    cache = ffi.new("struct cache *", (ffi.NULL, *_cache_shape(kv_heads, head_dim, key_type, value_type)))
    return int(library.treadle_page_bytes(cache))


def _cache_shape(kv_heads: int, head_dim: int, key_type: str, value_type: str | None) -> tuple[int, ...]:
    """The fields of a `struct cache` after its data."""
    return kv_heads, head_dim, _constant(key_type), _constant(value_type or key_type), value_type is None


def _constant(name: str) -> int:
    """The value of one of api.h's enums, such as a type of cache or an activation, from its name in Python."""
    _, library = load_library()
    return int(getattr(library, name.upper()))


def _may_round_to_int16(matrix: WeightMatrix) -> bool:
    return matrix.allows_int16 and matrix.format in ("F16", "BF16")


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
        self._has_fast_int16 = not kernels.startswith("neon")  # NEON multiplies floats at least as fast.
        self._weights = WeightArena()
        self._recording: list[_CpuOperation] | None = None
        self._in_use: list[object] = []  # what the operations since the last `_compile` point into

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> None:
        return None

    def limit_threads(self, threads: int) -> None:
        self._library.treadle_limit_threads(self._device, threads)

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

    def vector(self, values: Floats) -> WeightVector:
        return WeightVector(np.array(values, np.float32))

    def cache(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        key_type: str = "f16",
        value_type: str | None = "f16",
        group: int = 0,
    ) -> LayerKvCache:
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head of {head_dim} values is more than {MAX_HEAD_DIM}")
        if value_type is None and head_dim % LATENT_ALIGNMENT:
            raise ValueError(f"a latent head of {head_dim} values is not a multiple of {LATENT_ALIGNMENT}")
        size_bytes = pages * page_bytes(kv_heads, head_dim, key_type, value_type)
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, allocate_lazily(size_bytes), group)

    def state(self, slots: int, width: int) -> RecurrentState:
        return RecurrentState(slots, width, allocate_lazily(slots * width * np.float32().itemsize).view(np.float32))

    def page_copier(self, layers: Sequence[PagedMemory]) -> HostPageCopier:
        def by_page(layer: PagedMemory) -> NDArray[np.uint8]:
            data: NDArray[np.uint8] = layer.data.view(np.uint8)
            if isinstance(layer, RecurrentState):
                return data.reshape(layer.slots, -1)
            return data.reshape(-1, page_bytes(layer.kv_heads, layer.head_dim, layer.key_type, layer.value_type))

        return HostPageCopier([by_page(layer) for layer in layers])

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
            self.combine(out.columns(), out.columns(), "write", factor=scale)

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
        self._project(out, x, matrices, norm, bias, mode=mode, cap=cap)

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Gating = "silu",
        bias: Bias | None = None,
    ) -> None:
        mode = self._library.PROJECT_GATED
        self._project(out, x, [gate, up], norm, bias, mode=mode, gating=_constant(activation))

    def project_heads(self, out: Columns, x: Columns, stack: WeightMatrix) -> None:
        if out.width % LATENT_ALIGNMENT:
            raise ValueError(f"a head's {out.width} rows are not a multiple of {LATENT_ALIGNMENT}")
        self._submit(
            "project_heads", out=self._columns_struct(out), x=self._columns_struct(x), stack=self._matrix_struct(stack)
        )

    def lora_pool(self, size_bytes: int, batch: LoraBatch) -> LoraPool:
        return LoraPool(batch, allocate_lazily(size_bytes))

    def write_lora(self, pool: LoraPool, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        pool.data[offset_bytes : offset_bytes + len(packed)] = packed

    def lora_shrink(self, low_rank: DeviceBuffer, x: Columns, pool: LoraPool, targets: Sequence[LoraTarget]) -> None:
        fields = self._lora_fields(low_rank, pool, targets)
        self._submit("lora_shrink", x=self._columns_struct(x), factor=1, **fields)

    def lora_look_up(
        self, low_rank: DeviceBuffer, pool: LoraPool, target: LoraTarget, vocab_size: int, scale: float = 1.0
    ) -> None:
        fields = self._lora_fields(low_rank, pool, [target])
        tokens = self._pointer(pool.batch.batch.tokens)
        self._submit("lora_shrink", x={"width": vocab_size}, tokens=tokens, factor=scale, **fields)

    def lora_expand(
        self,
        out: DeviceBuffer,
        low_rank: DeviceBuffer,
        pool: LoraPool,
        targets: Sequence[LoraTarget],
        bias: WeightVector | None = None,
        add: bool = False,
    ) -> None:
        fields = self._lora_fields(low_rank, pool, targets)
        self._submit("lora_expand", out=self._buffer_struct(out), bias=self._weights_of(bias), add=add, **fields)

    def normalize(self, out: Columns, x: Columns, norm: RmsNorm | LayerNorm, add: bool = False) -> None:
        weights, bias = (norm.weights, norm.bias) if isinstance(norm, LayerNorm) else (norm, None)
        self._submit(
            "normalize",
            out=self._columns_struct(out),
            x=self._columns_struct(x),
            norm=self._weights_of(weights),
            bias=self._weights_of(bias),
            epsilon=norm.epsilon,
            add=add,
        )

    def combine(
        self, out: Columns, x: Columns, mode: CombineMode, activation: Activation = "identity", factor: float = 1.0
    ) -> None:
        self._submit(
            "combine",
            out=self._columns_struct(out),
            x=self._columns_struct(x),
            mode=_constant(f"combine_{mode}"),
            activation=_constant(activation),
            factor=factor,
        )

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch, indices: Ints | None = None) -> None:
        indices = batch.output_rows if indices is None else indices
        self._submit("gather", out=self._buffer_struct(out), x=self._buffer_struct(x), indices=self._pointer(indices))

    def route(self, routing: DeviceBuffer, logits: DeviceBuffer, rule: RoutingRule) -> None:
        if routing.width != 2 * rule.experts_per_token or not rule.experts_per_token <= logits.width <= MAX_EXPERTS:
            raise ValueError(f"cannot choose {rule.experts_per_token} of {logits.width} experts")
        self._submit(
            "route",
            routing=self._buffer_struct(routing),
            logits=self._buffer_struct(logits),
            is_sigmoid=rule.scoring == "sigmoid",
            renormalises=rule.renormalises,
            scale=rule.scale,
            groups=rule.groups,
            used_groups=rule.used_groups,
            choice_bias=self._weights_of(rule.choice_bias),
            expert_scales=self._weights_of(rule.expert_scales),
        )

    def mix_experts(
        self, out: DeviceBuffer, x: DeviceBuffer, routing: DeviceBuffer, experts: ExpertWeights, add: bool = True
    ) -> None:
        gate_bias, up_bias, down_bias = experts.biases or (None, None, None)
        self._submit(
            "experts",
            out=self._buffer_struct(out),
            x=self._buffer_struct(x),
            routing=self._buffer_struct(routing),
            gate=self._matrix_struct(experts.gate),
            up=self._matrix_struct(experts.up),
            down=self._matrix_struct(experts.down),
            gating=_constant(experts.gating),
            gate_bias=self._weights_of(gate_bias),
            up_bias=self._weights_of(up_bias),
            down_bias=self._weights_of(down_bias),
            add=add,
        )

    def rotate(self, heads: Columns, rope: Rope, batch: ForwardBatch, norm: RmsNorm | None = None) -> None:
        self._submit(
            "rotate",
            heads=self._columns_struct(heads),
            rope=self._rope_struct(rope),
            batch=self._batch_struct(batch),
            **self._norm_fields(norm),
        )

    def rope_store(
        self, qkv: DeviceBuffer, cache: LayerKvCache, rope: Rope, batch: ForwardBatch, norms: HeadNorms | None = None
    ) -> None:
        norm_fields = zip(("q_norm", "k_norm", "v_norm"), map(self._weights_of, norms or ()), strict=False)
        self._submit(
            "rope_store",
            qkv=self._buffer_struct(qkv),
            cache=self._cache_struct(cache),
            rope=self._rope_struct(rope),
            batch=self._batch_struct(batch, cache.group),
            epsilon=norms[0].epsilon if norms else 0,
            **dict(norm_fields),
        )

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        self._submit(
            "fetch",
            qkv=self._buffer_struct(qkv),
            cache=self._cache_struct(cache),
            source=self._batch_struct(source, cache.group),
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
        sinks: WeightVector | None = None,
        mask: PagedMask = "causal",
    ) -> None:
        self._submit(
            "attend",
            out=self._buffer_struct(out),
            qkv=self._buffer_struct(qkv),
            cache=self._cache_struct(cache),
            scale=scale,
            window=window,
            cap=cap,
            batch=self._batch_struct(batch, cache.group),
            sinks=self._weights_of(sinks),
            span_ends=self._pointer(batch.span_ends) if mask == "spans" else self._ffi.NULL,
        )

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
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head of {head_dim} values is more than {MAX_HEAD_DIM}")
        self._submit(
            "attend_unpaged",
            out=self._buffer_struct(out),
            qkv=self._buffer_struct(qkv),
            head_dim=head_dim,
            scale=scale,
            batch=self._batch_struct(batch),
            is_causal=mask == "causal",
            window=window,
            uses_int16=self._has_fast_int16 and allows_int16,
        )

    def convolve(
        self,
        out: DeviceBuffer,
        x: Columns,
        taps: WeightVector,
        state: RecurrentState,
        batch: ForwardBatch,
        activation: Activation = "identity",
    ) -> None:
        if state.width // out.width >= MAX_CONVOLUTION_TAPS:
            raise ValueError(f"a convolution has at most {MAX_CONVOLUTION_TAPS} taps")
        self._submit(
            "convolve",
            out=self._buffer_struct(out),
            x=self._columns_struct(x),
            taps=self._weights_of(taps),
            state=(self._pointer(state.data), state.width),
            batch=self._batch_struct(batch),
            activation=_constant(activation),
        )

    def delta_net(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        gates: Columns,
        weights: DeltaNetWeights,
        state: RecurrentState,
        batch: ForwardBatch,
    ) -> None:
        self._submit(
            "delta_net",
            out=self._buffer_struct(out),
            qkv=self._buffer_struct(qkv),
            gates=self._columns_struct(gates),
            state=(self._pointer(state.data), state.width),
            batch=self._batch_struct(batch),
            key_heads=weights.key_heads,
            value_heads=weights.value_heads,
            head_dim=weights.head_dim,
            tiles_key_heads=weights.tiles_key_heads,
            decay_rates=self._weights_of(weights.decay_rates),
            decay_biases=self._weights_of(weights.decay_biases),
        )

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
        bias: Bias | None,
        **fields: object,
    ) -> None:
        self._submit(
            "project",
            out=self._buffer_struct(out),
            x=self._buffer_struct(x),
            matrices=[self._matrix_struct(matrix) for matrix in matrices],
            matrix_count=len(matrices),
            bias=self._optional_pointer(bias.data if bias else None),
            bias_stride=bias.width if isinstance(bias, DeviceBuffer) else 0,
            uses_int16=self._has_fast_int16 and all(map(_may_round_to_int16, matrices)),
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

    def _optional_pointer(self, array: NDArray[Any] | None) -> Any:
        return self._ffi.NULL if array is None else self._pointer(array)

    def _weights_of(self, vector: WeightVector | RmsNorm | None) -> Any:
        return self._optional_pointer(vector.data if vector else None)

    def _norm_fields(self, norm: RmsNorm | None) -> dict[str, object]:
        return {"norm": self._pointer(norm.data), "epsilon": norm.epsilon} if norm else {}

    def _lora_fields(self, low_rank: DeviceBuffer, pool: LoraPool, targets: Sequence[LoraTarget]) -> dict[str, object]:
        batch = pool.batch.batch
        lora = (
            self._pointer(pool.data),
            self._pointer(pool.batch.data),
            self._pointer(batch.sequence_indices),
            self._optional_pointer(batch.output_rows if low_rank.rows is batch.outputs else None),
            [target.number for target in targets],
            [target.rows for target in targets],
            len(targets),
        )
        return {"low_rank": self._buffer_struct(low_rank), "lora": lora}

    def _buffer_struct(self, buffer: DeviceBuffer) -> tuple[object, ...]:
        return self._pointer(buffer.data), self._pointer(buffer.rows.storage), buffer.width

    def _columns_struct(self, columns: Columns) -> tuple[object, ...]:
        data, rows, row_stride = self._pointer(columns.buffer.data), columns.buffer.rows, columns.buffer.width
        runs = columns.width, columns.count, columns.stride
        return data + columns.start, self._pointer(rows.storage), *runs, row_stride

    def _matrix_struct(self, matrix: WeightMatrix) -> tuple[object, ...]:
        format = matrix.format
        codebook = self._pointer(packed_codebook(format)) if format in CODEBOOK_FORMATS else self._ffi.NULL
        return self._pointer(matrix.data), getattr(self._library, format), matrix.rows, matrix.columns, codebook

    def _cache_struct(self, cache: LayerKvCache) -> tuple[object, ...]:
        return self._pointer(cache.data), *_cache_shape(
            cache.kv_heads, cache.head_dim, cache.key_type, cache.value_type
        )

    def _rope_struct(self, rope: Rope) -> tuple[object, ...]:
        return (
            self._pointer(rope.table),
            len(rope.frequencies),
            rope.is_neox_style,
            self._optional_pointer(rope.mrope_axes),
            self._optional_pointer(rope.query_scales),
            rope.query_scale_tokens,
        )

    def _batch_struct(self, batch: ForwardBatch, group: int = 0) -> tuple[object, ...]:
        max_pages = batch.page_tables.shape[-1]
        return (
            self._pointer(batch.sequences.storage),
            self._pointer(batch.tokens),
            self._pointer(batch.positions),
            self._pointer(batch.sequence_indices),
            self._pointer(batch.query_starts),
            self._pointer(batch.page_tables[group]),
            max_pages,
            self._pointer(batch.mrope_positions),
            batch.rows.capacity,
            self._pointer(batch.source_slots),
            self._pointer(batch.target_slots),
        )
