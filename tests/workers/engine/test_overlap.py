"""With two steps in flight on the emulated GPU, every request gets the bits that it gets with one step at a time."""

import random
from dataclasses import replace

import pytest

from tests.kernels.devices import cuda_names, open_device
from tests.support.emulator import EmulatedDevice
from tests.support.engines import load_engine
from tests.support.models import write_tiny_model
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

RANDOM = SamplingParams(seed=3, temperature=1, repeat_penalty=1.3, ignore_eos=True)
FEW_TOKENS = replace(RANDOM, repeat_penalty=1.01, logit_bias=((260, 33), (300, 29)))  # "ple" and "er", so drafts hit
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=20))
PLAIN = EngineRequest(0, PROMPT, 20, RANDOM, logprobs=2)
CROWD = [
    PLAIN,
    replace(PLAIN, sampling=replace(FEW_TOKENS, seed=1), stops=("plepleple",)),
    replace(PLAIN, sampling=FEW_TOKENS, stop_tokens=(260,)),
    replace(PLAIN, sampling=replace(RANDOM, dry_multiplier=1), max_tokens=8),
    replace(PLAIN, sampling=replace(FEW_TOKENS, banned_strings=("pleple",)), max_tokens=6),
    replace(PLAIN, sampling=replace(RANDOM, cfg_scale=2), negative_prompt=(5, 6), max_tokens=5),
    replace(PLAIN, prompt=PROMPT[::-1], scores_prompt=True, max_tokens=3),
    replace(PLAIN, prompt=PROMPT[3:], pooling="mean", max_tokens=0, logprobs=None),
]
CASES = {
    "stops, host rows and scoring": (CROWD, {}),
    "preemption": ([replace(PLAIN, prompt=PROMPT[start : start + 12]) for start in range(3)], {"pool_tokens": 64}),
    "drafts": ([replace(PLAIN, prompt=(260,) * 9, sampling=FEW_TOKENS, max_tokens=30)], {"speculation": True}),
    "context shift": ([replace(PLAIN, prompt=PROMPT * 2, keep_tokens=3), PLAIN], {"context_shift": True}),
}


class TurnTakingBackend(CudaBackend):
    """Has the host sample every row, with one step at a time."""

    def open_sampler(self, batch, logits):
        return None


@pytest.fixture(scope="module", params=cuda_names(["shuffled"]))
def start(request, tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=1)

    def start_engine(backend_type=CudaBackend, pool_tokens=512, speculation=False, **settings):
        config = WorkerConfig(str(path), 8, pool_tokens, 48, 1, batch_tokens=64, speculation=speculation, **settings)
        device = open_device("gpu") if request.param == "gpu" else EmulatedDevice(order=request.param, checked=False)
        return load_engine(config, backend_type(device, 32 << 20))

    return start_engine


def run_to_the_end(engine, requests, events=()):
    """Return what a client would see of each request, checking that it ends once and leaks no page."""
    events = list(events)
    for id, request in enumerate(requests):
        engine.submit(replace(request, id=id))
    while engine.requests:
        events += engine.step()
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages
    answers = []
    for id in range(len(requests)):
        own = [event for event in events if event.request_id == id]
        assert [event.finish is not None for event in own] == [False] * (len(own) - 1) + [True]
        whole = GenerationEvent.joined(own)
        scores = whole.progress and whole.progress.logprobs
        answers.append((whole.tokens, whole.text, whole.logprobs, scores, whole.finish.reason, whole.finish.embedding))
    return answers


@pytest.mark.parametrize("name", CASES)
def test_overlap_changes_no_bit(start, name):
    requests, settings = CASES[name]
    engine = start(**settings)
    answers = run_to_the_end(engine, requests)
    assert answers == run_to_the_end(start(TurnTakingBackend, **settings | {"speculation": False}), requests)
    assert (engine.scheduler.preemptions > 0) == (name == "preemption")
    assert (engine.accepted_tokens > 5) == (name == "drafts")
    if requests is CROWD:
        assert [answer[4] for answer in answers[:3]] == ["length", "stop", "eos"]


def test_a_row_that_needs_the_host_costs_the_others_no_step(start):
    engine = start()
    engine.submit(replace(CROWD[3], id=1, max_tokens=20))
    engine.submit(replace(PLAIN, prompt=PROMPT[1:], max_tokens=8))
    assert engine.step() == []  # It is launched, and not waited for.
    steps = [[event.request_id for event in engine.step()] for _ in range(8)]
    assert [sorted(ids) for ids in steps] == [[0, 1], [0]] * 4


def test_a_request_cancelled_with_a_step_in_flight_resumes_under_its_id_with_the_same_bits(start):
    engine = start()
    [expected] = run_to_the_end(engine, [replace(PLAIN, max_tokens=8)])
    engine.submit(replace(PLAIN, id=9, max_tokens=8))  # It keeps the cancelled request's step in flight.
    engine.submit(PLAIN)
    before = [event for _ in range(4) for event in engine.step() if event.request_id == 0]
    [cancelled] = engine.cancel(0)
    assert (len(before), cancelled.tokens) == (3, ())
    resumed = replace(PLAIN, max_tokens=8, resume_tokens=GenerationEvent.joined(before).tokens)
    assert run_to_the_end(engine, [resumed], before) == [expected]
