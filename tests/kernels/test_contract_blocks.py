"""The operations that newer decoders, encoders and vision towers add, on every backend, against the reference."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.devices import HALF_ERROR, rounds_to_half
from tests.kernels.test_contract_architectures import matrix
from tests.kernels.test_contract_attention import largest_error
from tests.support.buffers import filled, floats
from tests.support.weights import exact_in_int8
from treadle.kernels.batch import NO_SLOT, ForwardBatch, pages_for
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import DeltaNetWeights, ExpertWeights, LayerNorm, RoutingRule, RowCount


@pytest.fixture
def agrees(backend, reference):
    """Checks that a function of a backend and of random numbers returns the same for this one as for the reference."""

    def check(compute, atol):
        got, expected = (compute(each, np.random.default_rng(0)) for each in (backend, reference))
        assert np.std(expected) > 20 * atol
        np.testing.assert_allclose(got, expected, atol=atol)

    return check


def vector(backend, rng, length, low=-1.0, high=1.0):
    return backend.vector(floats(rng.uniform(low, high, length)))


def random_norm(backend, rng, width):
    return backend.norm(floats(rng.uniform(0.5, 1.5, width)), 1e-3)


def test_columns_are_combined_in_each_mode_with_each_activation(agrees):
    def compute(backend, rng):
        x = filled(backend, 3 * rng.standard_normal((3, 50)))
        out = filled(backend, rng.standard_normal((3, 44)), x.rows)
        results = []
        for index, activation in enumerate(["identity", "silu", "gelu", "exact_gelu", "quick_gelu", "sigmoid", "tanh"]):
            mode = ("add", "multiply", "write")[index % 3]
            backend.combine(out.heads(22).part(2, 19), x.heads(25).part(5, 19), mode, activation, factor=0.7)
            results.append(backend.read(out))
        backend.combine(out.columns(), x.columns(7, 1), "multiply", "sigmoid")
        backend.combine(out.columns(), out.columns(), "write", factor=-2)
        return [*results, backend.read(out)]

    agrees(compute, 2e-5)


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_each_head_is_normalised_by_itself(agrees, kind):
    def compute(backend, rng):
        x = filled(backend, 1 + 3 * rng.standard_normal((3, 120)))
        out = filled(backend, rng.standard_normal((3, 111)), x.rows)
        norm = random_norm(backend, rng, 37)
        if kind == "layer":
            norm = LayerNorm(1e-3, vector(backend, rng, 37), vector(backend, rng, 37))
        heads = x.heads(40).part(3, 37)
        backend.normalize(out.heads(37), heads, norm, add=True)
        backend.normalize(heads, heads, norm)
        return np.hstack([backend.read(out), backend.read(x)])

    agrees(compute, 2e-5)


def test_rows_are_gathered_by_position(backend):
    batch = ForwardBatch(4, 1, 1, 1)
    batch.add([0] * 3, 5, [0], outputs=0)
    table = floats(np.arange(90).reshape(9, 10))
    out = backend.buffer(batch.rows, 10)
    backend.gather(out, filled(backend, table), batch, batch.positions)
    np.testing.assert_array_equal(backend.read(out), table[5:8])


@pytest.mark.parametrize("gating", ["silu", "identity", "clamped_swiglu"])
def test_a_gated_matmul_takes_both_biases(agrees, gating):
    def compute(backend, rng):
        x = filled(backend, exact_in_int8(rng, 5, 96))
        out = backend.buffer(x.rows, 27)
        matrices = (matrix(backend, seed, "Q8_0", 27, 96) for seed in (0, 1))
        backend.project_gated(out, x, *matrices, activation=gating, bias=vector(backend, rng, 54, -12, 12))
        return backend.read(out)

    agrees(compute, 5e-4)


@pytest.mark.parametrize(("format", "rows"), [("Q8_0", 1), ("F16", 9), ("Q4_0", 260)])
def test_each_head_is_multiplied_by_its_own_matrix(agrees, backend, format, rows):
    def compute(backend, rng):
        x = filled(backend, exact_in_int8(rng, rows, 3 * 96))
        out = filled(backend, rng.standard_normal((rows, 3 * 56)), x.rows)
        stack = matrix(backend, 0, format, 3 * 48, 64)
        backend.project_heads(out.heads(56).part(8, 48), x.heads(96).part(32, 64), stack)
        return backend.read(out)

    agrees(compute, 10 * HALF_ERROR if rounds_to_half(backend) else 1e-4)


@pytest.mark.parametrize(
    "rule",
    [
        RoutingRule(3, renormalises=False, scale=2.5),
        RoutingRule(4, groups=4, used_groups=2),
        RoutingRule(3, "sigmoid"),
        RoutingRule(4, "sigmoid", renormalises=False, groups=4, used_groups=2),
    ],
)
@pytest.mark.parametrize("has_vectors", [False, True])
def test_experts_are_chosen_and_weighed_by_the_rule(agrees, rule, has_vectors):
    def compute(backend, rng):
        logits = filled(backend, rng.standard_normal((40, 20)))
        routing = backend.buffer(logits.rows, 2 * rule.experts_per_token)
        vectors = {"choice_bias": vector(backend, rng, 20, 0, 0.3), "expert_scales": vector(backend, rng, 20)}
        backend.route(routing, logits, replace(rule, **vectors) if has_vectors else rule)
        return backend.read(routing)

    agrees(compute, 1e-5)


def test_experts_with_biases_and_clamps_are_written(agrees, backend):
    def compute(backend, rng):
        x = filled(backend, rng.standard_normal((7, 32)))
        out = filled(backend, rng.standard_normal((7, 32)), x.rows)
        routing = filled(backend, [[*rng.permutation(3)[:2], 0.7, 0.4] for _ in range(7)], x.rows)
        shapes = (3 * 48, 32), (3 * 48, 32), (3 * 32, 48)
        stacks = [matrix(backend, seed, "F16", *shape) for seed, shape in enumerate(shapes)]
        biases = tuple(vector(backend, rng, stack.rows, -9, 9) for stack in stacks)
        backend.mix_experts(out, x, routing, ExpertWeights(*stacks, "clamped_swiglu", biases), add=False)
        return backend.read(out)

    agrees(compute, 200 * HALF_ERROR if rounds_to_half(backend) else 1e-4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "types"),
    [
        (4, 2, 24, ("f16", "f16")),
        (2, 1, 512, ("f16", "f16")),
        (3, 1, 576, ("f16", None)),
        (5, 1, 48, ("q8_0", None)),
    ],
)
def test_attention_with_sinks_in_a_second_group_whose_old_pages_are_gone(
    agrees, backend, heads, kv_heads, head_dim, types
):
    """The second step's rows also attend from Q alone, and are fetched."""
    window, first, total = 20, 137, 140

    def compute(backend, rng):
        batch = ForwardBatch(first, 1, pages_for(total), 1, groups=2)
        cache = backend.cache(pages_for(total), kv_heads, head_dim, *types, group=1)
        scales = floats(rng.uniform(0.8, 1.2, 20))
        rope = Rope(0.5 ** np.arange(8), total, query_scales=scales, query_scale_tokens=7)
        norms = tuple(random_norm(backend, rng, head_dim) for _ in range(2 if cache.is_latent else 3))
        sinks = vector(backend, rng, heads, -3, 6)
        qkv = backend.buffer(batch.rows, (heads + cache.stored_heads) * head_dim)
        queries, out, again = (backend.buffer(batch.rows, heads * head_dim) for _ in range(3))
        tables = np.stack([np.full(pages_for(total), -(2**30)), rng.permutation(pages_for(total))])
        for start, end in (0, first), (first, total):
            tables[1, : max(0, start + 1 - window) // 16] = -(2**30)
            batch.clear()
            batch.add([0] * (end - start), start, tables, outputs=0)
            values = floats(rng.standard_normal((end - start, qkv.width)))
            backend.write(qkv, values)
            backend.rope_store(qkv, cache, rope, batch, norms)
        backend.attend(out, qkv, cache, head_dim**-0.5, batch, window, sinks=sinks)
        backend.write(queries, floats(values[:, : queries.width]))
        backend.rotate(queries.heads(head_dim), rope, batch, norms[0])
        backend.attend(again, queries, cache, head_dim**-0.5, batch, window, sinks=sinks)
        np.testing.assert_array_equal(backend.read(again), backend.read(out))
        backend.fetch(qkv, cache, batch)
        return np.hstack([backend.read(out), backend.read(qkv)])

    agrees(compute, 0.03 if "q8_0" in types else max(4e-3, largest_error(backend)))


def test_a_span_sees_all_of_itself(agrees, backend):
    def compute(backend, rng):
        batch = ForwardBatch(140, 1, 9, 1)
        batch.add([0] * 140, 0, range(9), outputs=0)
        batch.span_ends[:] = batch.positions
        batch.span_ends[100:135] = 134
        cache = backend.cache(9, 1, 16)
        qkv = filled(backend, rng.standard_normal((140, 64)), batch.rows)
        out = backend.buffer(batch.rows, 32)
        backend.rope_store(qkv, cache, Rope(np.ones(4), 140), batch)
        backend.attend(out, qkv, cache, 0.5, batch, window=30, mask="spans")
        return backend.read(out)

    agrees(compute, largest_error(backend))


def test_exact_gelu_follows_the_error_function_far_into_both_tails(backend):
    values = floats([[*np.linspace(-9, 9, 597), -1e4, 1e4, -1e30, 1e30]])
    x = filled(backend, values, RowCount(1))
    backend.combine(x.columns(), x.columns(), "write", "exact_gelu")
    expected = [value * math.erfc(-value / 2**0.5) / 2 for value in values[0].tolist()]
    np.testing.assert_allclose(backend.read(x)[0], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("mask", "window", "head_dim"), [("bidirectional", 0, 44), ("bidirectional", 4, 20), ("causal", 0, 20)]
)
def test_attention_without_pages_stays_within_each_sequence(agrees, backend, mask, window, head_dim):
    # The longest spans three of the backend's blocks of keys.
    lengths = (21, 1, 70, 9) if backend.device == "cuda" else (21, 1, 270, 9)

    def compute(backend, rng):
        batch = ForwardBatch(sum(lengths), len(lengths), 17, 1)
        for length in lengths:
            batch.add([0] * length, 0, [0] * 17, outputs=0)
        qkv = filled(backend, rng.standard_normal((sum(lengths), 8 * head_dim)), batch.rows)
        out = backend.buffer(batch.rows, 4 * head_dim)
        backend.attend_unpaged(out, qkv, head_dim, 0.4, batch, mask, window)
        return backend.read(out)

    agrees(compute, largest_error(backend))


@pytest.mark.parametrize(("mask", "window"), [("bidirectional", 0), ("causal", 20)])
def test_attention_without_pages_gives_a_sequence_the_same_bits_wherever_it_lies(backend, mask, window):
    rows = floats(np.random.default_rng(0).standard_normal((48, 3 * 16)))

    def last_rows(lengths):
        batch = ForwardBatch(sum(lengths), len(lengths), 3, 1)
        batch.fill([0] * sum(lengths), lengths, [0] * len(lengths), [0] * len(lengths), tables=[])
        out = backend.buffer(batch.rows, 16)
        backend.attend_unpaged(out, filled(backend, rows[-sum(lengths) :], batch.rows), 16, 0.4, batch, mask, window)
        return backend.read(out)[-43:]

    assert last_rows([43]).tobytes() == last_rows([2, 3, 43]).tobytes()


class DeltaLayer:
    """A convolution and a delta net of two key heads and four value heads, with five state slots."""

    def __init__(self, backend, head_dim=32, tiles_key_heads=True):
        rng = np.random.default_rng(1)
        channels = 8 * head_dim
        self.inputs = floats(rng.standard_normal((2, 12, channels + 8)))  # of two sequences
        self.backend = backend
        self.batch = batch = ForwardBatch(24, 2, 1, 1)
        self.x = backend.buffer(batch.rows, channels + 8)
        self.out = backend.buffer(batch.rows, 4 * head_dim)
        qkv = backend.buffer(batch.rows, channels)
        taps = vector(backend, rng, 4 * channels)
        decays = vector(backend, rng, 4, -0.5, -0.01), vector(backend, rng, 4)
        weights = DeltaNetWeights(2, 4, head_dim, tiles_key_heads, *decays)
        latest_inputs, matrices = backend.state(5, 3 * channels), backend.state(5, 4 * head_dim**2)

        def operations():
            backend.convolve(qkv, self.x.columns(0, channels), taps, latest_inputs, batch, "silu")
            backend.delta_net(self.out, qkv, self.x.columns(channels), weights, matrices, batch)

        self.replay = backend.record(operations)

    def step(self, *chunks):
        """A chunk is a sequence, its first row and its end, its source slot, and the target slots of its last rows."""
        self.batch.clear()
        for _, start, end, source, targets in chunks:
            self.batch.add([0] * (end - start), start, [0], 0, source, targets)
        self.backend.write(self.x, np.vstack([self.inputs[sequence, start:end] for sequence, start, end, *_ in chunks]))
        self.replay()
        return self.backend.read(self.out)


@pytest.mark.parametrize(("head_dim", "tiles_key_heads"), [(32, False), (128, True)])
def test_a_convolution_and_a_delta_net_match(agrees, head_dim, tiles_key_heads):
    agrees(lambda backend, _: DeltaLayer(backend, head_dim, tiles_key_heads).step((0, 0, 12, NO_SLOT, [])), 2e-6)


def test_recurrent_state_gives_the_same_bits_from_any_slot_that_a_row_was_written_to(backend):
    layer = DeltaLayer(backend)
    whole, other = np.split(layer.step((0, 0, 12, NO_SLOT, []), (1, 0, 12, NO_SLOT, [])), 2)
    check = np.testing.assert_array_equal
    check(layer.step((0, 0, 6, NO_SLOT, [1, NO_SLOT, NO_SLOT, 2, 3])), whole[:6])
    check(layer.step((1, 0, 1, NO_SLOT, [0]), (0, 6, 7, 3, [3])), [other[0], whole[6]])
    check(layer.step((0, 7, 10, 3, [3, NO_SLOT, 4]), (1, 1, 12, 0, [])), np.vstack([whole[7:10], other[1:]]))
    for start, slot in (2, 1), (5, 2), (8, 3), (10, 4), (2, 1):
        check(layer.step((0, start, 12, slot, [])), whole[start:])
