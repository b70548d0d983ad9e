"""Every mode and scaling of RoPE, on every backend, against the formulas in float64."""

from math import ceil, cos, floor, log, pi, sin

import numpy as np
import pytest

from tests.support.buffers import filled
from treadle.kernels.batch import ForwardBatch
from treadle.workers.models.rope import RopeSettings

HEAD, LAST = 64, 131_072
MODES = [
    ("norm", 64, ()),
    ("norm", 20, ()),
    ("neox", 64, ()),
    ("neox", 24, ()),
    ("multi", 64, (8, 10, 11, 3)),
    ("multi", 48, (3, 2, 2, 0)),
    ("interleaved", 64, (12, 9, 8, 3)),
    ("vision", 32, (16, 16)),
]
SCALINGS = {
    "plain": RopeSettings(),
    "base": RopeSettings(freq_base=5e5, attn_factor=1.2),
    "linear": RopeSettings("linear", freq_scale=0.25),
    "yarn": RopeSettings("yarn", 1e6, 0.25, 32768, ext_factor=1),
    "half yarn": RopeSettings("yarn", 1e4, 0.125, 4096, ext_factor=0.5, attn_factor=0.9, beta_fast=16, beta_slow=2),
}
POSITIONS = np.array([[0, 1, 255, 256, 4097, 70_001, LAST]] * 4) // np.array([[1], [2], [3], [7]])  # [axes, rows]


def rotated(head, positions, settings, mode, dims, sections, factors):
    """One head after RoPE, by the formulas. `positions` has the token's position on each of M-RoPE's axes."""
    out = head.astype(np.float64)
    for i, factor in enumerate(factors):
        j, axis, exponent = i % sum(sections) if sections else i, 0, i
        if mode == "interleaved":
            axis = j % 3 if j < 3 * sections[j % 3] else 3
        elif sections:
            axis = next(k for k in range(4) if j < sum(sections[: k + 1]))
            exponent = j - sum(sections[:axis]) if mode == "vision" else i
        raw = int(positions[axis]) * settings.freq_base ** (-2 * exponent / dims) / factor
        angle, gain = settings.freq_scale * raw, settings.attn_factor
        if settings.ext_factor:
            fast, slow = (
                dims * log(settings.orig_tokens / (2 * pi * beta)) / (2 * log(settings.freq_base))
                for beta in (settings.beta_fast, settings.beta_slow)
            )
            low, high = max(0, floor(fast)), min(dims - 1, ceil(slow))
            mix = settings.ext_factor * (1 - min(max((i - low) / max(0.001, high - low), 0), 1))
            angle, gain = (1 - mix) * angle + mix * raw, gain * (1 + 0.1 * log(1 / settings.freq_scale))
        first, second = (2 * i, 2 * i + 1) if mode == "norm" else (i, i + len(factors))
        x, y = out[first], out[second]
        out[first], out[second] = gain * (x * cos(angle) - y * sin(angle)), gain * (x * sin(angle) + y * cos(angle))
    return out


def one_row_a_sequence():
    batch = ForwardBatch(7, 7, LAST // 16 + 1, 1)
    for page, position in enumerate(POSITIONS[0]):
        batch.add([0], position, [page] * (position // 16 + 1), outputs=0)
    batch.mrope_positions[:] = POSITIONS
    return batch


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("mode", "dims", "sections"), MODES)
def test_q_and_cached_k_rotate_as_the_formulas_say_and_the_inverse_undoes_it(
    backend, reference, mode, dims, sections, scaling
):
    rng, batch, settings = np.random.default_rng(0), one_row_a_sequence(), SCALINGS[scaling]
    factors = rng.uniform(1, 8, dims if mode == "vision" else dims // 2)
    rope, rows = (
        settings.build_rope(dims, LAST + 1, mode, sections, factors),
        rng.standard_normal((7, 3, HEAD), np.float32),
    )
    expected = np.array(
        [
            [rotated(head, positions, settings, mode, dims, sections, factors) for head in row[:2]]
            for row, positions in zip(rows, POSITIONS.T, strict=True)
        ]
    )
    for implementation in (backend, reference):
        qkv, cache = filled(implementation, rows.reshape(7, -1), batch.rows), implementation.cache(7, 1, HEAD)
        implementation.rope_store(qkv, cache, rope, batch)
        implementation.fetch(qkv, cache, batch)
        q, k, v = implementation.read(qkv).reshape(7, 3, HEAD).swapaxes(0, 1)
        np.testing.assert_allclose(q, expected[:, 0], atol=3e-6)
        np.testing.assert_allclose(k, expected[:, 1], rtol=1e-3, atol=3e-6)
        np.testing.assert_array_equal(v, rows[:, 2].astype(np.float16))

        implementation.rope_store(qkv, cache, rope.inverse(), batch)
        gains = np.where(np.arange(HEAD) < 2 * len(factors), rope.mscale**2, 1)
        np.testing.assert_allclose(implementation.read(qkv)[:, :HEAD], rows[:, 0] * gains, atol=5e-6)


def test_a_quantised_cache_reads_back_within_its_step(backend):
    batch, rows = one_row_a_sequence(), np.random.default_rng(0).uniform(-1, 1, (7, 6 * 40))
    qkv, cache = filled(backend, rows, batch.rows), backend.cache(7, 2, 40, "q8_0", "q8_0")
    backend.rope_store(qkv, cache, RopeSettings(freq_scale=0).build_rope(40, LAST + 1), batch)
    out = filled(backend, np.zeros_like(rows), batch.rows)
    backend.fetch(out, cache, batch)
    np.testing.assert_allclose(backend.read(out), rows * (np.arange(240) >= 80), atol=0.6 / 127)
