"""On real kernels, windows and recurrent state give the bits of a request that runs alone from a cold cache."""

import random
from dataclasses import replace

import pytest

from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.emulator import EmulatedDevice
from tests.support.engines import load_engine, run, start_engine
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.request_state import new_slot
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.memory.batch_defaults import CPU_BATCH_DEFAULTS
from treadle.workers.memory.planner import sizes_for
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime.loading import new_cache
from treadle.workers.runtime.startup import open_engine

RANDOM = SamplingParams(seed=2, temperature=1, ignore_eos=True)
FEW_TOKENS = replace(RANDOM, logit_bias=((260, 33), (300, 30)))  # "ple" nearly always, so that drafts are right
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=75))
PLAIN = EngineRequest(0, PROMPT, 40, RANDOM, logprobs=2, system_tokens=20, history_tokens=60)
REQUESTS = {
    "plain": PLAIN,
    "another choice": replace(PLAIN, choice=1),
    "a branch": replace(PLAIN, prompt=PROMPT[:50] + PROMPT[:9]),
    "guidance": replace(PLAIN, sampling=replace(RANDOM, cfg_scale=2), negative_prompt=PROMPT[:35]),
    "bans": replace(PLAIN, sampling=replace(FEW_TOKENS, banned_strings=("plepleple",))),
    "drafts": replace(PLAIN, sampling=FEW_TOKENS),
    "scoring": replace(PLAIN, scores_prompt=True, max_tokens=2),
}


def write_model(folder, name, **settings):
    write_without_torch(folder, CONFIGS[name] | settings)
    return converted(folder)


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma4_text", pytest.param("lfm2", marks=pytest.mark.tier2)])
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), request.param)


def start(path, **settings):
    return start_engine(path, **{"threads": 1, "request_tokens": 128} | settings)


def answer(event):
    return event.tokens, event.logprobs, event.progress and event.progress.logprobs


@pytest.fixture(scope="module")
def cold(path):
    engine = start(path, speculation=False)
    return {name: answer(*run(engine, replace(request, cache_prompt=False))) for name, request in REQUESTS.items()}


def test_in_a_crowd_with_preemption_and_few_checkpoints(path, cold):
    engine = start(path, slots=4, pool_tokens=224, batch_tokens=23, state_checkpoints=0)
    events = run(engine, *(replace(request, id=id) for id, request in enumerate(REQUESTS.values())))
    assert dict(zip(REQUESTS, map(answer, events), strict=True)) == cold
    assert engine.scheduler.preemptions
    assert sum(event.finish.rewound_tokens for event in events) > 10


def test_from_checkpoints_with_drafts_and_after_a_move(path, cold):
    engine = start(path, slots=2)
    for name, request in REQUESTS.items():
        assert answer(*run(engine, request)) == cold[name]
    assert engine.drafted_tokens > engine.accepted_tokens > 10

    tokens, logprobs, _ = cold["plain"]
    for other, cached_tokens in (start(path), 0), (engine, 64):
        [rest] = run(other, replace(PLAIN, resume_tokens=tokens[:3]))
        assert (rest.tokens, rest.logprobs, rest.finish.cached_tokens) == (tokens[3:], logprobs[3:], cached_tokens)


@pytest.mark.tier2
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_text"])
def test_a_step_in_flight_for_a_request_that_has_ended_harms_no_checkpoint_on_a_gpu(tmp_path, name):
    config = WorkerConfig(str(write_model(tmp_path, name)), 2, 256, 64, 1, batch_tokens=32)
    engine = load_engine(config, CudaBackend(EmulatedDevice(checked=False), 32 << 20))
    first = EngineRequest(0, PROMPT[:28], 9, replace(RANDOM, logit_bias=((260, 100),)), stops=("ple" * 5,))
    [reply] = run(engine, first)
    assert engine.computed_tokens >= 28 + 5  # It went on past the stop string, and past the end of the page.

    later = EngineRequest(1, first.prompt + reply.tokens + (7, 8), 12, first.sampling, logprobs=2)
    cached, cold = run(engine, later, replace(later, id=2, cache_prompt=False))
    assert (cached.finish.cached_tokens, answer(cached)) == (32, answer(cold))
    assert engine.accepted_tokens


def test_context_shift_is_refused_by_name_on_a_recurrent_model(tmp_path):
    config = WorkerConfig(str(write_model(tmp_path, "lfm2")), 1, 64, 64, 1, context_shift=True)
    with pytest.raises(TreadleError, match="--context-shift cannot be used with lfm2"), open_engine(config, print):
        pass


def chat_hits(cache, at_once):
    """Return the cached tokens of 16 chats of ten turns, whose reasoning is longer than a window. No model runs."""
    rng = random.Random(0)
    scheduler = Scheduler(cache, 16, 256, 64)
    idle = [(10, [0] * 700) for _ in range(16)]  # each chat's turns to come, and its history
    running = {}
    cached_tokens = 0
    while idle or running:
        while idle and len(running) < at_once:
            turns, history = idle.pop(0)
            history = history + rng.choices(range(1, 999), k=rng.randint(20, 300))
            slot = new_slot(EngineRequest(0, (*history, 0, 0), 600, system_tokens=700, history_tokens=len(history)))
            running[slot] = turns, history, len(history) + rng.randint(300, 600)
            scheduler.add(slot)
        chunks = scheduler.schedule()
        cache.commit(chunks)
        for chunk in chunks:
            turns, history, end_tokens = running[chunk.slot]
            chunk.sequence.tokens += [0] * chunk.is_last
            if len(chunk.sequence.tokens) == end_tokens:
                cached_tokens += chunk.sequence.cached_tokens
                scheduler.remove(chunk.slot)
                del running[chunk.slot]
                idle += [(turns - 1, history + [999] * 100)] * (turns > 1)
    return cached_tokens


@pytest.mark.tier2
@pytest.mark.parametrize("at_once", [1, 16])
@pytest.mark.parametrize(("name", "settings"), [("gemma4_text", {"sliding_window": 384}), ("qwen3_5_text", {})])
def test_the_default_budget_serves_sixteen_chats_at_real_lengths(tmp_path, name, settings, at_once):
    path = write_model(tmp_path, name, **settings)
    config = WorkerConfig(str(path))
    spec = ModelSpec.from_file(open_gguf(path))
    sizes = sizes_for(config, spec, 1 << 18, CPU_BATCH_DEFAULTS)
    hits, plain_hits = chat_hits(new_cache(spec, sizes), at_once), chat_hits(KvCacheManager(sizes.pages), at_once)
    print(f"{name}, {at_once} at once: {hits} cached tokens, against {plain_hits}")
    assert hits >= 0.95 * plain_hits
