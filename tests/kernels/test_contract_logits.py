"""Every backend's operations on logits against the reference."""

import numpy as np
import pytest

from tests.support.buffers import filled, floats, ints

WIDTHS = [1, 7, 300, 5003, 49_152]


def hard_rows(width):
    """Logits [11, width] that are hard to rank: flat, tied, sorted, mostly banned, with NaN, or far below 0."""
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
    got, expected = (
        implementation.top_k(filled(implementation, logits), rows, k) for implementation in (backend, reference)
    )
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_array_equal(got[1], expected[1])


@pytest.mark.parametrize("width", WIDTHS)
def test_log_sum_exp_matches(backend, reference, width):
    logits = hard_rows(width)
    results = [
        implementation.log_sum_exp(filled(implementation, logits), ints(range(len(logits))))
        for implementation in (backend, reference)
    ]
    np.testing.assert_allclose(*results, rtol=1e-6, atol=1e-6)


def survivors(backend, logits, top_k, top_p, depth, min_keep):
    """Which logits a cut keeps, having checked that it leaves those unchanged."""
    buffer, count = filled(backend, logits), len(logits)
    settings = ints([top_k] * count), floats([top_p] * count), floats([depth] * count), ints([min_keep] * count)
    backend.cut(buffer, ints(range(count)), *settings)
    after = backend.read(buffer)
    np.testing.assert_array_equal(after[after > -np.inf], logits[after > -np.inf])
    return after > -np.inf


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("top_k", "top_p", "depth", "min_keep"),
    [
        *((top_k, 1, np.inf, 0) for top_k in (0, 3, 2000)),
        *((0, top_p, np.inf, min_keep) for top_p, min_keep in [(0.9, 0), (0, 0), (0.1, 50)]),
        *((0, 1, depth, min_keep) for depth, min_keep in [(3, 0), (0, 0), (0.5, 6)]),
        (0, 0.95, 4.6, 0),
        (1500, 0.6, 1.6, 0),
        (4, 0.2, 1, 9),
    ],
)
def test_a_cut_keeps_what_its_filters_would(backend, reference, width, top_k, top_p, depth, min_keep):
    logits = hard_rows(width)
    got = survivors(backend, logits, top_k, top_p, depth, min_keep)
    # The masses are float32, so the edge of top-p may fall either way within their error.
    slack = 2e-6 if 0 < top_p < 1 else 0
    assert (got >= survivors(reference, logits, top_k, top_p - slack, depth, min_keep)).all()
    assert (got <= survivors(reference, logits, top_k, top_p + slack, depth, min_keep)).all()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("temperature", [1e-20, 0.7, 1e30])
def test_a_draw_lands_where_the_running_sum_passes_the_uniform(backend, reference, width, temperature):
    logits = hard_rows(width) / np.float32(temperature)
    rows = ints(range(len(logits)))
    for uniform in (0, 0.123, 0.77, 1 - 2**-24):
        got, least, most = (
            implementation.draw(
                filled(implementation, logits), rows, floats([np.clip(nudged, 0, 1 - 2**-24)] * len(rows))
            )
            for implementation, nudged in [(backend, uniform), (reference, uniform - 2e-6), (reference, uniform + 2e-6)]
        )
        assert ((got == -1) == (least == -1)).all()
        assert ((least <= got) & (got <= most)).all()
        assert np.isfinite(logits[rows, got])[got >= 0].all()


@pytest.mark.parametrize("width", WIDTHS)
def test_the_deviation_is_that_of_the_finite_logits(backend, reference, width):
    logits = np.concatenate([hard_rows(width), hard_rows(width)[:1] * np.float32(1e30)])
    results = [
        implementation.deviation(filled(implementation, logits), ints(range(len(logits))))
        for implementation in (backend, reference)
    ]
    np.testing.assert_allclose(*results, rtol=1e-5)


def changed(backend, logits, operation, *arguments):
    """The logits after an operation that changes them in place."""
    buffer = filled(backend, logits)
    getattr(backend, operation)(buffer, *arguments)
    return backend.read(buffer)


@pytest.mark.parametrize("width", WIDTHS)
def test_guidance_mixes_two_rows_after_log_softmax(backend, reference, width):
    arguments = hard_rows(width)[:6], "guide", ints([4, 0]), ints([5, 2]), floats([0.25, 3])
    np.testing.assert_allclose(changed(backend, *arguments), changed(reference, *arguments), atol=3e-5)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_mask_bans_the_tokens_whose_bits_are_clear(backend, reference, width):
    allowed = np.random.default_rng(0).integers(-(2**31), 2**31, (3, -(-width // 32)), np.int32)
    allowed[1, ::2], allowed[2] = 0, -1
    arguments = hard_rows(width)[:4], "mask", ints([3, 0, 1]), allowed
    np.testing.assert_array_equal(changed(backend, *arguments), changed(reference, *arguments))


@pytest.mark.parametrize("width", WIDTHS)
def test_dividing_never_makes_a_finite_logit_infinite(backend, reference, width):
    logits = hard_rows(width)
    logits[0] *= 1e30
    arguments = logits, "divide", ints([0, 6, 7, 10]), floats([1e-20, 0.7, 3, 1e20])
    np.testing.assert_array_equal(changed(backend, *arguments), changed(reference, *arguments))


def test_many_edits_match(backend, reference):
    rng, logits = np.random.default_rng(0), hard_rows(5003)
    logits[0] *= 1e36
    rows, tokens = np.divmod(rng.choice(logits.size, 5000, replace=False), 5003)
    arguments = (
        logits,
        "edit",
        ints(rows),
        ints(tokens),
        floats(rng.choice([1e-3, 1, 1.1], 5000)),
        floats(rng.random(5000)),
    )
    np.testing.assert_array_equal(changed(backend, *arguments), changed(reference, *arguments))


def test_edits_divide_positive_logits_and_multiply_negative_ones(backend):
    logits, kept = filled(backend, [[4, -4, 1], [0, 2, 3]]), filled(backend, np.zeros((2, 3)))
    backend.copy_rows(kept, logits, ints([1]))
    backend.edit(logits, ints([0, 0, 1, 1]), ints([0, 1, 0, 2]), floats([2, 2, 2, 1]), floats([0.5, 0, -1, -np.inf]))
    assert [backend.read_row(logits, row).tolist() for row in (0, 1)] == [[2.5, -8, 1], [-1, 2, -np.inf]]
    assert backend.pick(kept, ints([1, 0]), ints([2, 2])).tolist() == [3, 0]
