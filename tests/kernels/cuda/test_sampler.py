"""The sampler with its logits on a GPU."""

import random

import numpy as np
import pytest

from tests.support.cuda import open_cuda_backend
from tests.workers.sampling.test_sampler import random_logits, random_settings, row_for, sample


@pytest.mark.parametrize("seed", range(2))
def test_any_settings_choose_as_on_the_reference_and_the_same_bits_alone_as_in_a_batch(gpu, reference, seed):
    rng, backend = random.Random(seed), open_cuda_backend(gpu)
    rows = [row_for(random_settings(rng), [1, 0, 1], logprobs=9, post_sampling=rng.random() < 0.7) for _ in range(32)]
    logits = random_logits(np.random.default_rng(seed), len(rows))
    together = sample(backend, logits, rows)
    assert together == [sample(backend, [row_logits], [row])[0] for row_logits, row in zip(logits, rows, strict=True)]
    for got, expected in zip(together, sample(reference, logits, rows), strict=True):
        assert got.token == expected.token
        assert got.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=1e-3)
