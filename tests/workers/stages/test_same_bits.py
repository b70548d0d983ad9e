"""A model of several stages gives the bits of one process, with every kind of state and every feature."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.adapters import Harness, layer_matrices, packed_adapter, random_pairs, write_gguf_adapter
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.drafts import fix_costs, write_with_mtp_head
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from tests.support.stages import start_staged_engine
from tests.support.vision import SeeingModel, noise, write_idefics3
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.adapters import ScaledAdapter
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("stages") / "tiny.gguf", layers=4)


def request(id, prompt_tokens, max_tokens=20, sampling=None, **fields):
    prompt = tuple(random.Random(id % 4).choices(range(3, 300), k=prompt_tokens))  # Some share a prefix.
    params = SamplingParams(seed=id, temperature=1, ignore_eos=True, **sampling or {})
    return EngineRequest(id, prompt, max_tokens, params, logprobs=3, **fields)


def crowd():
    return [
        *(request(id, prompt_tokens) for id, prompt_tokens in enumerate([1, 90, 33, 17, 70, 64])),
        request(6, 20, sampling={"cfg_scale": 1.5}, negative_prompt=(5, 6, 7)),
        request(7, 30, sampling={"banned_strings": ("e", "a t")}),
        request(8, 50, 3, scores_prompt=True),
        request(9, 60, 0, pooling="mean"),
        request(10, 45, 0, pooling="last"),
    ]


def answers(events):
    assert not any(event.finish.reason == "error" for event in events)
    return [
        (event.tokens, event.logprobs, event.progress and event.progress.logprobs, event.finish.embedding)
        for event in events
    ]


# Windows, recurrent state of two kinds, latent attention with experts, and shared caches with per-layer embeddings.
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text", "lfm2", "deepseek_v3", "gemma4_text"])
def test_every_kind_of_state_gives_the_same_bits_even_when_preempted(tmp_path, name):
    write_without_torch(tmp_path, CONFIGS[name])
    path = converted(tmp_path)
    sizes = {"request_tokens": 128, "batch_tokens": 24}
    expected = answers(run(start_engine(path, threads=1, **sizes), *crowd()))
    staged = start_staged_engine(path, 3, pool_tokens=256, **sizes)
    assert answers(run(staged, *crowd())) == expected
    assert staged.scheduler.preemptions > 0


def test_streams_and_a_long_prompt_keep_a_step_in_flight_for_each_stage(tiny):
    def first_steps(*requests):
        engine = start_staged_engine(tiny, 3, batch_tokens=16)
        for submitted in requests:
            engine.submit(submitted)
        for _ in range(8):
            engine.step()
        return [step.row_count for step in engine._in_flight], engine.finished_step.rows

    assert first_steps(request(0, 400)) == ([16, 16], 16)
    assert first_steps(*(request(id, 1) for id in range(12))) == ([4, 4], 4)


def test_a_prompts_steps_start_small_and_grow_by_half_to_an_eighth_of_it_in_two_stages(tiny):
    engine = start_staged_engine(tiny, 2)
    engine.submit(request(1, 480))
    for _ in range(4):
        engine.step()
    engine.cancel(1)  # which must not leave the budget large
    engine.submit(request(0, 480, max_tokens=1))
    rows = []
    while engine.requests:
        engine.step()
        rows += [engine.finished_step.rows] if engine.finished_step else []
    assert rows == [16, 24, 36, *[50] * 8, 4]  # (480 - 16 - 24 - 36) // 8 is 50.


def test_the_pages_of_a_request_that_was_cancelled_in_flight_are_whole(tiny):
    asked = request(0, 100)
    engine = start_staged_engine(tiny, 3, batch_tokens=64)
    engine.submit(replace(asked, id=1))
    engine.step()
    engine.step()
    engine.cancel(1)
    [event] = run(engine, asked)
    assert event.finish.cached_tokens == 32
    assert answers([event]) == answers(run(start_engine(tiny), asked))


def test_context_shift_moves_every_stages_keys(tiny):
    requests = [request(id, 20 + id, 100, keep_tokens=4) for id in range(5)]
    settings = {"request_tokens": 48, "context_shift": True}
    events = run(start_staged_engine(tiny, 3, **settings), *requests)
    assert all(len(event.tokens) == 100 for event in events)
    assert answers(events) == answers(run(start_engine(tiny, **settings), *requests))


def test_adapters_that_evict_each_other_reach_every_stage(tiny, tmp_path):
    names = [*layer_matrices(tiny), "token_embd.weight", "output.weight"]
    paths = [write_gguf_adapter(tmp_path / f"{seed}.gguf", random_pairs(tiny, seed, names=names)) for seed in range(3)]
    packed = [packed_adapter(tiny, path) for path in paths]
    uses = [(), *((ScaledAdapter(adapter),) for adapter in packed)]
    requests = [
        replace(request(0, 30, scores_prompt=True), id=id, adapters=adapters) for id, adapters in enumerate(uses)
    ]
    room = {"adapter_bytes": 2 * packed[0].size_bytes}
    found = answers(Harness(start_staged_engine(tiny, 3, **room)).run(*requests))
    assert found == answers(Harness(start_engine(tiny, **room)).run(*requests))
    assert len(set(found)) == 4


def test_an_adapter_may_be_overwritten_while_a_cancelled_requests_step_is_in_flight(tiny, tmp_path):
    def adapter(seed, rank):
        return packed_adapter(tiny, write_gguf_adapter(tmp_path / f"{seed}.gguf", random_pairs(tiny, seed, rank)))

    def using(id, packed, **fields):
        return request(id, 5, adapters=(ScaledAdapter(packed),), **fields)

    first, second, large = adapter(0, 16), adapter(1, 16), adapter(2, 32)
    room = {"adapter_bytes": 2 * first.size_bytes}
    assert first.size_bytes + 1000 < large.size_bytes <= room["adapter_bytes"]  # Its weights cover the second's table.
    staged = Harness(start_staged_engine(tiny, 3, **room))
    staged.run(using(0, first))
    staged.send(using(1, second, max_tokens=400))
    while not staged.driver.engine._in_flight:
        staged.turn()
    staged.send(cancel=(1,))
    expected = answers(Harness(start_engine(tiny, **room)).run(using(2, large)))
    assert answers(staged.run(using(2, large))) == expected


def test_images_reach_every_stage(tmp_path):
    model = SeeingModel(f"-m {write_idefics3(tmp_path)}")
    requests = [model.request(noise(40, 64, id), "What is it?", id=id) for id in range(3)]
    settings = {"vision": model.settings.vision, "batch_tokens": 10}
    expected = answers(run(start_engine(model.path, **settings), *requests))
    assert answers(run(start_staged_engine(model.path, **settings), *requests)) == expected


@pytest.mark.parametrize("has_mtp_head", [False, True])
def test_a_lone_request_gets_drafts(tiny, tmp_path, has_mtp_head):
    if has_mtp_head:
        write_with_mtp_head(tmp_path, "qwen3_5_text")
    path = converted(tmp_path) if has_mtp_head else tiny
    drafts = DraftOptions("" if has_mtp_head else str(tiny), uses_ngrams=False, max_tokens=3)
    engine = fix_costs(start_staged_engine(path, drafts=drafts, request_tokens=128))
    requests = [request(0, 20, 50), request(1, 20, 10, scores_prompt=True), request(2, 40, 0, pooling="mean")]
    expected = answers(run(start_engine(path, speculation=False, request_tokens=128), *requests))
    assert answers(run(engine, *requests)) == expected
    assert engine.drafted_tokens > 0


@pytest.mark.parametrize("has_mtp_head", [False, True])
def test_a_page_has_the_bytes_that_it_has_in_one_process(tiny, tmp_path, has_mtp_head):
    if has_mtp_head:  # Its hidden states are the end of each page, and are written only when a step has come back.
        write_with_mtp_head(tmp_path, "deepseek_v3")
    path = converted(tmp_path) if has_mtp_head else tiny
    whole, staged = start_engine(path, request_tokens=128), start_staged_engine(path, 3, request_tokens=128)
    run(whole, request(0, 40))
    [expected] = [copier.read([0, 1])() for copier in whole.model.page_copiers()]
    assert expected.any()
    assert bool(staged.model.spec.draft) == has_mtp_head

    [copier] = staged.model.page_copiers()
    staged.submit(request(0, 40))
    while staged.computed_tokens < 32:
        staged.step()
    computed = copier.read([0, 1])  # with its step still in flight
    copier.write([7, 3], expected)
    written = copier.read([7, 3])
    while staged.requests:
        staged.step()
    np.testing.assert_array_equal(computed(), expected)
    np.testing.assert_array_equal(written(), expected)
