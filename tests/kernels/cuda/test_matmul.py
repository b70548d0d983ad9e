"""What the contract suite's small matrices do not reach."""

from unittest.mock import patch

import gguf
import numpy as np
import pytest

from tests.kernels.devices import wanted_devices
from tests.kernels.test_contract_architectures import matrix
from tests.kernels.test_contract_matmul import every_format, project, weights_of
from tests.support.buffers import filled, floats
from tests.support.cuda import open_cuda_backend
from tests.support.emulator import EmulatedDevice
from tests.support.weights import exact_in_int8
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.runtime import memory


@pytest.mark.tier2
@every_format
def test_the_three_shapes_of_block_agree_bit_for_bit_over_several_rounds_of_panels(gpu, reference, format):
    rng, backend, columns = np.random.default_rng(0), open_cuda_backend(gpu), 17 * 256
    weights, x = weights_of(rng, columns, (format, 19)), exact_in_int8(rng, 129, columns)
    many = project(backend, weights, x)
    np.testing.assert_allclose(many, project(reference, weights, x), atol=1e-4)
    for rows in (slice(128, 129), slice(3, 12), slice(50, 81)):
        np.testing.assert_array_equal(project(backend, weights, x[rows]), many[rows])


@pytest.mark.parametrize("rows", [2, 17, 129])
def test_three_matrices_share_blocks_of_every_shape(gpu, reference, rows):
    rng = np.random.default_rng(1)
    weights, x = weights_of(rng, 256, ("Q4_K", 100), ("Q4_K", 7), ("Q4_K", 48)), exact_in_int8(rng, rows, 256)
    np.testing.assert_allclose(project(open_cuda_backend(gpu), weights, x), project(reference, weights, x), atol=2e-5)


@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q6_K", "IQ2_XS"])
def test_weights_many_times_larger_than_the_staging_buffer_arrive_whole(gpu, monkeypatch, format):
    rng = np.random.default_rng(2)
    weights, x = weights_of(rng, 256, (format, 411)), exact_in_int8(rng, 1, 256)
    at_once = project(open_cuda_backend(gpu), weights, x)
    for module in (layouts, memory):
        monkeypatch.setattr(module, "STAGING_BYTES", 20_480)
    np.testing.assert_array_equal(project(open_cuda_backend(gpu), weights, x), at_once)


@pytest.mark.parametrize("exponent", [20, 100, 150, 220])
def test_mxfp4s_scales_keep_their_range_beyond_float16s(gpu, reference, exponent):
    rng = np.random.default_rng(3)
    weights, x = weights_of(rng, 288, ("MXFP4", 16)), exact_in_int8(rng, 3, 288)
    weights[0][2][::17] = exponent + rng.integers(-3, 4, 16 * 9)
    expected = project(reference, weights, x)
    np.testing.assert_allclose(
        project(open_cuda_backend(gpu), weights, x), expected, atol=1e-6 * np.abs(expected).max()
    )


def test_quantised_weights_take_the_bytes_that_they_have_in_a_file():
    for format in layouts.WEIGHT_LAYOUTS.keys() - {"F32", "F16", "BF16"}:
        columns, size_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
        assert layouts.matrix_bytes(format, 48, 512) == 48 * 512 // columns * size_bytes


@pytest.mark.parametrize(
    ("formats", "rows"),
    [(("Q4_K", "Q6_K"), 3), (("Q8_0", "F16"), 40), (("F16", "Q4_0"), 20), (("Q6_K", "Q4_K"), 70)],
)
def test_a_matmul_prepares_the_next_ones_inputs_with_the_bits_of_a_separate_launch(gpu, monkeypatch, formats, rows):
    inner = 512 if formats[1].endswith("_K") else 288

    def run(is_recorded):
        rng, backend = np.random.default_rng(4), open_cuda_backend(gpu)
        gate, up = (matrix(backend, seed, formats[0], inner, 256) for seed in (0, 1))
        down = matrix(backend, 2, formats[1], 256, inner)
        norm = backend.norm(floats(rng.uniform(0.5, 1.5, 256)), 1e-5)
        x = filled(backend, rng.standard_normal((rows, 256)))
        intermediate = backend.buffer(x.rows, inner)

        def operations():
            backend.project_gated(intermediate, x, gate, up, norm)
            backend.project(x, intermediate, [down], add=True)
            backend.project(intermediate, x, [up], norm)

        with patch.object(gpu, "launch", wraps=gpu.launch) as launch:
            (backend.record(operations) if is_recorded else operations)()
        return backend.read(intermediate), launch.call_count

    separate, separate_launches = run(is_recorded=False)
    fused, fused_launches = run(is_recorded=True)
    assert (separate_launches, fused_launches) == (6, 4)
    np.testing.assert_array_equal(fused, separate)
    if rows == 3:  # With too few counters, it falls back on a separate launch.
        monkeypatch.setattr(layouts, "ARRIVAL_COUNTERS", 1)
        assert run(is_recorded=True)[1] == 5
        np.testing.assert_array_equal(run(is_recorded=True)[0], separate)


@pytest.mark.tier2
@pytest.mark.skipif("emulator" not in wanted_devices(), reason="a real GPU has one architecture")
def test_turings_way_of_loading_weights_gives_the_same_bits():
    rng, turing = np.random.default_rng(5), EmulatedDevice()
    turing.compile = lambda source: EmulatedDevice.compile(turing, f"#define __CUDA_ARCH__ 750\n{source}")
    weights, x = weights_of(rng, 9 * 256, ("Q8_0", 19)), exact_in_int8(rng, 129, 9 * 256)
    expected = project(open_cuda_backend(EmulatedDevice()), weights, x)
    for rows in (1, 20, 129):
        np.testing.assert_array_equal(project(open_cuda_backend(turing), weights, x[:rows]), expected[:rows])
