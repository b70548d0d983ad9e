"""Matmul and attention in 16-bit integers, against NumPy in float64."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cpu.backend import CpuBackend, instruction_sets
from treadle.kernels.tensors import RowCount

SETS_WITH_FAST_INT16 = [name for name in instruction_sets() if not name.startswith("neon")]


@pytest.fixture(params=SETS_WITH_FAST_INT16)
def cpu(request):
    with closing(CpuBackend(2, request.param)) as backend:
        yield backend


def batch_of(*lengths):
    batch = ForwardBatch(sum(lengths), len(lengths), 32, 1)
    for length in lengths:
        batch.add([0] * length, 0, [0] * 32, outputs=0)
    return batch


def buffer_of(backend, rows: RowCount, values):
    buffer = backend.buffer(rows, values.shape[1])
    backend.write(buffer, values)
    return buffer


def product(backend, x, weights, format="F16", allows_int16=True):
    """The backend's product, and the exact one for the weights as they are stored."""
    file_type = gguf.GGMLQuantizationType[format]
    blocks = gguf.quants.quantize(weights.astype(np.float32), file_type).view(np.uint8)
    matrix = replace(backend.matrix(format, weights.shape, blocks.ravel()), allows_int16=allows_int16)
    rows = batch_of(len(x)).rows
    out = backend.buffer(rows, len(weights))
    backend.project(out, buffer_of(backend, rows, x), [matrix])
    return backend.read(out), x.astype(np.float64) @ gguf.quants.dequantize(blocks, file_type).T


def in_f16(values):
    return values.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("format", ["F16", "BF16"])
@pytest.mark.parametrize("columns", [3, 77, 768, 589])
def test_a_product_is_nearer_than_one_of_activations_in_f16(cpu, format, columns):
    rng = np.random.default_rng(columns)
    x, weights = rng.standard_normal((70, columns), np.float32), rng.standard_normal((43, columns))
    rounded, exact = product(cpu, x, weights, format)
    unrounded, _ = product(cpu, x, weights, format, allows_int16=False)
    _, from_f16 = product(cpu, in_f16(x), weights, format)
    assert np.linalg.norm(unrounded - exact) < np.linalg.norm(rounded - exact) < np.linalg.norm(from_f16 - exact)


def test_no_sum_overflows_though_the_two_sides_are_parallel(cpu):
    rng = np.random.default_rng(0)
    counts = np.arange(1, 257)[:, None]
    flat = (np.arange(256) < counts).astype(np.float32)
    weights = in_f16(np.concatenate([flat, flat * rng.uniform(0.9, 1, flat.shape)]))
    for factor in (1, -1e-9, 1e9):
        rounded, exact = product(cpu, weights * np.float32(factor), weights)
        np.testing.assert_allclose(rounded, exact, rtol=1e-3)


def test_a_row_depends_on_no_other_even_if_that_is_not_finite(cpu):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((270, 300), np.float32), rng.standard_normal((20, 300))
    x[0], x[1, 5], x[2, 299] = 0, np.nan, np.inf
    together, _ = product(cpu, x, weights)
    assert not together[0].any() and not np.isfinite(together[1:3]).any()
    for row in (3, 269):
        assert np.array_equal(together[row], product(cpu, x[row : row + 1], weights)[0][0])


@pytest.mark.parametrize(("head_dim", "lengths"), [(64, [300]), (72, [1, 129, 17]), (7, [131])])
def test_attention_is_nearer_than_that_of_inputs_in_f16(cpu, head_dim, lengths):
    heads, kv_heads = 4, 2
    qkv = 2 * np.random.default_rng(0).standard_normal((sum(lengths), (heads + 2 * kv_heads) * head_dim), np.float32)

    def attention(values):
        outputs = []
        for rows in np.split(values.astype(np.float64), np.cumsum(lengths)[:-1]):
            q, k, v = np.split(rows.reshape(len(rows), -1, head_dim).swapaxes(0, 1), [heads, heads + kv_heads])
            weights = np.exp(q @ k.repeat(2, 0).swapaxes(1, 2) * head_dim**-0.5)
            outputs.append((weights @ v.repeat(2, 0) / weights.sum(-1, keepdims=True)).swapaxes(0, 1))
        return np.concatenate(outputs).reshape(len(values), -1)

    batch = batch_of(*lengths)
    out = cpu.buffer(batch.rows, heads * head_dim)
    exact, errors = attention(qkv), []
    for allows_int16 in (False, True):
        inputs = buffer_of(cpu, batch.rows, qkv)
        cpu.attend_unpaged(out, inputs, head_dim, head_dim**-0.5, batch, allows_int16=allows_int16)
        errors.append(np.linalg.norm(cpu.read(out) - exact))
    assert errors[0] < errors[1] < np.linalg.norm(attention(in_f16(qkv)) - exact)
