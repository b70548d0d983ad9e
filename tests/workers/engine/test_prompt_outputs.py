"""Embeddings, a prompt's own logprobs and its progress, on an engine."""

import random
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.workers.files.convert.converter import convert
from treadle.workers.protocol.events import GenerationEvent, PromptProgress
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime.report_buffer import ReportBuffer

PROMPT = tuple(random.Random(0).choices(range(3, 384), k=150))
ENDLESS = SamplingParams(seed=3, ignore_eos=True)
KINDS = {
    "mean": EngineRequest(0, PROMPT, 0, pooling="mean"),
    "last": EngineRequest(0, PROMPT, 0, pooling="last"),
    "scored": EngineRequest(0, PROMPT, 0, logprobs=3, scores_prompt=True),
    "scored, then answered": EngineRequest(0, PROMPT, 5, ENDLESS, logprobs=3, scores_prompt=True),
    "scored and guided": EngineRequest(
        0, PROMPT, 5, replace(ENDLESS, cfg_scale=2), logprobs=0, negative_prompt=PROMPT[-20:], scores_prompt=True
    ),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", quant="Q8_0")


@pytest.fixture(scope="module", params=KINDS)
def asked(request):
    return KINDS[request.param]


@pytest.fixture(scope="module")
def alone(tiny, asked):
    found = result(*run(start_engine(tiny), asked))
    assert len(found[0]) == 4 * 64 if asked.pooling else len(found[1]) == len(PROMPT) - 1
    return found


def result(event):
    return event.finish.embedding, event.progress and event.progress.logprobs, event.tokens, event.logprobs


def drain(engine):
    events = []
    while engine.requests:
        events += engine.step()
    return events


def own(events):
    return reduce(GenerationEvent.followed_by, (event for event in events if event.request_id == 0))


@pytest.mark.parametrize(("batch_tokens", "slots"), [(1, 1), (7, 2), (33, 16)])
def test_chunking_changes_no_bit(tiny, asked, alone, batch_tokens, slots):
    assert result(*run(start_engine(tiny, batch_tokens=batch_tokens, slots=slots, threads=1), asked)) == alone


def test_a_cached_prompt_changes_no_bit(tiny, asked, alone):
    engine = start_engine(tiny)
    run(engine, EngineRequest(1, PROMPT, 0))
    (event,) = run(engine, asked)
    assert result(event) == alone
    assert event.finish.cached_tokens == (144 if asked.pooling == "last" else 0)


def test_neighbours_change_no_bit_and_are_not_changed(tiny, asked, alone):
    streams = [EngineRequest(id, PROMPT[: 10 * id], 20, ENDLESS, logprobs=2) for id in (1, 2, 15)]
    readers = [replace(kind, id=20 + id, prompt=PROMPT[: 40 + id]) for id, kind in enumerate(KINDS.values())]
    events = run(start_engine(tiny), *streams, *readers, asked)
    assert result(events[-1]) == alone
    assert list(map(result, events[:3])) == list(map(result, run(start_engine(tiny), *streams)))


def test_preemption_half_way_changes_no_bit_and_repeats_nothing(tiny, asked, alone):
    pool_tokens = 16 * (14 if asked.negative_prompt else 12)
    engine = start_engine(tiny, batch_tokens=16, pool_tokens=pool_tokens, request_tokens=176)
    engine.submit(EngineRequest(1, (5,) * 27, 40, ENDLESS))
    engine.submit(asked)
    events, sequence = [], engine.requests[0].slot.sequences[0]
    while engine.requests and not engine.scheduler.preemptions:
        events += engine.step()
    assert 0 < sequence.peak_computed_tokens < len(PROMPT)
    events += drain(engine)
    assert result(own(events)) == alone
    reported = [event.progress.tokens for event in events if event.progress]
    assert reported == sorted(set(reported))


@pytest.mark.parametrize("steps", [1, 4])
def test_another_worker_carries_on_without_repeating_anything(tiny, asked, alone, steps):
    first, second = start_engine(tiny, batch_tokens=30), start_engine(tiny)
    first.submit(replace(asked, reports_progress=asked.pooling is None))
    events = [event for _ in range(steps) for event in first.step()]
    run(second, EngineRequest(1, PROMPT, 0))
    second.submit(replace(asked, resume_prompt_tokens=events[-1].progress.tokens if events else 0))
    assert result(own(events + drain(second))) == alone


def test_a_prompts_logprobs_are_those_that_generating_it_reported(tiny):
    (written,) = run(start_engine(tiny), EngineRequest(0, (5,), 60, ENDLESS, logprobs=4))
    (scored,) = run(start_engine(tiny), EngineRequest(0, (5, *written.tokens), 0, logprobs=4, scores_prompt=True))
    assert scored.progress.logprobs == written.logprobs


def test_progress_counts_what_was_cached_and_ends_with_the_prompt(tiny):
    engine = start_engine(tiny, batch_tokens=40)
    run(engine, EngineRequest(1, PROMPT[:50], 0))
    engine.submit(EngineRequest(0, PROMPT, 2, ENDLESS, reports_progress=True))
    steps = [event.progress and (event.progress.tokens, event.progress.cached_tokens) for event in drain(engine)]
    assert steps == [(88, 48), (128, 48), (150, 48), None, None]


@pytest.mark.parametrize("kind", ["mean", "scored"])
def test_a_stream_gets_its_token_in_each_step_beside_fewer_of_these_prompts_tokens(tiny, kind):
    def rows_beside(request):
        engine = start_engine(tiny)
        engine.submit(EngineRequest(1, (5,), 100, ENDLESS))
        engine.step()
        engine.submit(request)
        assert [len(event.tokens) for event in engine.step() if event.request_id == 1] == [1]
        return engine.computed_tokens - 2

    assert 0 < rows_beside(KINDS[kind]) <= rows_beside(EngineRequest(0, PROMPT, 0)) // 2


def test_means_leave_nothing_in_the_cache_and_cancelling_one_frees_it(tiny):
    engine = start_engine(tiny, batch_tokens=64)
    run(engine, KINDS["mean"])
    engine.submit(KINDS["mean"])
    engine.step()
    (event,) = engine.cancel(0)
    pool = engine.scheduler.cache.pool
    assert (event.finish.embedding, pool.cached_pages, pool.available_pages) == (b"", 0, pool.total_pages)
    assert len(run(engine, EngineRequest(0, PROMPT, 1))[0].tokens) == 1


def test_progress_survives_its_frame_and_does_not_delay_the_first_token(tiny, monkeypatch):
    monkeypatch.setattr("treadle.workers.runtime.report_buffer.FRAME_SECONDS", 1e6)
    status, (event,) = WorkerStatus("ready"), run(start_engine(tiny), KINDS["scored, then answered"])
    assert ReportFrame.unpack(ReportFrame(status, (event,)).pack()).events == (event,)
    reports = ReportBuffer(status)
    reports.put(status, [GenerationEvent(0, progress=PromptProgress(1, 0, 0.0))])
    reports.take(0)
    reports.put(status, [GenerationEvent(0, (5,))])
    assert reports._is_due


@pytest.mark.tier2
def test_embeddings_and_logprobs_agree_with_transformers(tmp_path):
    import torch
    from transformers import LlamaForCausalLM

    write_checkpoint(tmp_path)
    convert(tmp_path, tmp_path / "model.gguf", "F32", lambda *_: None)
    with torch.no_grad():
        model = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        states = model.model(torch.tensor([PROMPT])).last_hidden_state[0]
        logprobs = model.lm_head(states).log_softmax(-1)[:-1]
    engine = start_engine(tmp_path / "model.gguf", request_tokens=256, batch_tokens=64)
    mean, last, scored = run(
        engine, *(replace(KINDS[kind], id=id) for id, kind in enumerate(["mean", "last", "scored"]))
    )
    np.testing.assert_allclose(np.frombuffer(mean.finish.embedding, "<f4"), states.mean(0), atol=2e-3)
    np.testing.assert_allclose(np.frombuffer(last.finish.embedding, "<f4"), states[-1], atol=1e-2)
    got = scored.progress.logprobs
    np.testing.assert_allclose([entry.logprob for entry in got], logprobs[range(len(got)), PROMPT[1:]], atol=2e-2)
    np.testing.assert_allclose([[pair[1] for pair in entry.top] for entry in got], logprobs.topk(3).values, atol=2e-2)
