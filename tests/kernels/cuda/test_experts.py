"""Routing on the device, beyond the contract suite's small layers."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.kernels.devices import HALF_ERROR
from tests.kernels.test_contract_architectures import Mixture
from tests.support.buffers import floats
from tests.support.cuda import open_cuda_backend
from treadle.kernels.codebooks import CODEBOOK_FORMATS
from treadle.kernels.cuda import layouts
from treadle.kernels.tensors import MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, RowCount, WeightMatrix

ALL_F16 = ["F16"] * 3


def test_the_most_experts_that_a_layer_may_have_and_use(gpu, reference):
    x = np.random.default_rng(0).standard_normal((3, 32))
    got, expected = (
        Mixture(backend, ALL_F16, MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, 32, 16)(x)
        for backend in (open_cuda_backend(gpu), reference)
    )
    np.testing.assert_allclose(got, expected, atol=30 * HALF_ERROR)


def test_one_graph_serves_any_routing_in_the_planned_scratch_and_the_host_reads_nothing(gpu, reference):
    """Row i of the identity chooses expert i, so the rows say how many each expert gets."""
    count, width, watched = 9, 32, Mock(wraps=gpu, multiprocessors=gpu.multiprocessors)
    backend, sizes = open_cuda_backend(watched), (count, 1, width, 48, np.eye(count, width))
    x = backend.buffer(RowCount(16), width)
    operations = Mixture(backend, ALL_F16, *sizes).operations_on(x)
    before = backend.memory.used_bytes
    step = backend.record(operations)
    step()
    planned = layouts.experts_scratch_bytes(ALL_F16, 16, width, 48, count, 1)
    assert backend.memory.used_bytes - before == planned + layouts.aligned(4)  # and the count of rows
    for chosen in ([4] * 16, [*range(9), *[8] * 7], [0] * 9 + [*range(1, 8)], [8, 0] * 5):
        x.rows.count, values = len(chosen), floats(np.eye(width)[chosen] + np.linspace(0, 0.1, len(chosen))[:, None])
        backend.write(x, values)
        watched.download.reset_mock()
        step()
        watched.download.assert_not_called()
        np.testing.assert_allclose(backend.read(x), Mixture(reference, ALL_F16, *sizes)(values), atol=30 * HALF_ERROR)
    assert watched.capture.call_count == 1


def test_every_shape_of_block_gives_a_row_the_same_bits_over_several_panels(gpu):
    x = np.random.default_rng(0).standard_normal((260, 288))
    run = Mixture(open_cuda_backend(gpu), ["Q8_0"] * 3, 2, 1, 288, 32)
    many = run(x)
    for rows in (slice(259, 260), slice(100, 170)):
        np.testing.assert_array_equal(run(x[rows]), many[rows])


@pytest.mark.parametrize("first", [0, 3, 6])
def test_experts_in_three_small_formats_match_the_reference_and_give_a_row_the_same_bits_alone(gpu, reference, first):
    formats = (*CODEBOOK_FORMATS, "TQ1_0", "TQ2_0")[first : first + 3]
    x = np.random.default_rng(0).standard_normal((35, 256))
    run, run_reference = (Mixture(backend, formats, 3, 2, 256, 256) for backend in (open_cuda_backend(gpu), reference))
    together = run(x)
    np.testing.assert_allclose(together, run_reference(x), atol=0.15)
    np.testing.assert_array_equal(run(x[34:]), together[34:])


@pytest.mark.tier2
def test_an_expert_beyond_two_gibibytes_into_its_stack_is_found(gpu):
    """Only the last expert has weights, so the rest of the stack is never touched."""
    backend, width, last = open_cuda_backend(gpu), 1280, MAX_EXPERTS - 1
    x = np.abs(np.random.default_rng(0).standard_normal((1, width)))
    router = np.zeros((MAX_EXPERTS, width), np.float32)
    router[last] = 1
    mixture = Mixture(backend, ["F32"] * 3, 1, 1, width, width)
    alone = mixture.experts
    own_bytes = alone.gate.data.size
    assert last * own_bytes > 2**31
    stack, packed = backend.memory.zeros(MAX_EXPERTS * own_bytes, np.uint8), np.empty(own_bytes, np.uint8)
    backend.memory.read(packed, alone.gate.data)
    backend.memory.write(stack.after(last * own_bytes), packed)

    results = []
    for router_matrix, matrix in (
        (mixture.router, alone.gate),
        (
            backend.matrix("F32", router.shape, router.view(np.uint8).ravel()),
            WeightMatrix("F32", MAX_EXPERTS * width, width, stack),
        ),
    ):
        mixture.router = router_matrix
        mixture.experts = replace(alone, gate=matrix, up=matrix, down=matrix)
        results.append(mixture(x))
    assert np.abs(results[0] - x).mean() > 0.1
    np.testing.assert_array_equal(*results)
