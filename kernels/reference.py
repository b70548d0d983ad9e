"""The reference backend: every operation in plain NumPy. It is slow, and is the oracle for the other backends.

BLAS sums in an order that depends on the batch, so this backend alone is not batch-invariant.
"""

from collections.abc import Callable, Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Activation
from treadle.kernels.batch import PAGE_TOKENS, ForwardBatch
from treadle.kernels.rope import Rope
from treadle.kernels.sampling import MAX_LOGIT
from treadle.kernels.tensors import (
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

    def close(self) -> None:
        """Nothing is held but arrays."""

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        weights = gguf.quants.dequantize(blocks.reshape(shape[0], -1), gguf.GGMLQuantizationType[format])
        return WeightMatrix(format, *shape, np.array(weights, np.float32))

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        return RmsNorm(epsilon, weights.copy())

    def bias(self, values: Floats) -> Bias:
        return Bias(values.copy())

    def cache(
        self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16"
    ) -> LayerKvCache:
        stored = np.zeros((pages, PAGE_TOKENS, 2, kv_heads, head_dim), np.float32)  # K, then V
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, stored)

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
        products = _capped(products + bias.data if bias else products, cap)
        _rows_in_use(out)[:] = _rows_in_use(out) + products if add else products

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Activation = "silu",
    ) -> None:
        _rows_in_use(out)[:] = _gated(_normed(_rows_in_use(x), norm), gate.data, up.data, activation)

    def add_normed(self, out: DeviceBuffer, x: DeviceBuffer, norm: RmsNorm) -> None:
        _rows_in_use(out)[:] += _normed(_rows_in_use(x), norm)

    def add_experts(self, x: DeviceBuffer, experts: ExpertWeights, norm: RmsNorm) -> None:
        inputs = _normed(_rows_in_use(x), norm)
        scores = np.fmax(inputs @ experts.router.data.T, -np.inf)  # turns NaN into -inf
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : experts.experts_per_token]
        routing_weights = _softmax(np.take_along_axis(scores, chosen, axis=1))
        num_experts = experts.router.rows
        gates, ups, downs = (np.split(stack.data, num_experts) for stack in (experts.gate, experts.up, experts.down))
        for expert in range(num_experts):
            rows, ranks = np.nonzero(chosen == expert)
            outputs = _gated(inputs[rows], gates[expert], ups[expert], "silu") @ downs[expert].T
            x.data[rows] += routing_weights[rows, ranks, None] * outputs

    def rope_store(
        self,
        qkv: DeviceBuffer,
        cache: LayerKvCache,
        rope: Rope,
        batch: ForwardBatch,
        norms: tuple[RmsNorm, RmsNorm] | None = None,
    ) -> None:
        num_rows = batch.rows.count
        positions = batch.positions[:num_rows]
        heads = _rows_in_use(qkv).reshape(num_rows, qkv.width // cache.head_dim, cache.head_dim)
        queries, keys, values = np.split(heads, [-2 * cache.kv_heads, -cache.kv_heads], axis=1)
        if norms:
            query_norm, key_norm = norms
            queries[:] = _normed(queries, query_norm)
            keys[:] = _normed(keys, key_norm)
        pair_positions = (
            positions[:, None] if rope.mrope_axes is None else batch.mrope_positions[rope.mrope_axes, :num_rows].T
        )
        _rotate(heads[:, : -cache.kv_heads], rope, pair_positions)
        pages = batch.page_tables[batch.sequence_indices[:num_rows], positions // PAGE_TOKENS]
        cache.data[pages, positions % PAGE_TOKENS, 0] = _as_cached(keys, cache.key_type)
        cache.data[pages, positions % PAGE_TOKENS, 1] = _as_cached(values, cache.value_type)

    def fetch(self, qkv: DeviceBuffer, cache: LayerKvCache, source: ForwardBatch) -> None:
        positions = source.positions[: qkv.rows.count]
        pages = source.page_tables[source.sequence_indices[: qkv.rows.count], positions // PAGE_TOKENS]
        kv_width = 2 * cache.kv_heads * cache.head_dim
        _rows_in_use(qkv)[:, -kv_width:] = cache.data[pages, positions % PAGE_TOKENS].reshape(-1, kv_width)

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
        for sequence in range(batch.sequences.count):
            rows = slice(batch.query_starts[sequence], batch.query_starts[sequence + 1])
            positions = batch.positions[rows]
            context = np.arange(positions[-1] + 1)
            stored = cache.data[batch.page_tables[sequence, context // PAGE_TOKENS], context % PAGE_TOKENS]
            keys, values = stored.transpose(1, 2, 0, 3)  # each [kv_heads, context, head_dim]
            queries = qkv.data[rows, : out.width].reshape(len(positions), cache.kv_heads, -1, cache.head_dim)
            scores = queries.transpose(2, 1, 0, 3) @ keys.swapaxes(1, 2) * scale  # [group, kv_heads, rows, context]
            distances = positions[:, None] - context
            is_visible = (distances >= 0) & (distances < (window or len(context)))
            weights = _softmax(np.where(is_visible, _capped(scores, cap), -np.inf))
            out.data[rows] = (weights @ values).transpose(2, 1, 0, 3).reshape(len(positions), -1)

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch) -> None:
        _rows_in_use(out)[:] = x.data[batch.output_rows[: batch.outputs.count]]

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


def _capped(values: Floats, cap: float) -> Floats:
    """Soft-capping, which a `cap` of 0 turns off."""
    return np.asarray(cap * np.tanh(values / cap)) if cap else values


def _gated(inputs: Floats, gate: Floats, up: Floats, activation: Activation) -> Floats:
    """activation(gate · inputs) * (up · inputs). Either activation is its argument times a factor from 0 to 1."""
    gates = inputs @ gate.T
    if activation == "gelu":
        factors = (1 + np.tanh((2 / np.pi) ** 0.5 * (gates + 0.044715 * gates**3))) / 2
    else:
        factors = np.exp(-np.logaddexp(0, -gates))
    return np.asarray(gates * factors * (inputs @ up.T))


def _normed(values: Floats, norm: RmsNorm | None) -> Floats:
    if norm is None:
        return values
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + norm.epsilon) * norm.data)


def _rotate(heads: Floats, rope: Rope, pair_positions: Ints) -> None:
    """Rotate `heads` [rows, heads, head_dim] in place. `pair_positions` is [rows, pairs] or [rows, 1]."""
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
