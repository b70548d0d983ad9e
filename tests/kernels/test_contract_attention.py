"""Every backend's RoPE, cache write and paged attention against the reference."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.devices import HALF_ERROR, open_named, rounds_to_half
from tests.support.buffers import filled
from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.rope import Rope

SHAPES = [(9, 3, 64), (4, 4, 16), (7, 1, 40), (10, 2, 6), (50, 1, 8), (2, 1, 256)]  # heads, KV heads, head size


def rope_for(rotated, positions=1024):
    return Rope(10000.0 ** -(np.arange(0, rotated, 2) / rotated), positions)


def attention(backend, shape, sequences, steps, seed=0, types=("f16", "f16"), **options):
    """Feed `sequences` of QKV rows in `steps`, each a count for every sequence, through shuffled and dirty pages."""
    heads, kv_heads, head_dim = shape
    needs = [pages_for(len(sequence)) for sequence in sequences]
    tables = np.split(np.random.default_rng(seed).permutation(sum(needs)), np.cumsum(needs))
    cache, rope = backend.cache(sum(needs), kv_heads, head_dim, *types), rope_for(head_dim)
    batch = ForwardBatch(16 * sum(needs), len(sequences), sum(needs), 1)
    batch.add([0] * 16 * sum(needs), 0, range(sum(needs)), outputs=0)
    dirt = np.full((16 * sum(needs), sequences[0].shape[1]), np.nan)
    backend.rope_store(filled(backend, dirt, batch.rows), cache, rope_for(2, len(dirt)), batch)

    results, done = [[] for _ in sequences], [0] * len(sequences)
    for counts in steps:
        batch.clear()
        rows = []
        for index, count in enumerate(counts):
            if count:
                batch.add([0] * count, done[index], tables[index], outputs=0)
                rows.append(sequences[index][done[index] : done[index] + count])
                done[index] += count
        qkv, out = filled(backend, np.concatenate(rows), batch.rows), backend.buffer(batch.rows, heads * head_dim)
        backend.rope_store(qkv, cache, rope, batch)
        backend.attend(out, qkv, cache, head_dim**-0.5, batch, **options)
        for result, part in zip(results, np.split(backend.read(out), np.cumsum(counts)), strict=False):
            result.append(part)
    return [np.concatenate(result) for result in results]


def random_qkv(shape, *lengths):
    heads, kv_heads, head_dim = shape
    rng = np.random.default_rng(1)
    return [rng.standard_normal((length, (heads + 2 * kv_heads) * head_dim), np.float32) * 1.5 for length in lengths]


def mean_error(backend):
    """Rounding Q, the softmax's weights and a dequantised K and V each moves a value by about 0.4 of `HALF_ERROR`.

    They add as independent errors do, and both the scores and the values here have a spread of about 2.
    """
    return 4**0.5 * 0.4 * 2 * HALF_ERROR if rounds_to_half(backend) else 1e-5


def largest_error(backend):
    """A key on the edge between two float16 values may round the other way. A rare error is 8 times the mean."""
    return 5e-3 + (8 * mean_error(backend) if rounds_to_half(backend) else 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_over_a_mixed_ragged_batch_matches(backend, reference, shape):
    sequences, steps = (
        random_qkv(shape, 275, 1, 130, 17),
        [(120, 1, 127, 0), (153, 0, 1, 16), (1, 0, 1, 1), (1, 0, 1, 0)],
    )
    got, expected = (
        np.concatenate(attention(implementation, shape, sequences, steps)) for implementation in (backend, reference)
    )
    np.testing.assert_allclose(got, expected, atol=largest_error(backend))
    assert np.abs(got - expected).mean() < mean_error(backend)


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16"), ("f16", "q8_0")])
@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[2]])
def test_attention_over_a_quantised_cache_matches(backend, reference, shape, types):
    sequences, steps = random_qkv(shape, 140, 19), [(139, 2), (1, 17)]
    got, expected = (
        np.concatenate(attention(implementation, shape, sequences, steps, types=types))
        for implementation in (backend, reference)
    )
    np.testing.assert_allclose(got, expected, atol=3e-2)
    assert np.abs(got - expected).mean() < mean_error(backend)


@pytest.mark.parametrize(("shape", "cache_type"), [*((shape, "f16") for shape in SHAPES[:4]), (SHAPES[2], "q8_0")])
def test_attention_is_the_same_bits_however_it_is_chunked_batched_and_threaded(
    backend, backend_name, shape, cache_type
):
    types = cache_type, cache_type
    long, other = random_qkv(shape, 400, 140)
    [whole] = attention(backend, shape, [long], [(400,)], types=types)
    steps = [(1, 100), (126, 1), (1, 1), (1, 30), (2, 1), (124, 1), (3, 1), (137, 1), *[(1, 1)] * 4, (1, 0)]
    for threads in (1, 2, 5) if backend.device == "cpu" else (1,):
        with closing(open_named(backend_name, threads)) as threaded:
            np.testing.assert_array_equal(attention(threaded, shape, [long, other], steps, threads, types)[0], whole)


def test_values_beyond_float16_and_huge_scores_stay_finite(backend, reference):
    [sequence] = random_qkv((2, 1, 16), 140)
    sequence[130] *= 1e6
    got, expected = (
        attention(implementation, (2, 1, 16), [sequence], [(140,)])[0] for implementation in (backend, reference)
    )
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=largest_error(backend))


@pytest.mark.parametrize("rotated", [64, 20])
@pytest.mark.parametrize("position", [0, 250, 131_060])
def test_rope_holds_float32s_precision_at_any_position(backend, reference, position, rotated):
    batch, [rows] = ForwardBatch(12, 1, 8192, 1), random_qkv((3, 1, 64), 12)
    batch.add([0] * 12, position, np.arange(8192) % 2, outputs=0)
    results = []
    for implementation in (backend, reference):
        qkv = filled(implementation, rows, batch.rows)
        implementation.rope_store(qkv, implementation.cache(2, 1, 64), rope_for(rotated, 131_072), batch)
        results.append(implementation.read(qkv)[:, : 3 * 64])
    np.testing.assert_allclose(*results, atol=2e-6)


def test_each_head_of_q_and_k_is_normed_before_it_is_rotated(backend, reference):
    batch, [rows] = ForwardBatch(20, 1, 2, 1), random_qkv((4, 2, 40), 20)
    batch.add([0] * 20, 0, [1, 0], outputs=0)
    weights, results = np.random.default_rng(0).uniform(0.5, 1.5, (2, 40)).astype(np.float32), []
    for implementation in (backend, reference):
        qkv, out, cache = (
            filled(implementation, rows * 3, batch.rows),
            implementation.buffer(batch.rows, 160),
            implementation.cache(2, 2, 40),
        )
        implementation.rope_store(
            qkv,
            cache,
            rope_for(40),
            batch,
            (implementation.norm(weights[0], 1e-2), implementation.norm(weights[1], 1e-2)),
        )
        implementation.attend(out, qkv, cache, 0.15, batch)
        results.append((implementation.read(qkv)[:, :160], implementation.read(out)))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=3e-6)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=2e-2)
