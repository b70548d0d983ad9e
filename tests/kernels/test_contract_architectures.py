"""What some architectures add, on every backend, against the reference: biases, caps, GELU, windows and experts."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.devices import HALF_ERROR, open_named, rounds_to_half
from tests.kernels.test_contract_attention import attention, largest_error, mean_error, random_qkv
from tests.support.buffers import filled, floats
from tests.support.weights import exact_in_int8, random_blocks
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.tensors import ExpertWeights, RoutingRule, RowCount


def matrix(backend, seed, format, rows, columns):
    return backend.matrix(format, (rows, columns), random_blocks(np.random.default_rng(seed), format, rows, columns))


def test_an_embedding_is_scaled(backend, reference):
    batch = ForwardBatch(5, 1, 1, 1)
    batch.add([3, 0, 19], 0, [0], outputs=0)
    plain, scaled = reference.buffer(batch.rows, 96), backend.buffer(batch.rows, 96)
    reference.embed(plain, matrix(reference, 0, "Q8_0", 20, 96), batch)
    backend.embed(scaled, matrix(backend, 0, "Q8_0", 20, 96), batch, scale=9.8)
    np.testing.assert_allclose(backend.read(scaled), 9.8 * reference.read(plain), rtol=1e-6)


@pytest.mark.parametrize(("add", "cap"), [(False, 0), (True, 0), (False, 1.5), (True, 30)])
def test_a_product_gets_its_bias_and_then_its_cap(backend, reference, add, cap):
    rng = np.random.default_rng(0)
    x, start, bias = exact_in_int8(rng, 19, 256), rng.standard_normal((19, 56)), floats(rng.standard_normal(56))
    x[0] *= 4096
    shapes = [("Q4_K", 19), ("Q8_0", 5), ("Q8_0", 32)]
    products = np.concatenate([x @ matrix(reference, 1, *shape, 256).data.T for shape in shapes], axis=1) + bias
    expected = (cap * np.tanh(products / cap) if cap else products) + (start if add else 0)
    inputs, matrices = filled(backend, x), [matrix(backend, 1, *shape, 256) for shape in shapes]
    out = filled(backend, start, inputs.rows)
    backend.project(out, inputs, matrices, add=add, bias=backend.vector(bias), cap=cap)
    np.testing.assert_allclose(backend.read(out)[1:], expected[1:], atol=4e-5)
    np.testing.assert_allclose(backend.read(out)[0], expected[0], atol=2e-2)


def test_the_gated_matmul_applies_gelu_even_to_huge_gates(backend, reference):
    x, results = exact_in_int8(np.random.default_rng(3), 11, 96), []
    x[0] *= 2.0**40
    for implementation in (backend, reference):
        inputs = filled(implementation, x)
        out = implementation.buffer(inputs.rows, 27)
        implementation.project_gated(
            out, inputs, *(matrix(implementation, seed, "Q8_0", 27, 96) for seed in (0, 1)), activation="gelu"
        )
        results.append(implementation.read(out))
    np.testing.assert_allclose(results[0][1:], results[1][1:], atol=1e-4)
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-5 * np.abs(results[1][0]).max())


@pytest.mark.parametrize("width", [77, 2304])
def test_a_normed_row_is_added(backend, width):
    rng = np.random.default_rng(0)
    (start, x), weights = rng.standard_normal((2, 5, width)) * 3, floats(rng.uniform(0.5, 1.5, width))
    out = filled(backend, start)
    backend.normalize(out.columns(), filled(backend, x, out.rows).columns(), backend.norm(weights, 0.1), add=True)
    expected = start + x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.1) * weights
    np.testing.assert_allclose(backend.read(out), expected, atol=1e-5)


@pytest.mark.parametrize(("window", "cap"), [(1, 0), (5, 0), (128, 0), (130, 2.0), (0, 2.0), (4096, 50.0)])
def test_attention_with_a_window_and_a_cap_matches(backend, reference, window, cap):
    shape, steps = (4, 2, 16), [(120, 1), (270, 131), (1, 1)]
    got, expected = (
        np.concatenate(attention(implementation, shape, random_qkv(shape, 391, 133), steps, window=window, cap=cap))
        for implementation in (backend, reference)
    )
    np.testing.assert_allclose(got, expected, atol=largest_error(backend))
    assert np.abs(got - expected).mean() < mean_error(backend)


@pytest.mark.parametrize(("shape", "window"), [((4, 4, 16), 37), ((6, 2, 16), 200)])
def test_a_window_gives_the_same_bits_however_it_is_chunked(backend, backend_name, shape, window):
    long, other = random_qkv(shape, 400, 140)
    [whole] = attention(backend, shape, [long], [(400,)], window=window, cap=3.0)
    steps = [(1, 100), (126, 1), (35, 1), (1, 1), (1, 1), (1, 30), (160, 1), (4, 1), (68, 1), *[(1, 1)] * 3]
    for threads in (1, 5) if backend.device == "cpu" else (1,):
        with closing(open_named(backend_name, threads)) as threaded:
            chunked = attention(threaded, shape, [long, other], steps, threads, window=window, cap=3.0)
            np.testing.assert_array_equal(chunked[0], whole)


class Mixture:
    """A router and its experts, as a layer composes them. Calling it adds their output to some rows."""

    def __init__(self, backend, formats, count, used, width, inner, router=None):
        gate, up, down = formats
        rng = np.random.default_rng(7)
        # Few enough digits for float16, and scores far enough apart that no backend's rounding changes a choice.
        router = floats(rng.integers(-8, 9, (count, width)) / 16 if router is None else router)
        self.backend = backend
        self.rule = RoutingRule(used)
        self.router = backend.matrix("F32", router.shape, router.view(np.uint8).ravel())
        self.experts = ExpertWeights(
            matrix(backend, 1, gate, count * inner, width),
            matrix(backend, 2, up, count * inner, width),
            matrix(backend, 3, down, count * width, inner),
        )
        self.norm = backend.norm(floats(rng.uniform(0.5, 1.5, width)), 1e-5)

    def operations_on(self, x):
        """Allocate the buffers, and return a function that calls the operations."""
        backend = self.backend
        widths = x.width, self.router.rows, 2 * self.rule.experts_per_token
        normed, logits, routing = (backend.buffer(x.rows, width) for width in widths)

        def operations():
            backend.normalize(normed.columns(), x.columns(), self.norm)
            backend.project(logits, normed, [self.router])
            backend.route(routing, logits, self.rule)
            backend.mix_experts(x, normed, routing, self.experts)

        return operations

    def __call__(self, values):
        x = filled(self.backend, values)
        self.operations_on(x)()
        return self.backend.read(x)


@pytest.mark.parametrize(
    ("formats", "sizes", "rows", "error"),
    [
        (("F32", "F32", "F32"), (5, 2, 48, 80), 1, 1e-5),
        (("F16", "F16", "F16"), (2, 2, 32, 16), 150, 1e-5),
        (("F16", "BF16", "F32"), (70, 8, 32, 16), 9, 1e-5),
        (("Q8_0", "Q8_0", "Q8_0"), (8, 3, 96, 64), 21, 0.08),
        (("Q4_K", "Q5_0", "Q6_K"), (3, 1, 256, 256), 7, 0.15),
        pytest.param(("IQ2_XXS", "IQ1_M", "IQ3_S"), (3, 2, 256, 256), 7, 0.15, marks=pytest.mark.tier2),
    ],
)
def test_each_row_adds_its_best_experts_by_their_routing_weights(backend, reference, formats, sizes, rows, error):
    x = np.random.default_rng(0).standard_normal((rows, sizes[2]))
    got, expected = (Mixture(implementation, formats, *sizes)(x) for implementation in (backend, reference))
    assert np.abs(expected - x).mean() > 0.1
    np.testing.assert_allclose(got, expected, atol=error + (30 * HALF_ERROR if rounds_to_half(backend) else 0))


def test_the_lower_expert_wins_a_tie_and_nan_stays_in_its_row(backend, reference):
    x = np.random.default_rng(0).standard_normal((4, 32))
    x[2, 5] = np.nan
    with np.errstate(invalid="ignore"):
        got, expected = (
            Mixture(implementation, ["F16"] * 3, 40, 3, 32, 32, np.zeros((40, 32)))(x)
            for implementation in (backend, reference)
        )
    assert np.isnan(got[2]).all()
    np.testing.assert_allclose(got, expected, atol=30 * HALF_ERROR)


@pytest.mark.parametrize("format", ["F16", "Q4_0"])
def test_a_rows_experts_give_the_same_bits_alone_in_a_batch_and_recorded(backend, format):
    x, run = floats(np.random.default_rng(0).standard_normal((140, 64))), Mixture(backend, [format] * 3, 3, 2, 64, 32)
    together = run(x)
    rows = RowCount(140)
    buffer = backend.buffer(rows, 64)
    step = backend.record(run.operations_on(buffer))
    for first, end in [(0, 1), (139, 140), (5, 5), (20, 25), (100, 133)]:
        rows.count = end - first
        backend.write(buffer, x[first:])
        step()
        np.testing.assert_array_equal(backend.read(buffer), together[first:end])
