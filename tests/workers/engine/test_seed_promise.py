"""The same request and seed give the same tokens and logprobs, bit for bit, whatever else is going on."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.kernels.devices import open_device, wanted_devices
from tests.support.engines import run
from tests.support.models import smol_model, write_tiny_model
from treadle.kernels import selftest
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import startup

SAMPLINGS = {
    "top-k": SamplingParams(seed=11, temperature=1, top_k=40, repeat_penalty=1.2, dry_multiplier=0.5, ignore_eos=True),
    "full vocabulary": SamplingParams(
        seed=11, temperature=1, top_k=0, min_p=0.001, frequency_penalty=0.2, ignore_eos=True
    ),
}
NEEDS_GPU = pytest.mark.skipif(
    "gpu" not in wanted_devices(), reason="there is no GPU, or TREADLE_TEST_DEVICES leaves it out"
)
# The model, its quantisation, and the device: the CPU, a GPU, or the CUDA emulator with its threads in some order.
WORKERS = [
    *("tiny-F16-cpu", "tiny-Q4_0-cpu"),
    pytest.param("smol-Q8_0-cpu", marks=pytest.mark.tier2),
    pytest.param("tiny-Q4_0-shuffled", marks=pytest.mark.tier2),
    pytest.param("tiny-F16-reversed", marks=pytest.mark.tier2),
    pytest.param("tiny-F16-gpu", marks=NEEDS_GPU),
    pytest.param("smol-Q8_0-gpu", marks=NEEDS_GPU),
]


@pytest.fixture(scope="module", params=WORKERS)
def start_engine(request, tmp_path_factory):
    """Starts engines of one kind on one model, through the planner, as `serve` does."""
    name, quant, device = request.param.split("-")
    folder = tmp_path_factory.mktemp("m")
    path = smol_model(quant) if name == "smol" else write_tiny_model(folder / "m.gguf", quant=quant)
    placement = {} if device == "cpu" else {"gpus": 1, "gpu_layers": 999, "needs_gpu": True}

    def start(threads=2, pool_tokens=4096, request_tokens=512, batch_tokens=256):
        config = WorkerConfig(str(path), 16, pool_tokens, request_tokens, threads, batch_tokens, **placement)
        engine = opened.enter_context(startup.open_engine(config, lambda _: None)).engine
        assert engine.model.backend.device == ("cpu" if device == "cpu" else "cuda")
        return engine

    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as opened:
        if device not in ("cpu", "gpu"):
            monkeypatch.setattr(startup, "open_gpu", lambda _: open_device(device))
            # These take the emulator far longer than the requests do. test_startup.py has them.
            monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)
            monkeypatch.setattr(startup, "warm_up", lambda *_: None)
            monkeypatch.setattr(startup, "measure_free_rows", lambda *_: 8)
        yield start


@pytest.fixture(scope="module", params=SAMPLINGS)
def asked(request):
    prompt = tuple(random.Random(0).choices(range(3, 384), k=118))  # The answer crosses a split of attention.
    return EngineRequest(0, prompt, 24, SAMPLINGS[request.param], stops=("never said",), logprobs=5)


@pytest.fixture(scope="module")
def alone(start_engine, asked):
    return answer(*run(start_engine(), asked))


def answer(event):
    return event.tokens, event.text, event.logprobs


def others(count, prompt_tokens):
    rng = random.Random(1)
    return [
        EngineRequest(
            id,
            tuple(rng.choices(range(3, 384), k=rng.randint(*prompt_tokens))),
            rng.randint(24, 32),
            SamplingParams(seed=id, top_k=rng.choice([0, 3, 100, 300]), presence_penalty=id % 2, ignore_eos=True),
            logprobs=rng.choice([None, 0, 20]),
        )
        for id in range(1, count + 1)
    ]


def test_among_fifteen_others(start_engine, asked, alone):
    crowd = others(15, (1, 20))
    assert answer(run(start_engine(), *crowd[:7], asked, *crowd[7:])[7]) == alone


@pytest.mark.parametrize(("batch_tokens", "threads"), [(3, 2), (37, 1), (64, 3)])
def test_with_other_chunk_sizes_and_thread_counts(start_engine, asked, alone, batch_tokens, threads):
    assert answer(*run(start_engine(batch_tokens=batch_tokens, threads=threads), asked)) == alone


def test_from_the_cache(start_engine, asked, alone):
    engine = start_engine()
    run(engine, EngineRequest(1, (*asked.prompt[:100], 5, 6), 1))
    [event] = run(engine, asked)
    assert event.finish.cached_tokens == 96
    assert answer(event) == alone


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_after_preemption(start_engine, asked, alone, cache_prompt):
    engine = start_engine(pool_tokens=176, request_tokens=176)
    [older] = others(1, (40, 40))
    _, event = run(engine, older, replace(asked, cache_prompt=cache_prompt))
    assert engine.scheduler.preemptions > 0
    assert answer(event) == alone


def test_resumed_on_another_worker(start_engine, asked, alone):
    first = start_engine()
    first.submit(asked)
    events = []
    while len(events) < 13:
        events += first.step()
    before = GenerationEvent.joined(events)
    [after] = run(start_engine(), replace(asked, resume_tokens=before.tokens))
    assert answer(before.followed_by(after)) == alone


def test_another_seed_or_choice_gives_other_tokens(start_engine, asked, alone):
    reseeded = replace(asked, sampling=replace(asked.sampling, seed=12))
    events = run(start_engine(), reseeded, replace(asked, id=1, choice=1))
    assert len({alone[0], *(event.tokens for event in events)}) == 3
