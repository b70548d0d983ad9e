"""The sampler with its logits on a GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.buffers import filled
from tests.support.cuda import open_cuda_backend
from tests.workers.sampling.test_sampler import (
    ACTIVE_VALUES,
    ENDS,
    PIECES,
    VOCAB,
    random_logits,
    random_settings,
    row_for,
    sample,
)
from treadle.kernels.batch import ForwardBatch
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.state import SamplingState

_COMMON = "temperature top_p min_p min_keep repeat_penalty rep_pen_slope presence_penalty frequency_penalty ignore_eos"
COMMON_VALUES = {name: ACTIVE_VALUES[name] for name in _COMMON.split()}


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


def common_settings(rng):
    order = rng.sample(["penalties", "top_p", "min_p", "temperature"], 4)
    order.insert(rng.choice([0, order[0] == "penalties"]), "top_k")
    sizes = {"top_k": rng.choice([1, 5, 128, 1024]), "repeat_last_n": rng.choice([1, 5, 6, 2048])}
    return replace(random_settings(rng, COMMON_VALUES), samplers=tuple(order), mirostat=0, **sizes)


@pytest.mark.parametrize("seed", range(2))
def test_the_common_chains_draw_the_hosts_tokens_from_tokens_that_the_host_has_not_seen(gpu, reference, seed):
    """Two steps are launched before either is waited for, so the second looks up the tokens of the first."""
    rng, backend, count = random.Random(seed), open_cuda_backend(gpu), 24
    logits = random_logits(np.random.default_rng(seed), count).astype(np.float32)
    logits[0], logits[1, 7] = -np.inf, np.inf  # Neither row allows a token.
    buffer = filled(backend, logits)
    sampler = backend.open_sampler(ForwardBatch(count, count, 1, count), buffer)
    prompts = [rng.choices(np.argsort(-row)[:9].tolist(), k=rng.choice([1, 12, 1100])) for row in logits]
    settings = [common_settings(rng) for _ in range(count)]
    requests = [EngineRequest(0, tuple(prompt), 9, params) for prompt, params in zip(prompts, settings, strict=True)]
    states = [SamplingState(request, PIECES, ENDS, VOCAB, device=sampler) for request in requests]
    assert all(state.is_on_device for state in states)

    first = sampler.launch([state.device_draw(row, []) for row, state in enumerate(states)], kept_rows=[3, 5])
    backend.write(buffer, logits)
    second = sampler.launch(
        [state.device_draw(row, [first.first_reference - row]) for row, state in enumerate(states)], []
    )

    on_host = list(map(row_for, settings[2:], prompts[2:]))
    for samples in (first, second):
        expected = sample(reference, logits[2:], on_host)
        assert samples.wait() == [-1, -1, *(choice.token for choice in expected)]
        for state, choice in zip(on_host, expected, strict=True):
            state.advance(choice)
    np.testing.assert_array_equal(backend.read(first.logits)[[3, 5]], logits[[3, 5]])
