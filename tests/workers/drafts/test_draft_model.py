"""A draft model changes how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace

import pytest

from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.drafts import fix_costs, record_drafts, start_drafting
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
RANDOM = SamplingParams(temperature=1, ignore_eos=True)
FEW_TOKENS = replace(RANDOM, logit_bias=((260, 32), (300, 29), (40, 27)))
SAMPLINGS = [
    GREEDY,
    RANDOM,
    replace(RANDOM, top_k=0, frequency_penalty=0.05, dry_multiplier=0.5),
    replace(RANDOM, repeat_penalty=1.3, xtc_probability=0.5, adaptive_target=0.5),
    replace(FEW_TOKENS, mirostat=2, mirostat_tau=2),
    replace(FEW_TOKENS, banned_strings=("%%", "ple%ple")),
]
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=100))


def write_pair(folder, name):
    """A model, and a coarse quantisation of it, which agrees with it often but not always."""
    write_without_torch(folder, CONFIGS[name])
    return converted(folder).rename(folder / "large.gguf"), converted(folder, "Q4_0")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return write_tiny_model(folder / "large.gguf"), write_tiny_model(folder / "small.gguf", quant="Q4_0")


def answers(engine, requests):
    return [(event.tokens, event.text, event.logprobs, event.finish.reason) for event in run(engine, *requests)]


def count_draft_rows(engine):
    """Return a list that will get the rows and the sequences of each pass of the draft model."""
    model, passes = engine.speculator.draft_model, []
    forward = model.forward
    model.forward = lambda: (passes.append((model.batch.rows.count, model.batch.sequences.count)), forward())
    return passes


@pytest.mark.parametrize("seed", range(4))
def test_every_bit_is_as_without_it_whatever_the_samplers_limits_and_pool(pair, seed):
    rng = random.Random(seed)
    requests = [
        EngineRequest(
            id,
            PROMPT[: rng.randint(1, 60)],
            [1, 2, 30, 100, 60][id % 5],
            replace(SAMPLINGS[id % len(SAMPLINGS)], seed=seed, cfg_scale=rng.choice([1, 1, 1, 1.5])),
            logprobs=2,
            negative_prompt=(7,),
            keep_tokens=rng.choice([None, 2]) if seed % 2 else None,
        )
        for id in range(12)
    ]
    # A shifted context depends on preemptions, so those seeds have room for everybody.
    sizes = {"slots": 1 + seed, "pool_tokens": 1024 if seed % 2 else 208, "request_tokens": 96, "context_shift": True}
    engine = start_drafting(*pair, uses_ngrams=seed > 1, batch_tokens=20, **sizes)
    assert answers(engine, requests) == answers(start_engine(pair[0], speculation=False, threads=1, **sizes), requests)
    assert engine.drafted_tokens > engine.accepted_tokens > 30
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "gemma3_text"])
def test_drafts_are_what_the_draft_model_would_say_through_rejections_preemptions_and_shared_pages(tmp_path, name):
    large, small = write_pair(tmp_path, name)
    engine = start_drafting(large, small, slots=3, pool_tokens=144, request_tokens=128, batch_tokens=24)
    drafts = record_drafts(engine)
    requests = [EngineRequest(id, (*PROMPT[: 20 + 15 * id], id), 35, GREEDY, logprobs=1) for id in range(4)]
    assert answers(engine, requests) == answers(start_engine(large, speculation=False, request_tokens=128), requests)
    assert engine.drafted_tokens > engine.accepted_tokens > 20
    assert engine.scheduler.preemptions

    alone = start_engine(small, speculation=False, threads=1, request_tokens=128)
    for context, draft in drafts:
        assert run(alone, EngineRequest(0, context, len(draft), GREEDY))[0].tokens == draft


@pytest.mark.parametrize(
    "sampling", [RANDOM, replace(RANDOM, temperature=3, xtc_probability=0.5), replace(FEW_TOKENS, top_k=0, min_p=0.01)]
)
def test_a_model_that_drafts_for_itself_is_always_right_since_it_has_the_same_random_numbers(pair, sampling):
    engine = start_drafting(pair[0], pair[0])
    events = run(engine, *(EngineRequest(id, PROMPT[:9], 60, replace(sampling, seed=5), choice=id) for id in range(3)))
    assert len({event.tokens for event in events}) == 3
    assert engine.drafted_tokens == engine.accepted_tokens > 130


def test_an_answer_under_a_grammar_is_as_without_it(pair):
    grammar = translate("regex", "([a-p]{3} ){20}")[0]
    request = EngineRequest(0, PROMPT[:9], 50, replace(RANDOM, seed=3), logprobs=2, grammar=grammar)
    engines, results = (start_drafting(*pair), start_engine(pair[0], speculation=False)), []
    for engine in engines:
        engine.submit(request, GrammarMatcherFactory(engine.vocabulary).compile(grammar, ()))
        events = []
        while engine.requests:
            events += engine.step()
        answer = GenerationEvent.joined(events)
        results.append((answer.tokens, answer.logprobs))
    assert results[0] == results[1]
    assert engines[0].drafted_tokens


def test_all_requests_share_each_pass(pair):
    engine = start_drafting(pair[0], pair[0], max_tokens=3)
    passes = count_draft_rows(engine)
    run(engine, *(EngineRequest(id, (id,) * 5, 41, GREEDY) for id in range(4)))
    assert [sequences for _, sequences in passes] == [4] * 30


def test_a_later_turn_computes_only_its_new_tokens(pair):
    engine = start_drafting(*pair)
    [first] = run(engine, EngineRequest(0, PROMPT, 20, GREEDY))
    passes = count_draft_rows(engine)
    run(engine, EngineRequest(1, (*PROMPT, *first.tokens, 5, 6), 20, GREEDY))
    assert passes[0] == (123 - 112, 1)
    passes.clear()
    run(engine, EngineRequest(2, (*PROMPT, *first.tokens, 5, 6), 20, GREEDY, tenant="another"))
    assert passes[0] == (123, 1)


def test_answers_that_share_a_prompt_have_it_computed_once(pair):
    engine = start_drafting(*pair)
    passes = count_draft_rows(engine)
    run(engine, *(EngineRequest(id, PROMPT, 20, RANDOM, choice=id) for id in range(3)))
    assert sum(rows for rows, _ in passes) < len(PROMPT) + 3 * 45


@pytest.mark.parametrize(
    ("streams", "prompt_tokens", "max_tokens", "pass_share", "drafts"),
    [
        (1, 10, 20, 0.1, True),
        (16, 10, 20, 0.1, False),  # The rows are no longer free.
        (1, 10, 20, 0.8, False),  # The draft model is too slow.
        (1, 400, 5, 0.1, False),  # The answer is too short to pay for computing the prompt again.
        (1, 400, 100, 0.1, True),
    ],
)
def test_the_draft_model_runs_only_where_it_pays(pair, streams, prompt_tokens, max_tokens, pass_share, drafts):
    engine = fix_costs(start_drafting(pair[0], pair[0]), free_rows=5, pass_share=pass_share)
    passes = count_draft_rows(engine)
    run(engine, *(EngineRequest(id, ((id, *PROMPT) * 4)[:prompt_tokens], max_tokens, GREEDY) for id in range(streams)))
    assert bool(passes) == bool(engine.accepted_tokens) == drafts


def test_a_draft_model_that_is_never_right_is_soon_left_alone_but_tried_again(pair, tmp_path):
    stranger = write_tiny_model(tmp_path / "stranger.gguf", seed=1)
    engine = fix_costs(start_drafting(pair[0], stranger), free_rows=5, pass_share=0.1)
    run(engine, EngineRequest(0, PROMPT[:9], 200, replace(RANDOM, seed=1)))
    passes = count_draft_rows(engine)
    run(engine, EngineRequest(0, PROMPT[:9], 400, replace(RANDOM, seed=2)))
    assert 0 < len(passes) < 20
