"""The reference backend: every operation in plain NumPy. It is slow, and is the oracle for the other backends.

BLAS sums in an order that depends on the batch, so this backend alone is not batch-invariant.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import CombineMode, HeadNorms, PagedMask, UnpagedMask
from treadle.kernels.batch import NO_SLOT, PAGE_TOKENS, ForwardBatch
from treadle.kernels.lora import (
    LINE_BYTES,
    MAX_TOTAL_RANK,
    NO_ADAPTER,
    LoraBatch,
    LoraPair,
    LoraPool,
    LoraTarget,
    unpack_pair,
)
from treadle.kernels.page_copier import HostPageCopier, PagedMemory
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import MAX_LOGIT
from treadle.kernels.tensors import (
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

# The largest values that each type of KV cache stores.
_F16_MAX = 65504.0
_Q8_MAX = 127 * 512.0


class ReferenceBackend:
    """`Backend` in NumPy. Weights are dequantised to float32. The KV cache is float32 too, but rounded to its type."""

    device = "cpu"
    kernels = "reference"
    free_rows = 5
    slowest_flops = 1e9
    warm_up_rows: tuple[int, ...] = ()
    fused_top_k = None

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> None:
        return None

    def limit_threads(self, threads: int) -> None:
        pass

    def close(self) -> None:
        """Nothing is held but arrays."""

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        weights = gguf.quants.dequantize(blocks.reshape(shape[0], -1), gguf.GGMLQuantizationType[format])
        return WeightMatrix(format, *shape, np.array(weights, np.float32))

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        return RmsNorm(epsilon, weights.copy())

    def vector(self, values: Floats) -> WeightVector:
        return WeightVector(values.copy())

    def cache(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        key_type: str = "f16",
        value_type: str | None = "f16",
        group: int = 0,
    ) -> LayerKvCache:
        parts = 2 if value_type else 1  # K, then V
        stored = np.zeros((pages, PAGE_TOKENS, parts, kv_heads, head_dim), np.float32)
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, stored, group)

    def state(self, slots: int, width: int) -> RecurrentState:
        return RecurrentState(slots, width, np.zeros((slots, width), np.float32))

    def page_copier(self, layers: Sequence[PagedMemory]) -> HostPageCopier:
        return HostPageCopier([layer.data.reshape(len(layer.data), -1).view(np.uint8) for layer in layers])

    def buffer(self, rows: RowCount, width: int) -> DeviceBuffer:
        return DeviceBuffer(rows, width, np.zeros((rows.capacity, width), np.float32))

    def write(self, buffer: DeviceBuffer, values: Floats) -> None:
        buffer.data[: len(values)] = values

    def read(self, buffer: DeviceBuffer) -> Floats:
        return _rows_in_use(buffer).copy()

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def embed(self, out: DeviceBuffer, table: WeightMatrix, batch: ForwardBatch, scale: float = 1.0) -> None:
        _rows_in_use(out)[:] = scale * table.data[batch.tokens[: batch.rows.count]]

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
        inputs = _normed(_rows_in_use(x), norm)
        products = np.concatenate([inputs @ matrix.data.T for matrix in matrices], axis=1)
        products = _capped(products + _bias_values(bias, products.shape[1]), cap)
        _rows_in_use(out)[:] = _rows_in_use(out) + products if add else products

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
        inputs = _normed(_rows_in_use(x), norm)
        gate_bias, up_bias = np.split(_bias_values(bias, 2 * out.width), 2, axis=-1)
        _rows_in_use(out)[:] = _gated(inputs @ gate.data.T + gate_bias, inputs @ up.data.T + up_bias, activation)

    def project_heads(self, out: Columns, x: Columns, stack: WeightMatrix) -> None:
        _view(out)[:] = np.einsum("hoi,rhi->rho", stack.data.reshape(out.count, out.width, x.width), _view(x))

    def lora_pool(self, size_bytes: int, batch: LoraBatch) -> LoraPool:
        return LoraPool(batch, np.zeros(size_bytes, np.uint8))

    def write_lora(self, pool: LoraPool, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        pool.data[offset_bytes : offset_bytes + len(packed)] = packed

    def lora_shrink(self, low_rank: DeviceBuffer, x: Columns, pool: LoraPool, targets: Sequence[LoraTarget]) -> None:
        for index, target in enumerate(targets):
            for rows, ranks, pair in _lora_pairs(low_rank, pool, index, target, x.width):
                low_rank.data[rows, ranks] = pair.factor * (_view(x)[rows, 0] @ pair.a.T)

    def lora_look_up(
        self, low_rank: DeviceBuffer, pool: LoraPool, target: LoraTarget, vocab_size: int, scale: float = 1.0
    ) -> None:
        for rows, ranks, pair in _lora_pairs(low_rank, pool, 0, target, vocab_size):
            low_rank.data[rows, ranks] = scale * pair.factor * pair.a.T[pool.batch.batch.tokens[rows]]

    def lora_expand(
        self,
        out: DeviceBuffer,
        low_rank: DeviceBuffer,
        pool: LoraPool,
        targets: Sequence[LoraTarget],
        bias: WeightVector | None = None,
        add: bool = False,
    ) -> None:
        if not add:
            width = sum(target.rows for target in targets)
            _rows_in_use(out)[:, :width] = _bias_values(bias, width)
        column = 0
        for index, target in enumerate(targets):
            for rows, ranks, pair in _lora_pairs(low_rank, pool, index, target, columns=0):
                out.data[rows, column : column + target.rows] += low_rank.data[rows, ranks] @ pair.b.T
            column += target.rows

    def normalize(self, out: Columns, x: Columns, norm: RmsNorm | LayerNorm, add: bool = False) -> None:
        normed = _normed(_view(x), norm)
        _view(out)[:] = _view(out) + normed if add else normed

    def combine(
        self, out: Columns, x: Columns, mode: CombineMode, activation: Activation = "identity", factor: float = 1.0
    ) -> None:
        values = factor * _ACTIVATIONS[activation](_view(x))
        if mode == "write":
            _view(out)[:] = values
        elif mode == "add":
            _view(out)[:] += values
        else:
            _view(out)[:] *= values

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch, indices: Ints | None = None) -> None:
        indices = batch.output_rows if indices is None else indices
        _rows_in_use(out)[:] = x.data[indices[: out.rows.count]]

    def route(self, routing: DeviceBuffer, logits: DeviceBuffer, rule: RoutingRule) -> None:
        scores = _rows_in_use(logits).astype(np.float64)
        probabilities = _softmax(scores) if rule.scoring == "softmax" else _sigmoid(scores)
        ranks = np.fmax(probabilities + rule.choice_bias.data if rule.choice_bias else probabilities, -np.inf)
        grouped = ranks.reshape(len(ranks), rule.groups, logits.width // rule.groups)
        worths = np.sort(grouped)[:, :, -1 if rule.scoring == "softmax" else -2 :].sum(axis=2)
        dropped_groups = np.argsort(-worths, kind="stable")[:, rule.used_groups :]
        np.put_along_axis(grouped, dropped_groups[:, :, None], -np.inf, axis=1)
        chosen = np.argsort(-ranks, kind="stable")[:, : rule.experts_per_token]
        weights = np.take_along_axis(probabilities, chosen, axis=1)
        if rule.renormalises:
            weights /= weights.sum(axis=1, keepdims=True)
        if rule.expert_scales:
            weights *= rule.expert_scales.data[chosen]
        _rows_in_use(routing)[:] = np.concatenate([chosen, weights * rule.scale], axis=1)

    def mix_experts(
        self, out: DeviceBuffer, x: DeviceBuffer, routing: DeviceBuffer, experts: ExpertWeights, add: bool = True
    ) -> None:
        chosen, weights = np.split(_rows_in_use(routing), 2, axis=1)
        stacks = experts.gate, experts.up, experts.down
        biases = [bias.data for bias in experts.biases] if experts.biases else [np.zeros(s.rows) for s in stacks]
        gates, ups, downs = (np.split(stack.data, experts.count) for stack in stacks)
        gate_biases, up_biases, down_biases = (np.split(bias, experts.count) for bias in biases)
        totals = np.zeros_like(_rows_in_use(out))
        for expert in np.unique(chosen).astype(int):
            rows, ranks = np.nonzero(chosen == expert)
            gate = x.data[rows] @ gates[expert].T + gate_biases[expert]
            up = x.data[rows] @ ups[expert].T + up_biases[expert]
            outputs = _gated(gate, up, experts.gating) @ downs[expert].T + down_biases[expert]
            totals[rows] += weights[rows, ranks, None] * outputs
        _rows_in_use(out)[:] = _rows_in_use(out) + totals if add else totals

    def rotate(self, heads: Columns, rope: Rope, batch: ForwardBatch, norm: RmsNorm | None = None) -> None:
        queries = _view(heads)
        queries[:] = _normed(queries, norm)
        _rotate(queries, rope, batch)
        if rope.query_scales is not None:
            queries *= rope.query_scales[batch.positions[: len(queries)] // rope.query_scale_tokens, None, None]

    def rope_store(
        self, qkv: DeviceBuffer, cache: LayerKvCache, rope: Rope, batch: ForwardBatch, norms: HeadNorms | None = None
    ) -> None:
        query_norm, key_norm, value_norm = (*(norms or ()), None, None, None)[:3]
        query_heads = qkv.width // cache.head_dim - cache.stored_heads
        self.rotate(qkv.heads(cache.head_dim, query_heads), rope, batch, query_norm)
        keys, values = np.split(_view(qkv.heads(cache.head_dim))[:, query_heads:], [cache.kv_heads], axis=1)
        keys[:] = _normed(keys, key_norm)
        _rotate(keys, rope, batch)
        pages, offsets = _places_in(cache, batch, qkv.rows.count)
        cache.data[pages, offsets, 0] = _as_cached(keys, cache.key_type)
        if cache.value_type:
            cache.data[pages, offsets, 1] = _as_cached(_normed(values, value_norm), cache.value_type)

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        kv_width = cache.stored_heads * cache.head_dim
        _rows_in_use(qkv)[:, -kv_width:] = cache.data[_places_in(cache, source, qkv.rows.count)].reshape(-1, kv_width)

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
        for sequence, rows in _sequences(batch):
            positions = batch.positions[rows]
            last_visible = batch.span_ends[rows] if mask == "spans" else positions
            first_visible = np.maximum(0, positions + 1 - window) if window else np.zeros_like(positions)
            context = np.arange(first_visible[0], last_visible[-1] + 1)
            stored = cache.data[batch.page_tables[cache.group, sequence, context // PAGE_TOKENS], context % PAGE_TOKENS]
            is_visible = (first_visible[:, None] <= context) & (context <= last_visible[:, None])
            queries = qkv.data[rows, : out.width]
            out.data[rows] = _attention(queries, stored[:, 0], stored[:, -1], is_visible, scale, cap, sinks)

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
        for _, rows in _sequences(batch):
            queries = qkv.data[rows, : out.width]
            length = len(queries)
            keys, values = np.split(qkv.data[rows, out.width :].reshape(length, -1, head_dim), 2, axis=1)
            distances = np.subtract.outer(np.arange(length), np.arange(length))
            is_visible = (np.abs(distances) < (window or length)) & ((distances >= 0) | (mask == "bidirectional"))
            out.data[rows] = _attention(queries, keys, values, is_visible, scale)

    def convolve(
        self,
        out: DeviceBuffer,
        x: Columns,
        taps: WeightVector,
        state: RecurrentState,
        batch: ForwardBatch,
        activation: Activation = "identity",
    ) -> None:
        def advance(latest: Floats, row: int) -> Floats:
            inputs = np.concatenate([latest, _view(x)[row, 0]])
            out.data[row] = _ACTIVATIONS[activation]((taps.data * inputs).reshape(-1, out.width).sum(axis=0))
            return inputs[out.width :]

        _recur(state, batch, advance)

    def delta_net(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        gates: Columns,
        weights: DeltaNetWeights,
        state: RecurrentState,
        batch: ForwardBatch,
    ) -> None:
        dim = weights.head_dim
        value_heads = np.arange(weights.value_heads)
        if weights.tiles_key_heads:
            key_heads = value_heads % weights.key_heads
        else:
            key_heads = value_heads // (weights.value_heads // weights.key_heads)

        def unit_length(heads: Floats) -> Floats:
            return np.asarray(heads / np.sqrt(np.sum(heads**2, axis=1, keepdims=True) + 1e-6))

        def advance(flat: Floats, row: int) -> Floats:
            q, k, v = np.split(qkv.data[row].reshape(-1, dim), [weights.key_heads, 2 * weights.key_heads])
            q = unit_length(q)[key_heads] / dim**0.5
            k = unit_length(k)[key_heads]
            b, a = np.split(_view(gates)[row, 0], 2)
            decays = np.exp(weights.decay_rates.data * np.logaddexp(0, a + weights.decay_biases.data))
            matrices = flat.reshape(-1, dim, dim) * decays[:, None, None]
            corrections = _sigmoid(b)[:, None] * (v - np.einsum("hij,hi->hj", matrices, k))
            matrices += k[:, :, None] * corrections[:, None, :]
            out.data[row] = np.einsum("hij,hi->hj", matrices, q).ravel()
            return np.asarray(matrices.ravel())

        _recur(state, batch, advance)

    def copy_rows(self, out: DeviceBuffer, logits: DeviceBuffer, rows: Ints) -> None:
        out.data[rows] = logits.data[rows]

    def read_row(self, logits: DeviceBuffer, row: int) -> Floats:
        return np.array(logits.data[row])

    def guide(self, logits: DeviceBuffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        positive = logits.data[rows] - self.log_sum_exp(logits, rows)[:, None]
        negative = logits.data[negative_rows] - self.log_sum_exp(logits, negative_rows)[:, None]
        logits.data[rows] = negative + scales[:, None] * (positive - negative)

    def mask(self, logits: DeviceBuffer, rows: Ints, allowed: Ints) -> None:
        bits = np.unpackbits(allowed.view(np.uint8), axis=1, count=logits.width, bitorder="little")
        logits.data[rows] = np.where(bits, logits.data[rows], -np.inf)

    def edit(self, logits: DeviceBuffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        values = logits.data[rows, tokens]
        with np.errstate(over="ignore"):
            scaled = np.where(values > 0, values / divisors, values * divisors)
            logits.data[rows, tokens] = _clamped(scaled, values) + biases

    def divide(self, logits: DeviceBuffer, rows: Ints, divisors: Floats) -> None:
        with np.errstate(over="ignore"):
            logits.data[rows] = _clamped(logits.data[rows] / divisors[:, None], logits.data[rows])

    def deviation(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        finite = [values[np.isfinite(values)] for values in (_logit_row(logits, row) for row in rows)]
        return np.array([values.std() if len(values) else 0 for values in finite], np.float32)

    def pick(self, logits: DeviceBuffer, rows: Ints, tokens: Ints) -> Floats:
        return np.asarray(logits.data[rows, tokens])

    def log_sum_exp(self, logits: DeviceBuffer, rows: Ints) -> Floats:
        return np.array([np.logaddexp.reduce(_logit_row(logits, row)) for row in rows], np.float32)

    def top_k(self, logits: DeviceBuffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        tokens = np.zeros((len(rows), k), np.int32)
        values = np.full((len(rows), k), -np.inf, np.float32)
        for index, row in enumerate(rows):
            best = _ranked_tokens(_logit_row(logits, row))[:k]
            tokens[index, : len(best)] = best
            values[index, : len(best)] = logits.data[row, best]
        return tokens, values

    def cut(self, logits: DeviceBuffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        for row, k, mass, depth, min_count in zip(rows, top_k, top_p, depths, min_keep, strict=True):
            values = _logit_row(logits, row)
            kept = _ranked_tokens(values)[: k or None]
            count = np.count_nonzero(values[kept] >= np.float32(values.max() - depth))
            if len(kept) and mass < 1:
                count = min(count, np.searchsorted(np.cumsum(_softmax(values[kept])), mass) + 1)
            kept = kept[: max(count, min_count)]
            logits.data[row] = -np.inf
            logits.data[row, kept] = values[kept]

    def draw(self, logits: DeviceBuffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.full(len(rows), -1, np.int32)
        for index, row in enumerate(rows):
            values = _logit_row(logits, row)
            if np.isfinite(values.max()):
                sums = np.cumsum(_softmax(values))
                tokens[index] = np.searchsorted(sums, uniforms[index] * sums[-1], side="right")
        return tokens


def _rows_in_use(buffer: DeviceBuffer) -> Floats:
    """A view of the rows that are in use."""
    return np.asarray(buffer.data[: buffer.rows.count])


def _bias_values(bias: Bias | None, width: int) -> Floats:
    """What to add to products [rows, width]."""
    if isinstance(bias, DeviceBuffer):
        return _rows_in_use(bias)[:, :width]
    return np.asarray(bias.data) if bias else np.zeros(width, np.float32)


def _lora_pairs(
    low_rank: DeviceBuffer, pool: LoraPool, index: int, target: LoraTarget, columns: int
) -> Iterator[tuple[Ints, slice, LoraPair]]:
    """For each adapter of each sequence: its rows, its columns of `low_rank`, and its pair, scaled.

    `target` is at `index` among an operation's targets. With 0 for its `columns`, A is not read.
    """
    batch = pool.batch.batch
    owners = batch.sequence_indices[batch.output_rows] if low_rank.rows is batch.outputs else batch.sequence_indices
    owners = owners[: low_rank.rows.count]
    for sequence in np.unique(owners):
        rows = np.flatnonzero(owners == sequence).astype(np.int32)
        start = index * MAX_TOTAL_RANK
        for first_line, scale in pool.batch.uses[sequence].tolist():
            if first_line == NO_ADAPTER:
                break
            pair = unpack_pair(pool.data[first_line * LINE_BYTES :], target.number, target.rows, columns)
            yield rows, slice(start, start + len(pair.a)), pair._replace(factor=scale * pair.factor)
            start += len(pair.a)


def _capped(values: Floats, cap: float) -> Floats:
    """Soft-capping, which a `cap` of 0 turns off."""
    return np.asarray(cap * np.tanh(values / cap)) if cap else values


def _view(columns: Columns) -> Floats:
    """A view [rows in use, count, width]."""
    rows = _rows_in_use(columns.buffer)[:, columns.start :]
    shape = len(rows), columns.count, columns.width
    return np.lib.stride_tricks.as_strided(rows, shape, (rows.strides[0], 4 * columns.stride, 4))


def _sigmoid(values: NDArray[np.floating]) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


_ACTIVATIONS: dict[Activation, Callable[[Floats], NDArray[np.floating]]] = {
    "identity": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * ((1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    "exact_gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes="f")(x / 2**0.5)) / 2,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def _gated(gate: Floats, up: Floats, gating: Gating) -> Floats:
    if gating == "clamped_swiglu":
        return np.asarray(_ACTIVATIONS["quick_gelu"](np.minimum(gate, 7)) * (up.clip(-7, 7) + 1))
    return np.asarray(_ACTIVATIONS[gating](gate) * up)


def _normed(values: Floats, norm: RmsNorm | LayerNorm | None) -> Floats:
    if norm is None:
        return values
    if isinstance(norm, LayerNorm):
        centred = values - values.mean(axis=-1, keepdims=True)
        return np.asarray(_normed(centred, RmsNorm(norm.epsilon, norm.weights.data)) + norm.bias.data)
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + norm.epsilon) * norm.data)


def _sequences(batch: ForwardBatch) -> Iterator[tuple[int, slice]]:
    """Each sequence that has any rows, and those rows."""
    for sequence in range(batch.sequences.count):
        start, end = batch.query_starts[sequence : sequence + 2]
        if start < end:
            yield sequence, slice(start, end)


def _recur(state: RecurrentState, batch: ForwardBatch, advance: Callable[[Floats, int], Floats]) -> None:
    """Take each sequence through its rows. `advance` turns the state [width] before a row into the state after it."""
    for sequence, rows in _sequences(batch):
        source = batch.source_slots[sequence]
        current = np.zeros(state.width, np.float32) if source == NO_SLOT else state.data[source]
        for row in range(rows.start, rows.stop):
            current = advance(current, row)
            if batch.target_slots[row] != NO_SLOT:
                state.data[batch.target_slots[row]] = current


def _places_in(cache: LayerKvCache, batch: ForwardBatch, rows: int) -> tuple[Ints, Ints]:
    """The page of each of the batch's first `rows`, and its place in that page."""
    positions = batch.positions[:rows]
    pages = batch.page_tables[cache.group, batch.sequence_indices[:rows], positions // PAGE_TOKENS]
    return pages, positions % PAGE_TOKENS


def _attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    is_visible: NDArray[np.bool_],
    scale: float,
    cap: float = 0.0,
    sinks: WeightVector | None = None,
) -> Floats:
    """Attend with `queries` [rows, width] over `keys` and `values` [context, kv_heads, head_dim].

    `is_visible` is [rows, context].
    """
    context, kv_heads, head_dim = keys.shape
    grouped = queries.reshape(len(queries), kv_heads, -1, head_dim).transpose(2, 1, 0, 3)
    scores = grouped @ keys.transpose(1, 2, 0) * scale  # [group, kv_heads, rows, context]
    scores = np.where(is_visible, _capped(scores, cap), -np.inf)
    if sinks:
        sink_scores = np.broadcast_to(sinks.data.reshape(kv_heads, -1).T[:, :, None, None], (*scores.shape[:3], 1))
        scores = np.concatenate([scores, sink_scores], axis=3)
    outputs = _softmax(scores)[..., :context] @ values.swapaxes(0, 1)
    return np.asarray(outputs.transpose(2, 1, 0, 3).reshape(len(queries), -1))


def _rotate(heads: Floats, rope: Rope, batch: ForwardBatch) -> None:
    """Rotate `heads` [rows, heads, head_dim] in place."""
    if rope.mrope_axes is None:
        pair_positions = batch.positions[: len(heads), None]
    else:
        pair_positions = batch.mrope_positions[rope.mrope_axes, : len(heads)].T
    pairs = heads[..., : 2 * len(rope.frequencies)]
    if rope.is_neox_style:
        x, y = np.split(pairs, 2, axis=-1)
    else:
        x, y = pairs[..., 0::2], pairs[..., 1::2]
    rotations = rope.mscale * np.exp(1j * pair_positions * rope.frequencies)
    rotated = (x + 1j * y) * rotations[:, None]
    x[:] = rotated.real
    y[:] = rotated.imag


def _as_cached(heads: Floats, cache_type: str) -> Floats:
    """Round `heads` [rows, kv_heads, head_dim] as a cache of this type would. Values are clamped to its range."""
    if cache_type == "f16":
        return heads.clip(-_F16_MAX, _F16_MAX).astype(np.float16).astype(np.float32)
    padded = np.pad(heads.clip(-_Q8_MAX, _Q8_MAX), [(0, 0), (0, 0), (0, -heads.shape[-1] % 32)])
    with np.errstate(invalid="ignore"):
        blocks = gguf.quants.quantize(padded, gguf.GGMLQuantizationType.Q8_0)
    return np.asarray(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)[..., : heads.shape[-1]])


def _clamped(results: Floats, logits: Floats) -> Floats:
    """The `results` of editing `logits`, in which a finite logit stays finite and any other stays as it was."""
    return np.where(np.isfinite(logits), results.clip(-MAX_LOGIT, MAX_LOGIT), logits)


def _softmax(values: NDArray[np.floating]) -> NDArray[np.floating]:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _logit_row(logits: DeviceBuffer, row: int) -> NDArray[np.float64]:
    """One row in float64, with -inf in place of NaN."""
    return np.asarray(np.fmax(logits.data[row], -np.inf), np.float64)


def _ranked_tokens(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The ids whose logit is above -inf, best first."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values > -np.inf)]
