"""Every backend's embedding and matmul against the reference, whose weights come from `gguf.quants`."""

import itertools

import gguf
import numpy as np
import pytest

from tests.kernels.devices import HALF_ERROR, rounds_to_half, wanted_devices
from tests.support.buffers import filled
from tests.support.weights import block_columns, exact_in_int8, random_blocks
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.codebooks import codebook
from treadle.kernels.cuda import layouts
from treadle.kernels.tensors import WEIGHT_FORMATS, RowCount

every_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


def ragged_columns(format):
    return {1: 77, 32: 352, 256: 512}[block_columns(format)]


def project(backend, weights, x, norm=None, start=None, gated=False):
    matrices = [backend.matrix(format, (rows, x.shape[1]), blocks) for format, rows, blocks in weights]
    inputs, norm = filled(backend, x), None if norm is None else backend.norm(norm, 1e-5)
    width = matrices[0].rows if gated else sum(matrix.rows for matrix in matrices)
    out = filled(backend, np.full((len(x), width), np.nan) if start is None else start, inputs.rows)
    if gated:
        backend.project_gated(out, inputs, *matrices, norm)
    else:
        backend.project(out, inputs, matrices, norm, add=start is not None)
    return backend.read(out)


def truncation_error(backend, formats):
    """Tensor cores round a float sum toward zero: up to 32 times in a panel, each by up to 2^-23 of a sum below 8."""
    return 32 * 8 * 2.0**-23 if rounds_to_half(backend) and 1 in map(block_columns, formats) else 0


def weights_of(rng, columns, *shapes):
    return [(format, rows, random_blocks(rng, format, rows, columns)) for format, rows in shapes]


@every_format
@pytest.mark.parametrize("device", ["cuda", "cpu"] if "cpu" in wanted_devices() else ["cuda"])
def test_a_matrix_takes_within_two_percent_of_its_bytes_in_a_file(device, format):
    rows, columns = 14_336, 4096  # Llama-3.1-8B's gate
    if device == "cuda":
        size_bytes = layouts.matrix_bytes(format, rows, columns) + layouts.codebook_bytes(format)
    else:
        from treadle.kernels.cpu.backend import matrix_bytes  # The C library need not be built for the others.

        size_bytes = matrix_bytes(format, rows, columns)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    assert size_bytes == pytest.approx(rows * columns // block_weights * block_bytes, rel=0.02)


@every_format
def test_an_embedding_is_the_dequantised_row(backend, reference, format):
    columns = ragged_columns(format)
    blocks = random_blocks(np.random.default_rng(0), format, 37, columns)
    batch = ForwardBatch(40, 1, 3, 1)
    batch.add(range(36, -1, -1), 0, [0, 1, 2], outputs=0)
    results = []
    for implementation in (backend, reference):
        out = implementation.buffer(batch.rows, columns)
        implementation.embed(out, implementation.matrix(format, (37, columns), blocks), batch)
        results.append(implementation.read(out))
    np.testing.assert_allclose(*results, rtol=1e-6, atol=1e-8)


@every_format
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 13, 133])
@pytest.mark.parametrize("spread", [127, 60])  # On AVX2, K-quants take another tile for each.
def test_matmul_is_exact_for_activations_that_int8_holds(backend, reference, format, rows, spread):
    rng, columns = np.random.default_rng(rows), ragged_columns(format)
    weights, x = weights_of(rng, columns, (format, 43)), exact_in_int8(rng, rows, columns, spread)
    tolerance = 2e-5 + truncation_error(backend, [format])
    np.testing.assert_allclose(project(backend, weights, x), project(reference, weights, x), atol=tolerance)


@every_format
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_weights_and_activations_do_not_overflow(backend, reference, format, byte):
    weights = [(format, 16, random_blocks(np.random.default_rng(0), format, 16, 256, byte))]
    x = np.array([[1], [-1]] * 5, np.float32).repeat(256, axis=1)
    x[2:4, ::2] *= -1
    expected = project(reference, weights, x)
    np.testing.assert_allclose(project(backend, weights, x), expected, atol=1e-5 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize("format", [format for format in WEIGHT_FORMATS if format.endswith("_K")])
@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_sums_at_the_edge_of_16_bits_are_exact_anywhere_in_a_batch(backend, reference, format, byte):
    rng, rows = np.random.default_rng(8), []
    # The columns that share a scale, and their largest level, in Q4_K, Q5_K and Q6_K.
    for width, level in [(32, 15), (32, 31), (16, 32)]:
        for excess, sign in itertools.product([-1, 0, 1, 2], [1, -1]):
            row = np.zeros((256 // width, width), np.float32)
            row[0] = sign * ((32767 // level + excess + np.arange(width)) // width)
            row[1, 0] = 127
            rows.append(rng.permutation(row).ravel())
    x = rng.permutation([*rows, *exact_in_int8(rng, 24, 256, spread=30) * 64])
    blocks = random_blocks(rng, format, 16, 256, byte).reshape(16, -1)
    if format == "Q6_K":
        blocks[:, 192:208] = rng.integers(1, 128, (16, 16))  # Scales of 0 would hide the sums.
    weights = [(format, 16, blocks.ravel())]
    expected = project(reference, weights, x)
    np.testing.assert_allclose(project(backend, weights, x), expected, atol=1e-5 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize("format", [format for format in WEIGHT_FORMATS if format.startswith(("IQ2", "IQ3"))])
def test_a_codebooks_sums_are_exact_on_both_sides_of_16_bits(backend, reference, format):
    rng, levels = np.random.default_rng(9), codebook(format)
    blocks = random_blocks(rng, format, 32, 256).reshape(32, -1)
    weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format])
    # Each row of activations has the signs of one row of weights, so that none of its products cancel.
    sizes = np.linspace(32767 / 8 / levels.max() - 8, 127, 32).clip(max=127).round()
    x = np.sign(weights) * sizes[:, None]
    x[:, 0] = 127
    expected = project(reference, [(format, 32, blocks.ravel())], x)
    got = project(backend, [(format, 32, blocks.ravel())], x)
    np.testing.assert_allclose(got, expected, atol=1e-5 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize("format", [format for format in WEIGHT_FORMATS if format == "MXFP4"])
@pytest.mark.parametrize("rows", [1, 9])
def test_scales_far_beyond_float16s_range_keep_their_value(backend, reference, format, rows):
    rng, exponents = np.random.default_rng(7), np.array([0, 1, 32, 60, 100, 127, 128, 150, 200, 235])
    blocks = random_blocks(rng, format, len(exponents), 64).reshape(len(exponents), 2, -1)
    blocks[:, :, 0] = exponents[:, None]
    weights, x = [(format, len(exponents), blocks.ravel())], exact_in_int8(rng, rows, 64)
    sizes = 2.0 ** (np.maximum(exponents, 32) - 128)  # Subnormal scales may count as zero.
    np.testing.assert_allclose(
        *(project(implementation, weights, x) / sizes for implementation in (backend, reference)), atol=1e-4
    )


@every_format
def test_a_normed_matmul_adds_to_its_output_within_int8s_error(backend, reference, format):
    rng, columns = np.random.default_rng(1), ragged_columns(format)
    weights = weights_of(rng, columns, (format, 21))
    x, start = rng.standard_normal((9, columns)) * 50, rng.standard_normal((9, 21))
    norm = rng.uniform(0.5, 1.5, columns).astype(np.float32)
    results = [project(implementation, weights, x, norm, start) for implementation in (backend, reference)]
    # A sum of about 1, whose terms are each rounded, errs by about 0.4 of `HALF_ERROR`. This is five times that.
    float_error = 2 * HALF_ERROR if rounds_to_half(backend) else 1e-5
    np.testing.assert_allclose(*results, atol=float_error if block_columns(format) == 1 else 0.05)


@pytest.mark.parametrize(
    "formats",
    [("Q4_K", "Q4_K", "Q6_K"), ("F16", "Q8_0", "F32"), ("Q5_0", "Q4_0", "Q5_0"), ("BF16", "Q5_K")]
    + [WEIGHT_FORMATS[first : first + 3] for first in range(1, len(WEIGHT_FORMATS) - 1, 2)],
)
def test_matrices_of_different_formats_write_side_by_side(backend, reference, formats):
    rng = np.random.default_rng(2)
    weights, x = weights_of(rng, 256, *zip(formats, (19, 5, 32), strict=False)), exact_in_int8(rng, 10, 256)
    tolerance = 2e-5 + truncation_error(backend, formats)
    np.testing.assert_allclose(project(backend, weights, x), project(reference, weights, x), atol=tolerance)


@pytest.mark.parametrize("formats", [*((format, format) for format in WEIGHT_FORMATS), ("Q4_K", "Q8_0")])
def test_the_gated_matmul_applies_silu_even_to_huge_gates(backend, reference, formats):
    rng, columns = np.random.default_rng(3), ragged_columns(formats[0])
    weights, x = weights_of(rng, columns, *((format, 27) for format in formats)), exact_in_int8(rng, 11, columns)
    x[0] *= 1024
    got, expected = (project(implementation, weights, x, gated=True) for implementation in (backend, reference))
    np.testing.assert_allclose(got[1:], expected[1:], atol=1e-4 + 4 * truncation_error(backend, formats))
    np.testing.assert_allclose(got[0], expected[0], atol=1e-5 * np.abs(expected[0]).max())


@every_format
def test_a_row_alone_equals_that_row_in_a_batch_bit_for_bit(backend, format):
    rng, columns = np.random.default_rng(4), ragged_columns(format)
    weights, x = weights_of(rng, columns, (format, 35)), rng.standard_normal((140, columns))
    norm = rng.uniform(0.5, 1.5, columns).astype(np.float32)
    together = project(backend, weights, x, norm)
    for first, end in [(0, 1), (139, 140), (5, 7), (9, 12), (20, 25), (64, 73), (100, 133)]:
        np.testing.assert_array_equal(project(backend, weights, x[first:end], norm), together[first:end])


@every_format
def test_a_row_of_zeros_gives_zeros_and_nan_stays_in_its_row(backend, format):
    rng = np.random.default_rng(5)
    x = rng.standard_normal((9, 256))
    x[1], x[2, 40] = 0, np.nan
    out = project(backend, weights_of(rng, 256, (format, 16)), x)
    assert (out[1] == 0).all()
    assert np.isnan(out).all(axis=1).tolist() == np.isnan(out).any(axis=1).tolist() == [row == 2 for row in range(9)]


def test_a_recording_follows_the_row_count_and_the_buffers(backend, reference):
    rng, rows = np.random.default_rng(6), RowCount(12)
    weights = weights_of(rng, 64, ("Q8_0", 16))
    matrix = backend.matrix("Q8_0", (16, 64), weights[0][2])
    x, out = backend.buffer(rows, 64), backend.buffer(rows, 16)
    step = backend.record(lambda: backend.project(out, x, [matrix]))
    for count in (12, 1, 0, 9):
        rows.count = count
        values = exact_in_int8(rng, 12, 64)
        backend.write(x, values)
        step()
        np.testing.assert_allclose(backend.read(out), project(reference, weights, values)[: rows.count], atol=2e-5)


def test_gather_takes_the_rows_that_need_logits(backend):
    batch = ForwardBatch(9, 3, 1, 4)
    for tokens, outputs in [(3, 1), (2, 0), (4, 2)]:
        batch.add([0] * tokens, 0, [0], outputs)
    x, out = np.arange(45).reshape(9, 5), backend.buffer(batch.outputs, 5)
    backend.gather(out, filled(backend, x, batch.rows), batch)
    np.testing.assert_array_equal(backend.read(out), x[[2, 7, 8]])
