"""Every operation in plain NumPy: slow, and the oracle of the other backends.

BLAS sums in an order that depends on the batch, so this backend alone does not keep the seed's promise.
"""

from collections.abc import Callable, Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import (
    MAX_LOGIT,
    PAGE_TOKENS,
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
from treadle.kernels.rope import Rope

_HALF_MAX, _Q8_MAX = 65504.0, 127 * 512.0


class ReferenceBackend:
    device = "cpu"
    kernels = "reference"
    free_rows = 5
    slowest_flops = 1e9
    warm_up_rows: tuple[int, ...] = ()

    def close(self) -> None:
        """Nothing is held but arrays."""

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> Matrix:
        weights = gguf.quants.dequantize(blocks.reshape(shape[0], -1), gguf.GGMLQuantizationType[format])
        return Matrix(format, *shape, np.array(weights, np.float32))

    def norm(self, weights: Floats, epsilon: float) -> Norm:
        return Norm(epsilon, weights.copy())

    def bias(self, values: Floats) -> Bias:
        return Bias(values.copy())

    def cache(self, pages: int, kv_heads: int, head_dim: int, key_type: str = "f16", value_type: str = "f16") -> Cache:
        stored = np.zeros((pages, PAGE_TOKENS, 2, kv_heads, head_dim), np.float32)
        return Cache(kv_heads, head_dim, key_type, value_type, stored)

    def buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(rows, width, np.zeros((rows.capacity, width), np.float32))

    def write(self, buffer: Buffer, values: Floats) -> None:
        buffer.data[: len(values)] = values

    def read(self, buffer: Buffer) -> Floats:
        return _live(buffer).copy()

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def embed(self, out: Buffer, table: Matrix, batch: Batch, scale: float = 1.0) -> None:
        _live(out)[:] = scale * table.data[batch.tokens[: batch.rows.count]]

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
        inputs = _normed(_live(x), norm)
        products = np.concatenate([inputs @ matrix.data.T for matrix in matrices], axis=1)
        products = _capped(products + bias.data if bias else products, cap)
        _live(out)[:] = _live(out) + products if add else products

    def project_gated(
        self,
        out: Buffer,
        x: Buffer,
        gate: Matrix,
        up: Matrix,
        norm: Norm | None = None,
        activation: Activation = "silu",
    ) -> None:
        _live(out)[:] = _gated(_normed(_live(x), norm), gate.data, up.data, activation)

    def add_normed(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        _live(out)[:] += _normed(_live(x), norm)

    def add_experts(self, x: Buffer, experts: Experts, norm: Norm) -> None:
        inputs = _normed(_live(x), norm)
        scores = np.fmax(inputs @ experts.router.data.T, -np.inf)
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : experts.used]
        shares = _softmax(np.take_along_axis(scores, chosen, axis=1))
        stacks = (np.split(each.data, experts.router.rows) for each in (experts.gate, experts.up, experts.down))
        for expert, (gate, up, down) in enumerate(zip(*stacks, strict=True)):
            rows, ranks = np.nonzero(chosen == expert)
            x.data[rows] += shares[rows, ranks, None] * (_gated(inputs[rows], gate, up, "silu") @ down.T)

    def rope_store(
        self, qkv: Buffer, cache: Cache, rope: Rope, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> None:
        count, pairs = batch.rows.count, len(rope.frequencies)
        positions = batch.positions[:count]
        heads = _live(qkv).reshape(count, qkv.width // cache.head_dim, cache.head_dim)
        q_and_k = heads[:, : -cache.kv_heads]
        if norms:
            for some, norm in zip(np.split(q_and_k, [-cache.kv_heads], axis=1), norms, strict=True):
                some[:] = _normed(some, norm)
        rotated = q_and_k[..., : 2 * pairs]
        x, y = np.split(rotated, 2, axis=-1) if rope.halves else (rotated[..., 0::2], rotated[..., 1::2])
        places = positions[:, None] if rope.streams is None else batch.streams[rope.streams, :count].T
        turned = (x + 1j * y) * (rope.gain * np.exp(1j * places * rope.frequencies))[:, None]
        x[:], y[:] = turned.real, turned.imag
        k_and_v = heads[:, -2 * cache.kv_heads :].reshape(count, 2, cache.kv_heads, cache.head_dim)
        pages = batch.pages[batch.owners[:count], positions // PAGE_TOKENS]
        for side, cache_type in enumerate((cache.key_type, cache.value_type)):
            cache.data[pages, positions % PAGE_TOKENS, side] = _as_cached(k_and_v[:, side], cache_type)

    def fetch(self, qkv: Buffer, cache: Cache, source: Batch) -> None:
        positions, owners = source.positions[: qkv.rows.count], source.owners[: qkv.rows.count]
        stored = cache.data[source.pages[owners, positions // PAGE_TOKENS], positions % PAGE_TOKENS]
        width = 2 * cache.kv_heads * cache.head_dim
        _live(qkv)[:, -width:] = stored.reshape(-1, width)

    def attend(
        self, out: Buffer, qkv: Buffer, cache: Cache, scale: float, batch: Batch, window: int = 0, cap: float = 0.0
    ) -> None:
        for sequence in range(batch.sequences.count):
            rows = slice(batch.starts[sequence], batch.starts[sequence + 1])
            positions = batch.positions[rows]
            seen = np.arange(positions[-1] + 1)
            stored = cache.data[batch.pages[sequence, seen // PAGE_TOKENS], seen % PAGE_TOKENS]
            k, v = stored.transpose(1, 2, 0, 3)  # each [kv_heads, seen, head_dim]
            q = qkv.data[rows, : out.width].reshape(len(positions), cache.kv_heads, -1, cache.head_dim)
            scores = q.transpose(2, 1, 0, 3) @ k.swapaxes(1, 2) * scale  # [group, kv_heads, rows, seen]
            ages = positions[:, None] - seen
            weights = _softmax(np.where((ages >= 0) & (ages < (window or len(seen))), _capped(scores, cap), -np.inf))
            out.data[rows] = (weights @ v).transpose(2, 1, 0, 3).reshape(len(positions), -1)

    def gather(self, out: Buffer, x: Buffer, batch: Batch) -> None:
        _live(out)[:] = x.data[batch.output_rows[: batch.outputs.count]]

    def copy_rows(self, out: Buffer, logits: Buffer, rows: Ints) -> None:
        out.data[rows] = logits.data[rows]

    def read_row(self, logits: Buffer, row: int) -> Floats:
        return np.array(logits.data[row])

    def guide(self, logits: Buffer, rows: Ints, negative_rows: Ints, scales: Floats) -> None:
        positive, negative = (
            logits.data[each] - self.log_sum_exp(logits, each)[:, None] for each in (rows, negative_rows)
        )
        logits.data[rows] = negative + scales[:, None] * (positive - negative)

    def mask(self, logits: Buffer, rows: Ints, allowed: Ints) -> None:
        bits = np.unpackbits(allowed.view(np.uint8), axis=1, count=logits.width, bitorder="little")
        logits.data[rows] = np.where(bits, logits.data[rows], -np.inf)

    def edit(self, logits: Buffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        values = logits.data[rows, tokens]
        with np.errstate(over="ignore"):
            logits.data[rows, tokens] = (
                _stopped(np.where(values > 0, values / divisors, values * divisors), values) + biases
            )

    def divide(self, logits: Buffer, rows: Ints, divisors: Floats) -> None:
        with np.errstate(over="ignore"):
            logits.data[rows] = _stopped(logits.data[rows] / divisors[:, None], logits.data[rows])

    def deviation(self, logits: Buffer, rows: Ints) -> Floats:
        finite = [values[np.isfinite(values)] for values in (_row(logits, row) for row in rows)]
        return np.array([values.std() if len(values) else 0 for values in finite], np.float32)

    def pick(self, logits: Buffer, rows: Ints, tokens: Ints) -> Floats:
        return np.asarray(logits.data[rows, tokens])

    def log_sum_exp(self, logits: Buffer, rows: Ints) -> Floats:
        return np.array([np.logaddexp.reduce(_row(logits, row)) for row in rows], np.float32)

    def top_k(self, logits: Buffer, rows: Ints, k: int) -> tuple[Ints, Floats]:
        tokens, values = np.zeros((len(rows), k), np.int32), np.full((len(rows), k), -np.inf, np.float32)
        for index, row in enumerate(rows):
            best = _ranked(_row(logits, row))[:k]
            tokens[index, : len(best)], values[index, : len(best)] = best, logits.data[row, best]
        return tokens, values

    def cut(self, logits: Buffer, rows: Ints, top_k: Ints, top_p: Floats, depths: Floats, min_keep: Ints) -> None:
        for row, k, mass, depth, least in zip(rows, top_k, top_p, depths, min_keep, strict=True):
            values = _row(logits, row)
            kept = _ranked(values)[: k or None]
            count = np.count_nonzero(values[kept] >= np.float32(values.max() - depth))
            if len(kept) and mass < 1:
                count = min(count, np.searchsorted(np.cumsum(_softmax(values[kept])), mass) + 1)
            kept = kept[: max(count, least)]
            logits.data[row] = -np.inf
            logits.data[row, kept] = values[kept]

    def draw(self, logits: Buffer, rows: Ints, uniforms: Floats) -> Ints:
        tokens = np.full(len(rows), -1, np.int32)
        for index, row in enumerate(rows):
            values = _row(logits, row)
            if np.isfinite(values.max()):
                sums = np.cumsum(_softmax(values))
                tokens[index] = np.searchsorted(sums, uniforms[index] * sums[-1], side="right")
        return tokens


def _live(buffer: Buffer) -> Floats:
    return np.asarray(buffer.data[: buffer.rows.count])


def _capped(values: Floats, cap: float) -> Floats:
    return np.asarray(cap * np.tanh(values / cap)) if cap else values


def _gated(inputs: Floats, gate: Floats, up: Floats, activation: Activation) -> Floats:
    gates = inputs @ gate.T
    if activation == "gelu":
        openings = (1 + np.tanh((2 / np.pi) ** 0.5 * (gates + 0.044715 * gates**3))) / 2
    else:
        openings = np.exp(-np.logaddexp(0, -gates))
    return np.asarray(gates * openings * (inputs @ up.T))


def _normed(values: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return values
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + norm.epsilon) * norm.data)


def _as_cached(heads: Floats, cache_type: str) -> Floats:
    """What [..., head_dim] reads back as. Values beyond the type's range stop at its end."""
    if cache_type == "f16":
        return heads.clip(-_HALF_MAX, _HALF_MAX).astype(np.float16).astype(np.float32)
    padded = np.pad(heads.clip(-_Q8_MAX, _Q8_MAX), [(0, 0), (0, 0), (0, -heads.shape[-1] % 32)])
    with np.errstate(invalid="ignore"):
        blocks = gguf.quants.quantize(padded, gguf.GGMLQuantizationType.Q8_0)
    return np.asarray(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)[..., : heads.shape[-1]])


def _stopped(results: Floats, logits: Floats) -> Floats:
    return np.where(np.isfinite(logits), results.clip(-MAX_LOGIT, MAX_LOGIT), logits)


def _softmax(values: NDArray[np.floating]) -> NDArray[np.floating]:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _row(logits: Buffer, row: int) -> NDArray[np.float64]:
    return np.asarray(np.fmax(logits.data[row], -np.inf), np.float64)


def _ranked(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The ids whose logit is above -inf, best first."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values > -np.inf)]
