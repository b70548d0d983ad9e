"""Every operation in plain NumPy: slow, and the oracle of the other backends.

BLAS sums in an order that depends on the batch, so this backend alone does not keep the seed's promise.
"""

from collections.abc import Callable, Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import PAGE_TOKENS, Batch, Buffer, Cache, Floats, Ints, Matrix, Norm, Rows
from treadle.kernels.rope import Rope

_HALF_MAX = 65504.0


class ReferenceBackend:
    device = "cpu"
    kernels = "reference"

    def close(self) -> None:
        """Nothing is held but arrays."""

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> Matrix:
        weights = gguf.quants.dequantize(blocks.reshape(shape[0], -1), gguf.GGMLQuantizationType[format])
        return Matrix(format, *shape, np.array(weights, np.float32))

    def norm(self, weights: Floats, epsilon: float) -> Norm:
        return Norm(epsilon, weights.copy())

    def cache(self, pages: int, kv_heads: int, head_dim: int) -> Cache:
        return Cache(kv_heads, head_dim, np.zeros((pages, PAGE_TOKENS, 2, kv_heads, head_dim), np.float16))

    def buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(rows, width, np.zeros((rows.capacity, width), np.float32))

    def write(self, buffer: Buffer, values: Floats) -> None:
        buffer.data[: len(values)] = values

    def read(self, buffer: Buffer) -> Floats:
        return _live(buffer).copy()

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def embed(self, out: Buffer, table: Matrix, batch: Batch) -> None:
        _live(out)[:] = table.data[batch.tokens[: batch.rows.count]]

    def project(
        self, out: Buffer, x: Buffer, matrices: Sequence[Matrix], norm: Norm | None = None, add: bool = False
    ) -> None:
        inputs = _normed(x, norm)
        products = np.concatenate([inputs @ matrix.data.T for matrix in matrices], axis=1)
        _live(out)[:] = _live(out) + products if add else products

    def project_gated(self, out: Buffer, x: Buffer, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        inputs = _normed(x, norm)
        gates = inputs @ gate.data.T
        _live(out)[:] = gates * np.exp(-np.logaddexp(0, -gates)) * (inputs @ up.data.T)

    def rope_store(self, qkv: Buffer, cache: Cache, rope: Rope, batch: Batch) -> None:
        count, rotated = batch.rows.count, 2 * len(rope.frequencies)
        positions = batch.positions[:count]
        heads = _live(qkv).reshape(count, qkv.width // cache.head_dim, cache.head_dim)
        q_and_k = heads[:, : -cache.kv_heads]
        x, y = q_and_k[..., 0:rotated:2], q_and_k[..., 1:rotated:2]
        turned = (x + 1j * y) * np.exp(1j * np.outer(positions, rope.frequencies))[:, None]
        x[:], y[:] = turned.real, turned.imag
        k_and_v = heads[:, -2 * cache.kv_heads :].reshape(count, 2, cache.kv_heads, cache.head_dim)
        pages = batch.pages[batch.owners[:count], positions // PAGE_TOKENS]
        cache.data[pages, positions % PAGE_TOKENS] = k_and_v.clip(-_HALF_MAX, _HALF_MAX)

    def attend(self, out: Buffer, qkv: Buffer, cache: Cache, scale: float, batch: Batch) -> None:
        for sequence in range(batch.sequences.count):
            rows = slice(batch.starts[sequence], batch.starts[sequence + 1])
            positions = batch.positions[rows]
            seen = np.arange(positions[-1] + 1)
            stored = cache.data[batch.pages[sequence, seen // PAGE_TOKENS], seen % PAGE_TOKENS]
            k, v = stored.astype(np.float32).transpose(1, 2, 0, 3)  # each [kv_heads, seen, head_dim]
            q = qkv.data[rows, : out.width].reshape(len(positions), cache.kv_heads, -1, cache.head_dim)
            scores = q.transpose(2, 1, 0, 3) @ k.swapaxes(1, 2) * scale  # [group, kv_heads, rows, seen]
            weights = _softmax(np.where(seen <= positions[:, None], scores, -np.inf))
            out.data[rows] = (weights @ v).transpose(2, 1, 0, 3).reshape(len(positions), -1)

    def gather(self, out: Buffer, x: Buffer, batch: Batch) -> None:
        _live(out)[:] = x.data[batch.output_rows[: batch.outputs.count]]

    def copy_rows(self, out: Buffer, logits: Buffer, rows: Ints) -> None:
        out.data[rows] = logits.data[rows]

    def edit(self, logits: Buffer, rows: Ints, tokens: Ints, divisors: Floats, biases: Floats) -> None:
        values = logits.data[rows, tokens]
        logits.data[rows, tokens] = np.where(values > 0, values / divisors, values * divisors) + biases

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

    def cut(self, logits: Buffer, rows: Ints, top_k: Ints, top_p: Floats, min_p: Floats) -> None:
        for row, k, mass, share in zip(rows, top_k, top_p, min_p, strict=True):
            values = _row(logits, row)
            kept = _ranked(values)[: k or None]
            if len(kept) and mass < 1:
                kept = kept[: np.searchsorted(np.cumsum(_softmax(values[kept])), mass) + 1]
            if len(kept) and share > 0:
                kept = kept[values[kept] >= values[kept[0]] + np.log(share)]
            logits.data[row] = -np.inf
            logits.data[row, kept] = values[kept]

    def draw(self, logits: Buffer, rows: Ints, temperatures: Floats, uniforms: Floats) -> Ints:
        tokens = np.full(len(rows), -1, np.int32)
        for index, row in enumerate(rows):
            values = _row(logits, row)
            if np.isfinite(values.max()):
                sums = np.cumsum(_softmax(values / temperatures[index]))
                tokens[index] = np.searchsorted(sums, uniforms[index] * sums[-1], side="right")
        return tokens


def _live(buffer: Buffer) -> Floats:
    return np.asarray(buffer.data[: buffer.rows.count])


def _normed(x: Buffer, norm: Norm | None) -> Floats:
    values = _live(x)
    if norm is None:
        return values
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=1, keepdims=True) + norm.epsilon) * norm.data)


def _softmax(values: NDArray[np.floating]) -> NDArray[np.floating]:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _row(logits: Buffer, row: int) -> NDArray[np.float64]:
    return np.asarray(np.fmax(logits.data[row], -np.inf), np.float64)


def _ranked(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The ids whose logit is above -inf, best first."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values > -np.inf)]
