"""Windows and recurrent state under the real engine, on a model that checks everything that it reads from the cache."""

import random
from dataclasses import replace

import pytest

from tests.support.engines import run
from tests.support.token_model import token_engine
from treadle.workers.kv_cache.paged_group import running_window_pages
from treadle.workers.kv_cache.recurrent_group import MIN_STATE_SLOTS
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

GREEDY = SamplingParams(temperature=0)
ENDLESS = replace(GREEDY, ignore_eos=True)
CONTEXT = 192
HYBRIDS = {"window": {"windows": [(40, 60)]}, "recurrent": {"state_slots": 12}}


def letters(rng, count):
    return tuple(rng.choices(range(1, 8), k=count))


def random_request(rng, id, stems, may_shift):
    def prompt():
        return rng.choice(stems)[: rng.randint(1, 120)] + letters(rng, rng.randrange(20))

    phrases = tuple("".join(rng.choices("abcdefg", k=rng.randint(2, 3))) for _ in range(12))
    sampling = rng.choice([GREEDY, ENDLESS, ENDLESS, replace(ENDLESS, banned_strings=phrases)])
    return EngineRequest(
        id,
        prompt(),
        rng.choice([0, 1, 30, 30, 70]),
        replace(sampling, cfg_scale=rng.choice([1, 1, 1, 1, 2])),
        stops=rng.choice([(), (), phrases[:2]]),
        logprobs=rng.choice([None, None, 0]),
        negative_prompt=prompt(),
        cache_prompt=rng.random() < 0.85,
        tenant=rng.choice("aab"),
        system_tokens=rng.randrange(40),
        history_tokens=rng.randrange(100),
        keep_tokens=rng.choice([0, 5, 70]) if may_shift else None,
        discard_tokens=rng.choice([0, 13, 500]),
    )


def audit(engine):
    """Each page's references are those of the running sequences, and no waiting one holds any."""
    scheduler = engine.scheduler
    for group in scheduler.cache.groups:
        held = [page for slot in scheduler.running for sequence in slot.sequences for page in group.held(sequence)]
        assert not any(group.held(sequence) for slot in scheduler.waiting for sequence in slot.sequences)
        assert sorted(held) == [
            page for page in range(group.pool.total_pages) for _ in range(group.pool.ref_count(page))
        ]
        assert group.pool.available_pages == group.pool.total_pages - len(set(held))


def answer(events):
    assert [event.finish is not None for event in events] == [False] * (len(events) - 1) + [True]
    whole = GenerationEvent.joined(events)
    return whole.tokens, whole.text, whole.logprobs, whole.finish.reason


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_gets_the_answers_of_a_plain_cache_with_one_request_at_a_time(seed):
    """It has stops, cancels, moves, drafts, guidance, rewinds, shifts and preemption, with overlap and without."""
    rng = random.Random(seed)
    lengths = rng.choice([[], [5], [40], [16, 100]]) if seed % 3 else [rng.choice([5, 33, 100])]
    windows = [(length, 2 * running_window_pages(length) + rng.choice([0, 3, 40])) for length in lengths]
    state_slots = MIN_STATE_SLOTS + rng.choice([0, 3, 30]) if seed % 3 == 1 else 0
    context = CONTEXT if state_slots else rng.choice([CONTEXT, 144])
    sizes = {"slots": rng.randint(1, 5), "batch_tokens": rng.choice([7, 40, 200]), "request_tokens": context}
    pages = rng.choice([26, 80])
    engine = token_engine(pages, windows, state_slots, **sizes, overlaps=seed % 4 > 0, speculation=rng.choice([0, 30]))
    stems = [letters(rng, 120) for _ in range(2)]
    requests = [random_request(rng, id, stems, may_shift=not state_slots) for id in range(12)]

    events = {request.id: [] for request in requests}
    unsent = requests.copy()
    cancelled = set()
    while unsent or engine.requests:
        if unsent and rng.random() < 0.2:
            engine.submit(unsent.pop())
        if engine.requests and rng.random() < 0.03:
            id = rng.choice(list(engine.requests))
            [last_event] = engine.cancel(id)
            if rng.random() < 0.2:
                events[id].append(last_event)
                cancelled.add(id)
            else:  # as after a move to another worker
                engine.submit(replace(requests[id], resume_tokens=sum((event.tokens for event in events[id]), ())))
        for event in engine.step():
            events[event.request_id].append(event)
        assert not (engine.is_stalled and engine.requests)
        audit(engine)

    plain = token_engine(pages, request_tokens=context, batch_tokens=256)
    for request in requests:
        got, expected = answer(events[request.id]), answer(run(plain, replace(request, cache_prompt=False)))
        assert got == expected or request.id in cancelled


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_later_request_resumes_at_each_of_the_four_places(kind, overlaps):
    rng = random.Random(0)
    engine = token_engine(200, **HYBRIDS[kind], request_tokens=1024, overlaps=overlaps)

    def ask(prompt, max_tokens=1, **fields):
        [event] = run(engine, EngineRequest(0, prompt, max_tokens, ENDLESS, **fields))
        return event

    def wear_out_the_cache():
        ask(letters(rng, 10), 1000, cache_salt="its own")

    prompt = letters(rng, 600)
    reply = ask(prompt, 100, system_tokens=100, history_tokens=570).tokens
    wear_out_the_cache()
    for shared, cached_tokens in (prompt + reply, 688), (prompt[:570], 560), (prompt[:100], 96):
        assert ask(shared + (1,) * 5, cache_salt="").finish.cached_tokens == cached_tokens
    assert engine.scheduler.cache.checkpoint_miss_tokens == 0

    first, second = (ask(prompt[:300] + letters(rng, 200)).finish.cached_tokens for _ in range(2))
    assert (first, second, engine.scheduler.cache.checkpoint_miss_tokens) == (96, 288, 288 - 96)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_choices_that_arrive_together_compute_their_prompt_once(kind):
    engine = token_engine(200, **HYBRIDS[kind])
    prompt = letters(random.Random(0), 200)
    run(engine, *(EngineRequest(choice, prompt, 1, ENDLESS, choice=choice) for choice in range(4)))
    assert engine.computed_tokens == 200 + 3 * 8


def test_a_window_gives_its_pages_back_and_they_serve_until_they_are_evicted():
    engine = token_engine(100, [(32, 100)], request_tokens=1024)
    prompt = letters(random.Random(0), 600)
    engine.submit(EngineRequest(0, prompt, 100, ENDLESS))
    window_pool = engine.scheduler.cache.groups[1].pool
    for _ in range(50):
        engine.step()
    assert window_pool.total_pages - window_pool.available_pages <= running_window_pages(32) == 6
    assert run(engine, EngineRequest(1, prompt[:250], 1))[0].finish.cached_tokens == 240


def test_a_tenant_that_fills_only_the_windows_pool_counts_as_holding_the_cache_and_gives_way():
    engine = token_engine(1000, [(32, 12)], request_tokens=1024)
    for id, tenant in enumerate("aab"):
        engine.submit(EngineRequest(id, letters(random.Random(id), 200), 300, ENDLESS, tenant=tenant))
    while engine.generated_tokens < 40:
        engine.step()
    holdings = engine.scheduler.holdings()
    assert holdings.tenant_pages["a"] > 500 >= holdings.missing_pages[2]
    newest, _ = candidates = engine.scheduler.running[::-1]
    assert engine.scheduler.cache.victims_for(engine.requests[2].slot, candidates) == [newest]


@pytest.mark.parametrize("spare_pages", range(8))
def test_long_prompts_under_a_window_wait_for_room_and_preempt_nobody(spare_pages):
    engine = token_engine(200, [(64, running_window_pages(64) + spare_pages)], request_tokens=1024)
    run(engine, *(EngineRequest(id, letters(random.Random(id), 600), 40, ENDLESS) for id in range(2)))
    assert (engine.scheduler.preemptions, engine.computed_tokens) == (0, 2 * 639)


@pytest.mark.parametrize("prompt_tokens", range(58, 63))
def test_no_draft_reaches_a_context_shift(prompt_tokens):
    """The model fails the test if it reads a position that nothing wrote."""
    sampling = replace(ENDLESS, logit_bias=((3, 100),))
    request = EngineRequest(0, (3,) * prompt_tokens, 80, sampling, logprobs=2, keep_tokens=1)
    plain, drafting = (token_engine(20, request_tokens=64, overlaps=True, speculation=rows) for rows in (0, 30))
    assert run(drafting, request)[0].logprobs == run(plain, request)[0].logprobs
    assert drafting.accepted_tokens


def test_a_shift_moves_a_window_whose_earlier_pages_are_gone_and_computes_nothing_again():
    engine = token_engine(20, [(32, 2 * running_window_pages(32))])
    [event] = run(engine, EngineRequest(0, letters(random.Random(0), 200), 400, ENDLESS, keep_tokens=20))
    assert (event.finish.shifted, engine.computed_tokens) == (True, 200 + 399)


def test_a_banned_phrase_sends_a_recurrent_model_back_less_than_two_pages():
    engine = token_engine(20, state_slots=MIN_STATE_SLOTS)
    phrases = tuple(f"{first}{second}" for first in "abcdefg" for second in "abc")
    request = EngineRequest(0, (1,) * 150, 60, replace(ENDLESS, banned_strings=phrases), cache_prompt=False)
    engine.submit(request)
    engine.step(), engine.step(), engine.step()
    while engine.requests:
        assert engine.requests[0].slot.pending_tokens < 32
        events = engine.step()
    assert events[0].finish.rewound_tokens > 10


def test_a_recurrent_model_speculates():
    engine = token_engine(20, state_slots=MIN_STATE_SLOTS, speculation=30)
    run(engine, EngineRequest(0, (1,), 200, ENDLESS))
    assert engine.drafted_tokens > engine.accepted_tokens > 20


def test_what_the_pools_cannot_serve_is_refused_by_name():
    with pytest.raises(ValueError, match="context shift"):
        token_engine(20, state_slots=6).submit(EngineRequest(0, (1,), 999, keep_tokens=0))
    guided = EngineRequest(0, (1,) * 99, 9, replace(GREEDY, cfg_scale=2), negative_prompt=(2,) * 99)
    with pytest.raises(InputError, match="guidance needs room for two"):
        token_engine(20, [(32, running_window_pages(32))]).submit(guided)
