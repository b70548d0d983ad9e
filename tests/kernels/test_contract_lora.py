"""LoRA's operations on every backend, against plain products of the unpacked matrices."""

import numpy as np
import pytest

from tests.support.buffers import filled, floats
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.lora import LINE_BYTES, LOW_RANK_WIDTH, LoraBatch, LoraPair, LoraTarget, LoraUse, pack_adapter
from treadle.kernels.reference import ReferenceBackend

COLUMNS = 70
TARGETS = [LoraTarget(2, 1043), LoraTarget(0, 5), LoraTarget(3, 32)]
WIDTH = sum(target.rows for target in TARGETS)
RANKS = [{2: 20, 0: 1, 3: 16}, {2: 3, 3: 33}]  # of each adapter, by target
# Each sequence's length, and its adapters with their scales.
SEQUENCES = [(1, [(0, 1.0)]), (27, [(1, -0.5), (0, 2.0)]), (2, []), (1, [(1, 1.0)]), (1, [(1, 1.0)])]


def random_adapters():
    """The second one's B is too small for float16 as it stands."""
    rng = np.random.default_rng(0)
    heights = dict(TARGETS)

    def pair(target, rank, size):
        a, b = (floats(rng.integers(-999, 999, shape) / 1024) for shape in ((rank, COLUMNS), (heights[target], rank)))
        return LoraPair(a, b * np.float32(size), 0.1 / size)

    sizes = 1, 2.0**-26
    return [{n: pair(n, rank, size) for n, rank in ranks.items()} for ranks, size in zip(RANKS, sizes, strict=True)]


def load(backend, sequences, tokens):
    """Return a pool with both adapters, whose batch has these sequences. Each one's last row is an output."""
    batch = ForwardBatch(40, 8, 2, 8)
    pool = backend.lora_pool(1 << 18, LoraBatch(batch))
    first_lines = [3, 4000]
    for line, pairs in zip(first_lines, random_adapters(), strict=True):
        backend.write_lora(pool, line * LINE_BYTES, pack_adapter(4, pairs))
    for length, _ in sequences:
        batch.add(tokens[batch.rows.count :][:length], 0, [0, 0], outputs=1)
    pool.batch.fill([[LoraUse(first_lines[index], scale) for index, scale in uses] for _, uses in sequences])
    return pool, batch


def expected_products(x, uses_by_row, targets=TARGETS):
    adapters = random_adapters()
    parts = [np.zeros((len(x), target.rows)) for target in targets]
    for part, target in zip(parts, targets, strict=True):
        for row, uses in enumerate(uses_by_row):
            for index, scale in uses:
                if pair := adapters[index].get(target.number):
                    part[row] += scale * pair.factor * (pair.b @ (pair.a @ x[row].astype(float)))
    return np.concatenate(parts, axis=1)


def products(backend, sequences, x, bias=None, on_outputs=False):
    pool, batch = load(backend, sequences, [0] * 40)
    rows = batch.outputs if on_outputs else batch.rows
    low_rank, out = backend.buffer(rows, LOW_RANK_WIDTH), backend.buffer(rows, WIDTH + 9)
    inputs = filled(backend, np.pad(x, ((0, 0), (3, 2))), rows)
    backend.lora_shrink(low_rank, inputs.columns(3, COLUMNS), pool, TARGETS)
    backend.lora_expand(out, low_rank, pool, TARGETS, None if bias is None else backend.vector(bias))
    return backend.read(out)[:, :WIDTH]


@pytest.mark.parametrize("on_outputs", [False, True])
def test_each_row_gets_the_bias_and_the_products_of_its_own_adapters(backend, on_outputs):
    uses_by_row = [uses for length, uses in SEQUENCES for _ in range(1 if on_outputs else length)]
    rng = np.random.default_rng(1)
    x, bias = floats(rng.standard_normal((len(uses_by_row), COLUMNS))), floats(rng.standard_normal(WIDTH))
    expected = bias + expected_products(x, uses_by_row)
    for each in (backend, ReferenceBackend()):
        np.testing.assert_allclose(products(each, SEQUENCES, x, bias, on_outputs), expected, atol=1e-4)


def test_a_rows_bits_do_not_depend_on_the_other_rows(backend):
    x = floats(np.random.default_rng(2).standard_normal((32, COLUMNS)))
    together = products(backend, SEQUENCES, x)
    assert np.array_equal(products(backend, [(1, SEQUENCES[1][1])], x[9:10]), together[9:10])
    assert not together[28:30].any()


def test_an_embedding_gets_the_column_of_a_for_its_token(backend):
    tokens = np.random.default_rng(3).integers(0, COLUMNS, 32).tolist()
    uses_by_row = [uses for length, uses in SEQUENCES for _ in range(length)]
    expected = 1 + expected_products(3 * np.eye(COLUMNS)[tokens], uses_by_row, TARGETS[:1])
    for each in (backend, ReferenceBackend()):
        pool, batch = load(each, SEQUENCES, tokens)
        low_rank, out = each.buffer(batch.rows, LOW_RANK_WIDTH), filled(each, np.ones(expected.shape), batch.rows)
        each.lora_look_up(low_rank, pool, TARGETS[0], COLUMNS, scale=3.0)
        each.lora_expand(out, low_rank, pool, TARGETS[:1], add=True)
        np.testing.assert_allclose(each.read(out), expected, atol=1e-5)


def test_a_bias_for_each_row_gives_the_bits_of_that_rows_own_vector(backend):
    rng = np.random.default_rng(4)
    gate, up = (backend.matrix("F32", (40, 64), floats(rng.standard_normal(2560)).view(np.uint8)) for _ in range(2))
    x = filled(backend, rng.standard_normal((19, 64)))
    biases = floats(rng.standard_normal((19, 87)))

    def both_projections(bias):
        plain, gated = backend.buffer(x.rows, 80), backend.buffer(x.rows, 40)
        backend.project(plain, x, [gate, up], bias=bias, cap=20.0)
        backend.project_gated(gated, x, gate, up, bias=bias)
        return np.concatenate([backend.read(plain), backend.read(gated)], axis=1)

    by_row = both_projections(filled(backend, biases, x.rows))
    for row in (0, 18):
        assert np.array_equal(by_row[row], both_projections(backend.vector(biases[row, :80]))[row])
