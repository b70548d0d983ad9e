"""Guidance, bans, grammars and samplers with a memory, through a whole worker."""

import random
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.files.convert.converter import convert
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

RANDOM = SamplingParams(seed=4, temperature=1, ignore_eos=True)
PROMPT, NEGATIVE = (tuple(random.Random(seed).choices(range(3, 384), k=count)) for seed, count in [(0, 43), (1, 21)])
BANS = replace(RANDOM, banned_strings=("e", "A ", "th", "o", "s"), repeat_penalty=1.3, dry_multiplier=1)
CONSTRAINED = {
    "guidance": {"sampling": replace(RANDOM, cfg_scale=2.5), "negative_prompt": NEGATIVE},
    "mirostat 1": {"sampling": replace(RANDOM, mirostat=1, mirostat_eta=0.7)},
    "mirostat 2": {"sampling": replace(RANDOM, mirostat=2, mirostat_eta=0.7)},
    "adaptive-p": {"sampling": replace(RANDOM, adaptive_target=0.3, adaptive_decay=0.5, xtc_probability=0.5)},
    "bans": {"sampling": BANS},
    "everything": {
        "sampling": replace(BANS, cfg_scale=1.5, mirostat=2),
        "negative_prompt": NEGATIVE,
        "grammar": translate("regex", "([a-z]{1,5} [0-9]){99}")[0],
    },
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


def events_of(engine, request, *earlier):
    for submitted in (*earlier, request):
        engine.submit(
            submitted,
            GrammarMatcherFactory(engine.vocabulary).compile(submitted.grammar, submitted.resume_tokens)
            if submitted.grammar
            else None,
        )
    events = []
    while engine.requests:
        events += engine.step()
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages
    return [event for event in events if event.request_id == request.id]


def answer(events):
    whole = reduce(GenerationEvent.followed_by, events)
    assert whole.finish.reason == "length"
    return whole.tokens, whole.text, whole.logprobs


@pytest.mark.parametrize("name", CONSTRAINED)
def test_the_seeds_promise_holds_in_small_chunks_from_cache_after_preemption_and_resumed(tiny, name):
    request = EngineRequest(1, PROMPT, 60, logprobs=2, **CONSTRAINED[name])
    engine = start_engine(tiny)
    events = events_of(engine, request)
    assert answer(events_of(engine, request)) == answer(events)

    cramped = start_engine(tiny, batch_tokens=5, threads=1, pool_tokens=240, request_tokens=240)
    assert answer(events_of(cramped, request, EngineRequest(2, (7,) * 100, 130, RANDOM))) == answer(events)
    assert cramped.scheduler.preemptions

    for count in (3, len(events) // 2):
        before = reduce(GenerationEvent.followed_by, events[:count])
        resumed = replace(request, resume_tokens=before.tokens, resume_sampler_state=before.sampler_state)
        assert answer([before, *events_of(start_engine(tiny), resumed)]) == answer(events)


def test_tokens_after_a_rewind_have_the_logprobs_that_they_have_in_a_prompt(tiny):
    """So no K or V of a token that was taken back is left behind, in the sequence or in the cache."""
    engine = start_engine(tiny)
    [banned] = run(engine, EngineRequest(1, PROMPT, 80, BANS, logprobs=3))
    assert engine.generated_tokens > 100
    assert not any(phrase.lower() in banned.text.lower() for phrase in BANS.banned_strings)
    for count in range(0, 80, 7):
        for checked_engine in (engine, start_engine(tiny)):
            [plain] = run(checked_engine, EngineRequest(2, PROMPT + banned.tokens[:count], 1, logprobs=3))
            assert plain.logprobs[0].top == banned.logprobs[count].top


def test_bans_that_leave_no_way_on_end_the_request_with_the_cause(tiny):
    request = EngineRequest(
        1, PROMPT, 9, replace(RANDOM, banned_strings=("yes",)), grammar=translate("regex", "yes")[0]
    )
    [event] = events_of(start_engine(tiny), request)
    assert (event.finish.reason, event.text) == ("impossible", "")
    assert "banned" in event.finish.detail


def test_the_negative_prompt_uses_the_cache_and_scale_one_computes_nothing_for_it(tiny):
    guided = EngineRequest(1, PROMPT, 1, replace(RANDOM, cfg_scale=2), negative_prompt=NEGATIVE)
    engine, counts = start_engine(tiny), []
    for request in (replace(guided, sampling=RANDOM), guided, guided):
        before = engine.computed_tokens
        run(engine, request)
        counts.append(engine.computed_tokens - before)
    assert counts == [43, 43 % 16 + 21, 43 % 16 + 21 % 16]


@pytest.mark.tier2
@pytest.mark.parametrize("scale", [0.5, 3.0])
def test_guidance_agrees_with_transformers(tmp_path, scale):
    import torch
    from transformers import LlamaForCausalLM

    write_checkpoint(tmp_path, eos_token_id=2)
    convert(tmp_path, tmp_path / "model.gguf", "F32", lambda *_: None)
    expected = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).generate(
        torch.tensor([PROMPT]),
        negative_prompt_ids=torch.tensor([NEGATIVE]),
        guidance_scale=scale,
        do_sample=False,
        max_new_tokens=12,
        output_scores=True,
        return_dict_in_generate=True,
    )
    request = EngineRequest(
        1, PROMPT, 12, SamplingParams(temperature=0, cfg_scale=scale), logprobs=10, negative_prompt=NEGATIVE
    )
    [event] = run(start_engine(tmp_path / "model.gguf", request_tokens=256), request)
    assert list(event.tokens) == expected.sequences[0, len(PROMPT) :].tolist()
    for logprobs, scores in zip(event.logprobs, expected.scores, strict=True):
        tokens, values = map(list, zip(*logprobs.top, strict=True))
        np.testing.assert_allclose(values, scores[0].log_softmax(-1)[tokens], atol=0.02)
