"""Pages that come back from a tier give the bits of a request that runs alone from a cold cache."""

import random
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.kernels.devices import open_device
from tests.support.adapters import packed_adapter, random_pairs, write_gguf_adapter
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.drafts import record_drafts, start_drafting, write_with_mtp_head
from tests.support.engines import load_engine, run, start_engine
from tests.support.models import write_tiny_model
from tests.support.page_store import entry_files, flip_byte, tiered
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.page_store import restorer
from treadle.workers.protocol.adapters import ScaledAdapter
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

RANDOM = SamplingParams(seed=2, temperature=1, ignore_eos=True)
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=150))
CHAT = EngineRequest(0, PROMPT, 30, RANDOM, logprobs=2, system_tokens=40, history_tokens=140)
SMALL_BATCHES = 10_000  # bytes, so that a prompt takes several


def write_model(folder, name):
    if name == "llama":
        return write_tiny_model(folder / "model.gguf")
    write_without_torch(folder, CONFIGS[name])
    return converted(folder)


@pytest.fixture(
    scope="module", params=["llama", "qwen3_5_text", "gemma4_text", pytest.param("mistral", marks=pytest.mark.tier2)]
)
def path(request, tmp_path_factory):
    """Full attention alone, with recurrent layers, with windows, and windows alone."""
    return write_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama")


def start(path, **settings):
    return start_engine(path, **{"threads": 1, "request_tokens": 256, "slots": 4, "batch_tokens": 64} | settings)


def answer(event):
    return event.tokens, event.logprobs


def cold(path, *requests, **settings):
    engine = start(path, **settings)
    return [answer(*run(engine, replace(request, cache_prompt=False))) for request in requests]


def after_restart(path, folder, request, **settings):
    with tiered(start(path, **settings), folder, batch_bytes=SMALL_BATCHES) as worker:
        [event] = worker.run(request)
    return event


def test_a_new_engine_resumes_a_chat_its_next_turn_and_another_with_its_system_prompt(path, tmp_path):
    first = after_restart(path, tmp_path, CHAT)
    next_turn = replace(CHAT, prompt=PROMPT + first.tokens + (7, 8, 9), history_tokens=182)
    moved = replace(CHAT, resume_tokens=first.tokens[:28])
    other_chat = replace(CHAT, prompt=PROMPT[:40] + PROMPT[:50], history_tokens=85)
    requests = CHAT, next_turn, moved, other_chat
    events = [after_restart(path, tmp_path, request) for request in requests]
    assert list(map(answer, events)) == cold(path, *requests)
    assert first.finish.restored_tokens == 0
    assert events[0].finish.restored_tokens in (128, 144)
    assert [event.finish.restored_tokens for event in events[1:]] == [176, 150, 32]


@pytest.mark.parametrize("settings", [{"key_type": "q8_0", "value_type": "q8_0"}, {"kernels": "reference"}])
def test_other_layouts_of_a_page_come_back_too(llama, tmp_path, settings):
    first, second = (after_restart(llama, tmp_path, CHAT, **settings) for _ in range(2))
    assert second.finish.restored_tokens == 144
    assert second.tokens == first.tokens


@pytest.mark.parametrize(
    "change", [{"tenant": "b"}, {"cache_salt": "b"}, {"cache_owner": "b"}, {"cache_prompt": False}]
)
def test_nothing_is_found_by_another_tenant_or_under_another_salt(llama, tmp_path, change):
    after_restart(llama, tmp_path, CHAT)
    assert after_restart(llama, tmp_path, replace(CHAT, **change)).finish.cached_tokens == 0


def test_pages_are_found_only_with_the_adapter_and_the_scale_that_made_them(llama, tmp_path):
    adapter = packed_adapter(llama, write_gguf_adapter(tmp_path / "adapter.gguf", random_pairs(llama, 0)))
    requests = [CHAT, *(replace(CHAT, adapters=(ScaledAdapter(adapter, scale),)) for scale in (1.0, 0.5, 1.0))]
    events = [after_restart(llama, tmp_path, request, adapter_bytes=1 << 20) for request in requests]
    assert [event.finish.restored_tokens for event in events] == [0, 0, 0, 144]
    assert answer(events[3]) == answer(events[1]) != answer(events[0])


def test_a_request_that_keeps_out_of_the_cache_is_not_saved(llama, tmp_path):
    after_restart(llama, tmp_path, replace(CHAT, cache_prompt=False))
    assert entry_files(tmp_path) == []


def test_damage_to_any_files_changes_no_answer_and_is_mended(path, tmp_path):
    [expected] = cold(path, CHAT)
    whole = [after_restart(path, tmp_path, CHAT).finish.restored_tokens for _ in range(2)][-1]
    rng = random.Random(1)
    restored = set()
    for _ in range(4):
        for file in rng.sample(entry_files(tmp_path), 3):
            flip_byte(file, rng.randrange(file.stat().st_size))
        event = after_restart(path, tmp_path, CHAT)
        assert answer(event) == expected
        restored.add(event.finish.restored_tokens)
    assert min(restored) < whole
    assert after_restart(path, tmp_path, CHAT).finish.restored_tokens >= 128


def test_in_a_crowd_with_preemption_and_cancellation(path, tmp_path):
    rng = random.Random(3)
    banning = replace(RANDOM, logit_bias=((260, 33), (300, 30)), banned_strings=("plepleple",))
    requests = [
        replace(CHAT, id=id, prompt=PROMPT[: rng.choice([60, 100, 150])] + (id % 3,) * 20, choice=id, history_tokens=0)
        for id in range(8)
    ]
    requests[1] = replace(requests[1], sampling=banning)
    requests[2] = replace(requests[2], sampling=replace(RANDOM, cfg_scale=2), negative_prompt=PROMPT[:35])
    expected = cold(path, *requests)
    for _ in range(2):
        with tiered(start(path, pool_tokens=320), tmp_path, ram_bytes=60_000, batch_bytes=SMALL_BATCHES) as worker:
            worker.driver.handle(CommandFrame(submit=(replace(requests[0], id=99),)))
            worker.step()
            worker.driver.handle(CommandFrame(cancel=(99,)))
            assert list(map(answer, worker.run(*requests))) == expected
    assert worker.status.restored_tokens > 0


def test_the_choices_of_one_prompt_read_it_once(llama, tmp_path):
    after_restart(llama, tmp_path, CHAT)
    with tiered(start(llama), tmp_path, batch_bytes=SMALL_BATCHES) as worker:
        events = worker.run(*(replace(CHAT, id=choice, choice=choice) for choice in range(4)))
    assert [event.finish.cached_tokens for event in events] == [144] * 4
    assert worker.status.restored_tokens == 144


def test_a_full_store_keeps_the_start_of_a_prompt(llama, tmp_path):
    with tiered(start(llama), tmp_path, disk_bytes=60_000, batch_bytes=1) as worker:
        worker.run(CHAT)
    assert 64 <= after_restart(llama, tmp_path, CHAT).finish.restored_tokens < 144


def test_a_disk_that_hangs_holds_up_no_other_request_and_its_own_only_for_a_while(llama, tmp_path, monkeypatch):
    expected = answer(after_restart(llama, tmp_path, CHAT))
    answers = threading.Event()
    with tiered(start(llama), tmp_path) as worker:
        read = worker.tiers.read
        worker.tiers.read = lambda *arguments: answers.wait(60) and read(*arguments)
        worker.driver.handle(CommandFrame(submit=(CHAT, EngineRequest(1, (5, 6, 7), 20, RANDOM))))
        while 1 in worker.engine.requests:
            assert all(event.request_id == 1 for event in worker.step())
        monkeypatch.setattr(restorer, "STALL_SECONDS", 0)
        worker.jobs.put("wake")
        tokens = ()
        while worker.engine.requests:
            tokens += sum((event.tokens for event in worker.step()), ())
        answers.set()
    assert tokens == expected[0]


def test_a_disk_that_is_slower_than_computing_is_neither_read_nor_written(llama, tmp_path):
    after_restart(llama, tmp_path, CHAT)
    files = set(entry_files(tmp_path))
    with tiered(start(llama), tmp_path, speed=1e6) as worker:
        worker.tiers._disk_seconds_per_byte, worker.tiers._disk_measured_at = 1e-3, time.monotonic()
        [event] = worker.run(replace(CHAT, choice=1))
    assert event.finish.cached_tokens == 0
    assert set(entry_files(tmp_path)) == files


def test_an_mtp_head_drafts_from_restored_pages_as_from_computed_ones(tmp_path):
    write_with_mtp_head(tmp_path, "glm4_moe")
    path = converted(tmp_path)
    runs = []
    for _ in range(2):
        engine = start_drafting(path, request_tokens=256)
        drafts = record_drafts(engine)
        with tiered(engine, tmp_path / "cache") as worker:
            [event] = worker.run(CHAT)
        runs.append((answer(event), drafts))
    assert event.finish.restored_tokens == 144
    assert runs[0] == runs[1]
    assert engine.drafted_tokens


def test_a_draft_model_computes_its_own_pages_for_a_restored_prompt(llama, tmp_path):
    greedy = replace(CHAT, sampling=SamplingParams(temperature=0, ignore_eos=True))
    expected = answer(after_restart(llama, tmp_path, greedy))
    engine = start_drafting(llama, llama, request_tokens=256, pool_tokens=256)
    with tiered(engine, tmp_path) as worker:
        worker.run(replace(greedy, prompt=PROMPT[::-1], max_tokens=100))  # which leaves its own in every page
        [event] = worker.run(greedy)
    assert (answer(event), event.finish.restored_tokens) == (expected, 144)
    assert engine.accepted_tokens == engine.drafted_tokens > 0


@pytest.mark.tier2
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_pages_that_a_gpu_evicts_come_back_from_host_memory(name, tmp_path):
    config = WorkerConfig(str(write_model(tmp_path, name)), 1, 64, 64, batch_tokens=64, speculation=False)
    request = EngineRequest(0, PROMPT[:50], 2, RANDOM, logprobs=2)
    with (
        closing(open_device("shuffled")) as gpu,
        tiered(load_engine(config, CudaBackend(gpu)), ram_bytes=1 << 20) as worker,
    ):
        [first] = worker.run(request)
        worker.run(replace(request, prompt=PROMPT[50:110]))
        [second] = worker.run(request)
    assert (answer(second), second.finish.restored_tokens) == (answer(first), 48)


def test_host_memory_smaller_than_the_pool_still_adds_to_it(llama):
    engine = start(llama, pool_tokens=640)
    requests = [EngineRequest(0, (number,) * 65, 1, RANDOM) for number in range(3, 15)]  # 48 pages, for a pool of 40
    with tiered(engine, ram_bytes=30 * engine.model.page_copiers()[0].page_bytes) as worker:
        for request in requests:
            worker.run(request)
        assert worker.run(requests[0])[0].finish.restored_tokens == 64
