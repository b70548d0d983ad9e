"""Every backend's operations on logits against the reference."""

import numpy as np
import pytest

from tests.support.buffers import filled, floats, ints

WIDTHS = [1, 7, 300, 5003, 49_152]


def hard_rows(width):
    rng = np.random.default_rng(width)
    normal = rng.standard_normal(width) * 3
    return floats(
        [
            normal,
            normal / 30,
            np.round(normal),  # ties, with 0 and -0 among them
            np.zeros(width),
            np.sort(normal),
            np.sort(normal)[::-1],
            np.where(rng.random(width) < 0.99, -np.inf, normal),
            np.where(rng.random(width) < 0.2, np.nan, normal),
            np.where(np.arange(width) % 256 < 3, normal + 20, normal),
            np.full(width, -np.inf),
            normal - 1000,
        ]
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("k", [1, 5, 128, 1024])
def test_top_k_gives_the_best_in_order_with_ties_to_the_lower_id(backend, reference, width, k):
    logits = hard_rows(width)
    rows = ints(range(len(logits)))[::-1].copy()
    got, expected = (each.top_k(filled(each, logits), rows, k) for each in (backend, reference))
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_array_equal(got[1], expected[1])


@pytest.mark.parametrize("width", WIDTHS)
def test_log_sum_exp_matches(backend, reference, width):
    logits = hard_rows(width)
    results = [each.log_sum_exp(filled(each, logits), ints(range(len(logits)))) for each in (backend, reference)]
    np.testing.assert_allclose(*results, rtol=1e-6, atol=1e-6)


def survivors(backend, logits, top_k, top_p, min_p):
    buffer, count = filled(backend, logits), len(logits)
    backend.cut(buffer, ints(range(count)), ints([top_k] * count), floats([top_p] * count), floats([min_p] * count))
    after = backend.read(buffer)
    np.testing.assert_array_equal(after[after > -np.inf], logits[after > -np.inf])
    return after > -np.inf


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (0, 1, 0),
        (2000, 1, 0),
        (3, 1, 0),
        (0, 0.9, 0),
        (0, 0, 0),
        (0, 1, 0.05),
        (0, 1, 1),
        (0, 0.95, 0.01),
        (1500, 0.6, 0.2),
    ],
)
def test_a_cut_keeps_what_the_three_filters_would(backend, reference, width, top_k, top_p, min_p):
    logits = hard_rows(width)
    got = survivors(backend, logits, top_k, top_p, min_p)
    # The masses are float32, so the edge of top-p may fall either way within their error.
    slack = 2e-6 * (0 < top_p < 1)
    assert (got >= survivors(reference, logits, top_k, top_p - slack, min_p)).all()
    assert (got <= survivors(reference, logits, top_k, top_p + slack, min_p)).all()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("temperature", [1e-20, 0.7, 5, 1e30])
def test_a_draw_lands_where_the_running_sum_passes_the_uniform(backend, reference, width, temperature):
    logits = hard_rows(width)
    rows, temperatures = ints(range(len(logits))), floats([temperature] * len(logits))
    for uniform in (0, 0.123, 0.77, 1 - 2**-24):
        got, least, most = (
            each.draw(filled(each, logits), rows, temperatures, floats([np.clip(u, 0, 1 - 2**-24)] * len(rows)))
            for each, u in [(backend, uniform), (reference, uniform - 2e-6), (reference, uniform + 2e-6)]
        )
        assert ((got == -1) == (least == -1)).all()
        assert ((least <= got) & (got <= most)).all()
        assert np.isfinite(logits[rows, got])[got >= 0].all()


def test_edits_divide_positive_logits_and_multiply_negative_ones(backend):
    logits, kept = filled(backend, [[4, -4, 1], [0, 2, 3]]), filled(backend, np.zeros((2, 3)))
    backend.copy_rows(kept, logits, ints([1]))
    backend.edit(logits, ints([0, 0, 1, 1]), ints([0, 1, 0, 2]), floats([2, 2, 2, 1]), floats([0.5, 0, -1, -np.inf]))
    assert backend.read(logits).tolist() == [[2.5, -8, 1], [-1, 2, -np.inf]]
    assert backend.pick(kept, ints([1, 0]), ints([2, 2])).tolist() == [3, 0]
