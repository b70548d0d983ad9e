"""Speculation changes how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace
from operator import ne

import pytest

from tests.support.engines import run, start_engine
from tests.support.models import smol_model, write_tiny_model
from treadle.workers.drafts.ngrams import NgramIndex
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

# The tiny model repeats nothing by itself. Held to two or three tokens it does, but never for certain.
FEW_TOKENS = SamplingParams(temperature=1, ignore_eos=True, logit_bias=((260, 32), (300, 29), (40, 27)))
LOOPING = SamplingParams(temperature=0, logit_bias=((260, 100),))
SAMPLINGS = [
    FEW_TOKENS,
    replace(FEW_TOKENS, temperature=0),
    replace(FEW_TOKENS, top_k=0, frequency_penalty=0.05, dry_multiplier=0.001, dry_base=1.2),
    replace(FEW_TOKENS, mirostat=2, mirostat_tau=2),
    replace(FEW_TOKENS, banned_strings=("%%", "ple%ple")),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf")


@pytest.mark.parametrize("seed", range(6))
def test_every_bit_is_as_without_it_whatever_the_samplers_limits_and_pool(tiny, seed):
    rng = random.Random(seed)
    requests = [
        EngineRequest(
            id,
            tuple(rng.choices([260, 260, 300, 9], k=rng.randint(1, 40))),
            rng.choice([1, 2, 30, 150]),
            replace(SAMPLINGS[id % 5], seed=seed, cfg_scale=rng.choice([1, 1, 1, 1.5])),
            stops=rng.choice([(), (), ("%ple",)]),
            logprobs=2,
            negative_prompt=(7,),
            keep_tokens=rng.choice([None, 2]) if seed % 2 else None,
        )
        for id in range(10)
    ]
    # A shifted context depends on preemptions, so those seeds have room for everybody.
    sizes = {"slots": 1 + seed % 3, "pool_tokens": 1024 if seed % 2 else 160, "request_tokens": 96}
    engines = [start_engine(tiny, **sizes, context_shift=True, speculation=is_on) for is_on in (True, False)]
    got, expected = (
        [(event.tokens, event.text, event.logprobs, event.finish.reason) for event in run(engine, *requests)]
        for engine in engines
    )
    assert got == expected
    assert engines[0].drafted_tokens > engines[0].accepted_tokens > 10
    assert engines[1].drafted_tokens == 0
    assert engines[0].scheduler.cache.pool.available_pages == engines[0].scheduler.cache.pool.total_pages


def test_pages_filled_by_drafts_serve_a_later_prompt(tiny):
    engine, first = start_engine(tiny), EngineRequest(0, (9, 260), 100, FEW_TOKENS)
    [answer] = run(engine, first)
    later = EngineRequest(1, first.prompt + answer.tokens, 1, logprobs=3)
    [cached], [fresh] = run(engine, later), run(engine, replace(later, cache_prompt=False))
    assert (engine.accepted_tokens > 20, cached.finish.cached_tokens) == (True, 96)
    assert cached.logprobs == fresh.logprobs


def test_a_crowd_drafts_nothing(tiny):
    engine = start_engine(tiny)
    run(engine, *(EngineRequest(id, (260,) * 8, 40, SAMPLINGS[1]) for id in range(16)))
    assert engine.drafted_tokens == 0


@pytest.mark.parametrize("looping", [1, 3])
def test_streams_that_loop_add_few_rows_to_the_steps_of_one_that_does_not(tiny, looping):
    engine, rows = start_engine(tiny, slots=32), []
    engine.submit(EngineRequest(0, (9,), 30, SamplingParams(temperature=5, ignore_eos=True)))
    for id in range(looping):
        engine.submit(EngineRequest(1 + id, (260,) * 8, 500, LOOPING))
    engine.step()
    while 0 in engine.requests:
        engine.step()
        rows.append(engine.model.batch.rows.count)
    # With the weights' five, a step of 2 streams costs 7 rows and one of 4 costs 9. Half as much again is 3 and 4.
    assert max(rows) == {1: 2 + 3, 3: 4 + 4}[looping]
    engine.step()
    assert engine.model.batch.rows.count == 16 * looping


def test_text_that_a_shift_has_moved_is_still_drafted_from(tiny):
    engine = start_engine(tiny, request_tokens=64, context_shift=True)
    prompt = (*range(10, 50), 1, 2, 3, 8, 9, *range(50, 60))
    engine.submit(EngineRequest(0, prompt, 100, SamplingParams(temperature=5, ignore_eos=True), keep_tokens=0))
    state = engine.requests[0]
    [sequence] = state.slot.sequences
    while not sequence.is_shifted:
        engine.step()
    sequence.tokens += [1, 2, 3]
    draft = state.empty_draft(2)
    engine.speculator.costs.free_rows = 1000  # so that any draft pays
    engine.speculator.drafters[0].propose([draft], is_overlapped=False)
    assert draft.tokens == [8, 9]


def test_a_real_model_copies_a_passage_in_far_fewer_steps():
    passage = (
        "The lighthouse stood on a rock two miles from the harbour. Each evening its keeper climbed the stairs, "
        "trimmed the wick and wound the clockwork that turned the lens until morning.\n"
    )
    prompt = Tokenizer.from_file(open_gguf(smol_model())).encode(
        passage * 2 + "The", add_special=True, parse_special=False
    )
    engine = start_engine(smol_model())
    [event] = run(engine, EngineRequest(0, tuple(prompt), 36, SamplingParams(temperature=0)))
    assert (2 * passage).startswith("The" + event.text)
    assert engine.accepted_tokens >= 24


def test_it_backs_off_from_repeats_that_do_not_go_on():
    """Each run of nine is followed by a token never seen, and then come tokens that are random."""
    drafter, tokens, rng, wrong = NgramIndex(), [], random.Random(0), []
    text = [token for fresh in range(100, 160) for token in (*range(9), fresh)] + rng.choices(range(20, 30), k=3000)
    for position, token in enumerate(text[:-1], 1):
        tokens.append(token)
        draft = [token for token, _ in drafter.draft(tokens, max_tokens=15, min_chance=0.25)]
        wrong.append(sum(map(ne, draft, text[position:])))
    assert sum(wrong[-1000:]) < 0.05 * 1000
