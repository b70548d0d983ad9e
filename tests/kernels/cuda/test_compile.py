"""NVRTC, and not g++, decides what is valid CUDA."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.kernels.cuda.nvrtc import ARCHITECTURES, faults, faults_of
from tests.support.cuda import every_variant
from treadle.kernels.cuda.runtime.sources import SOURCE_ROOT, KernelVariant

pytestmark = pytest.mark.tier2

SPILLING = """
extern "C" __global__ void __launch_bounds__(1024) spilling(float *x, int rounds) {
    float held[100];
    UNROLL for (int i = 0; i < 100; i++) held[i] = x[i + threadIdx.x];
    while (rounds--) UNROLL for (int i = 0; i < 100; i++) held[i] *= held[(i + 1) % 100];
    UNROLL for (int i = 0; i < 100; i++) x[i + threadIdx.x] = held[i];
}
"""


@pytest.fixture(scope="module")
def pool():
    """Of processes, because NVRTC compiles one program at a time in each."""
    with ProcessPoolExecutor(min(8, len(os.sched_getaffinity(0))), multiprocessing.get_context("spawn")) as started:
        yield started


def architectures_for(index, variant):
    """sm_80 and sm_89 get the same PTX and nearly the same registers, so they take turns.

    Attention and the delta net have many variants, which differ little. Those for the usual size of head, with one
    type of cache, count as any other. The rest take turns among all four.
    """
    constants = dict(variant.constants)
    has_one_type = constants.get("QUANTISED_KEYS") == constants.get("QUANTISED_VALUES")
    usual_dim = 576 if constants.get("IS_LATENT") else 128
    if not has_one_type or constants.get("DIM", usual_dim) != usual_dim:
        return [ARCHITECTURES[(index + index // 4) % 4]]
    return [75, (80, 89)[index % 2], 90]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_variant_compiles_within_the_gpus_limits_and_takes_what_the_launcher_packs(pool, architecture):
    variants = [variant for i, variant in enumerate(every_variant()) if architecture in architectures_for(i, variant)]
    found = pool.map(faults_of, [architecture] * len(variants), variants)
    assert [fault for variant_faults in found for fault in variant_faults] == []


def test_every_source_file_is_in_some_variant():
    compiled = "".join(variant.source() for variant in every_variant())
    for path in SOURCE_ROOT.rglob("*.cu*"):
        assert f'#line 1 "{path.relative_to(SOURCE_ROOT)}"' in compiled


def test_a_planted_spill_is_noticed():
    assert list(faults(75, KernelVariant("runtime/common.cuh").source() + SPILLING)) == ["spilling spills"]
