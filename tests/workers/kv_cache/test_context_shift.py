"""Context shift. With one layer, K and V depend only on a token and its position, so a fresh prompt is an oracle."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.engines import load_engine, run
from tests.support.models import write_tiny_model
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.models.rope import RopeOptions
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

RANDOM = SamplingParams(seed=1, temperature=1.5, ignore_eos=True)
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=50))
YARN = RopeOptions("yarn", freq_scale=0.125, orig_tokens=64)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("window")
    write_without_torch(folder, CONFIGS["gemma2"] | {"num_hidden_layers": 1})
    plain = {n: write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf", layers=n) for n in (1, 2)}
    return plain | {"window": converted(folder)}


def engine_for(path, kernels="auto", threads=2, pool_tokens=1024, batch_tokens=24, **options):
    config = WorkerConfig(str(path), 4, pool_tokens, 96, threads, batch_tokens, context_shift=True, **options)
    return load_engine(config, open_backend(kernels, threads))


def context_after(prompt, generated, limit, keep, discard):
    tokens = list(prompt)
    for token in generated:
        tokens.append(token)
        if len(tokens) == limit:
            del tokens[keep : keep + (discard or (limit - keep) // 2)]
    return tuple(tokens)


@pytest.mark.parametrize(
    ("model", "kernels", "keep", "discard", "options"),
    [
        (1, "auto", 0, 0, {}),
        (1, "auto", 21, 5, {"rope": YARN}),
        (1, "auto", -1, 999, {}),
        (1, "reference", 16, 0, {"rope": YARN}),
        ("window", "auto", 3, 0, {}),  # By each shift, it has given back its first page.
    ],
)
def test_shifted_keys_are_where_a_fresh_prompt_would_have_them(models, model, kernels, keep, discard, options):
    engine = engine_for(models[model], kernels, **options)
    [event] = run(engine, EngineRequest(1, PROMPT, 150, RANDOM, logprobs=3, keep_tokens=keep, discard_tokens=discard))
    assert (len(event.tokens), event.finish.shifted, engine.computed_tokens) == (150, True, 50 + 149)
    keep = 50 if keep < 0 else keep
    for count in range(45, 150, 13):
        context = context_after(
            PROMPT, event.tokens[:count], 96, keep, discard and min(max(discard, 6), (96 - keep) * 3 // 4)
        )
        [fresh] = run(engine, EngineRequest(2, context, 1, logprobs=3, cache_prompt=False))
        np.testing.assert_allclose(
            [p for _, p in event.logprobs[count].top], [p for _, p in fresh.logprobs[0].top], atol=0.03
        )


def test_a_shift_changes_nobody_elses_pages_and_offers_none_of_its_own(models):
    shifting = EngineRequest(1, PROMPT, 120, RANDOM, logprobs=1, keep_tokens=3)
    slower = EngineRequest(2, PROMPT[:49], 46, replace(RANDOM, seed=2), logprobs=1)
    engine = engine_for(models[2], threads=3, batch_tokens=7)
    ahead = replace(shifting, id=3, prompt=PROMPT + (9,) * 30)
    together = run(engine, ahead, shifting, slower)
    for request, event in zip((ahead, shifting, slower), together, strict=True):
        [alone] = run(engine_for(models[2]), request)
        assert (event.tokens, event.logprobs) == (alone.tokens, alone.logprobs)
    for context in (context_after(PROMPT, together[1].tokens, 96, 3, 0), PROMPT + together[1].tokens[:40]):
        again = EngineRequest(4, context, 1, logprobs=3)
        assert run(engine, again)[0].logprobs == run(engine_for(models[2]), again)[0].logprobs
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages


def test_both_sequences_shift_under_guidance(models):
    engine, negative, guided = engine_for(models[1]), PROMPT[:20:-1], replace(RANDOM, cfg_scale=2)
    [event] = run(engine, EngineRequest(1, PROMPT, 100, guided, logprobs=1, negative_prompt=negative, keep_tokens=50))
    contexts = [context_after(prompt, event.tokens[:99], 96, len(prompt), 0) for prompt in (PROMPT, negative)]
    [fresh] = run(engine, EngineRequest(2, contexts[0], 1, guided, logprobs=1, negative_prompt=contexts[1]))
    assert event.logprobs[99].top[0] == pytest.approx(fresh.logprobs[0].top[0], abs=0.03)


def test_a_resumed_request_carries_on_from_the_shifted_context(models):
    request = EngineRequest(1, PROMPT, 140, RANDOM, logprobs=1, keep_tokens=10, discard_tokens=30)
    [whole] = run(engine_for(models[1]), request)
    for count in (45, 46, 47, 76, 139):
        [rest] = run(engine_for(models[1]), replace(request, resume_tokens=whole.tokens[:count]))
        assert len(rest.tokens) == 140 - count
        assert rest.logprobs[0].top[0] == pytest.approx(whole.logprobs[count].top[0], abs=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_shifts_bans_and_preemption_in_a_full_pool_all_end_and_leak_nothing(models, seed):
    rng, engine = random.Random(seed), engine_for(models[2], pool_tokens=208, key_type="q8_0")
    requests = [
        EngineRequest(
            id,
            PROMPT[: rng.choice([33, 50])],
            150,
            replace(RANDOM, seed=id, cfg_scale=rng.choice([1, 2]), banned_strings=rng.choice([(), ("e ", "th")])),
            negative_prompt=PROMPT[:40],
            keep_tokens=rng.choice([0, 5, -1]),
            discard_tokens=rng.choice([0, 1]),
        )
        for id in range(6)
    ]
    assert [len(event.tokens) for event in run(engine, *requests)] == [150] * 6
    assert engine.scheduler.preemptions
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages
