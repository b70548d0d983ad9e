from math import inf

import numpy as np
import pytest

from tests.support.engines import run, start_engine
from tests.support.models import TINY_VOCABULARY_SIZE, tiny_vocabulary, write_tiny_model
from treadle.kernels.choose import available_kernels
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime.worker import Worker

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
PLE, AS, END = *(tiny_vocabulary()[0].index(word) for word in ("ple", "as")), 2
# The penalty uses up each bias in turn, so the model writes "ple", "as" and its end token.
PLEAS = SamplingParams(temperature=0, logit_bias=((PLE, 300), (AS, 200), (END, 100)), presence_penalty=1000)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.mark.parametrize("kernels", available_kernels()[:-1])
def test_a_whole_model_agrees_with_the_reference_backend(tiny, kernels):
    request = EngineRequest(1, tuple(range(3, 153)), 20, GREEDY, logprobs=3)
    got, expected = (
        run(start_engine(tiny, kernels=name, batch_tokens=50), request)[0] for name in (kernels, "reference")
    )
    assert got.tokens == expected.tokens
    np.testing.assert_allclose(
        [entry.top for entry in got.logprobs], [entry.top for entry in expected.logprobs], atol=5e-3
    )


@pytest.mark.parametrize(("max_tokens", "reason"), [(9, "eos"), (2, "length")])
def test_text_held_back_for_a_stop_string_comes_out_at_the_ending(tiny, max_tokens, reason):
    [event] = run(start_engine(tiny), EngineRequest(1, (5,), max_tokens, PLEAS, stops=("assistant",)))
    assert (event.text, event.finish.reason) == ("pleas", reason)


def test_a_stop_string_ends_the_text_just_before_it(tiny):
    [event] = run(start_engine(tiny), EngineRequest(1, (5,), 2, PLEAS, stops=("ea",)))
    assert (event.text, event.finish.reason, event.finish.detail) == ("pl", "stop", "ea")


def test_cancelling_lets_out_the_held_text_and_frees_the_pages(tiny):
    engine = start_engine(tiny)
    engine.submit(EngineRequest(1, (5,) * 40, 9, PLEAS, stops=("assistant",)))
    events = [*engine.step(), *engine.step(), *engine.cancel(1), *engine.cancel(1)]
    assert [(event.text, event.finish and event.finish.reason) for event in events] == [
        ("ple", None),
        ("", None),
        ("as", "cancelled"),
    ]
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages


def test_a_full_context_ends_a_generation_even_when_it_is_the_whole_pool(tiny):
    engine = start_engine(tiny, pool_tokens=50, request_tokens=50)
    events = run(engine, *(EngineRequest(id, (id,) * 30, 1000, GREEDY) for id in (3, 4, 5)))
    assert [(len(event.tokens), event.finish.reason) for event in events] == [(20, "length")] * 3


def test_asking_for_no_tokens_only_fills_the_cache(tiny):
    engine = start_engine(tiny)
    [filled], [later] = run(engine, EngineRequest(1, (5,) * 40, 0)), run(engine, EngineRequest(2, (5,) * 40, 1))
    assert (filled.tokens, filled.finish.reason, later.finish.cached_tokens) == ((), "length", 32)


@pytest.mark.parametrize("top_k", [0, 10])
def test_banning_every_token_fails_that_request_alone(tiny, top_k):
    banned = SamplingParams(top_k=top_k, logit_bias=tuple((token, -inf) for token in range(TINY_VOCABULARY_SIZE)))
    failed, other = run(
        start_engine(tiny), EngineRequest(1, (5,), 4, banned, logprobs=1), EngineRequest(2, (5,), 4, GREEDY)
    )
    assert failed.finish.reason == "impossible"
    assert "banned" in failed.finish.detail
    assert len(other.tokens) == 4


def test_a_worker_ends_every_request_once_and_refuses_what_would_be_out_of_bounds(tiny):
    worker = Worker(WorkerConfig(str(tiny), slots=2, pool_tokens=512, request_tokens=512, threads=2))
    bad = [(), (TINY_VOCABULARY_SIZE,), (-1,), (5,) * 513]
    requests = [EngineRequest(id, prompt, 30, GREEDY) for id, prompt in enumerate([(5,), (6,), (7,), (8,), *bad])]
    worker.send(CommandFrame(tuple(requests), cancel=(3, 99)).pack())
    events = []
    while sum(event.finish is not None for event in events) < len(requests):
        report = ReportFrame.unpack(worker.receive(10))
        events += report.events
    worker.close()
    endings = sorted((event.request_id, event.finish.reason) for event in events if event.finish)
    assert endings == list(enumerate(["length"] * 3 + ["cancelled"] + ["error"] * 4))
    assert (report.status.used_pages, report.status.generated_tokens) == (0, 90)


def test_a_worker_that_cannot_load_says_why(tmp_path):
    worker = Worker(WorkerConfig(str(tmp_path / "gone.gguf"), 1, 64, 64, 1))
    status = ReportFrame.unpack(worker.receive(10)).status
    assert status.state == "failed"
    assert "gone.gguf" in status.error
