"""Whole workers on a GPU, started as `serve` starts them. `make gpu-check` runs these, and the emulator small ones."""

import random
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.kernels.devices import open_device, wanted_devices
from tests.support.adapters import EMBEDDINGS, Harness, layer_matrices, packed_adapter, random_pairs, write_gguf_adapter
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.kernels import selftest
from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.protocol.adapters import ScaledAdapter
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import startup

IS_REAL = "gpu" in wanted_devices()
pytestmark = [
    pytest.mark.tier2,
    pytest.mark.skipif(not IS_REAL and "emulator" not in wanted_devices(), reason="TREADLE_TEST_DEVICES has no GPU"),
]
# Between them, these few use every operation.
EMULATED_MODELS = "qwen3_5_moe_text", "gemma4_text", "gemma4", "gpt_oss", "ministral3", "deepseek_v3", "lfm2", "granite"
# Rounding their matmuls' inputs to float16, as a GPU does, moves NumPy's own logits by 1 to 2% in a typical row.
ILL_CONDITIONED_MODELS = "qwen3_5_moe_text", "qwen3_next"
STREAMS = (1, 64, 256) if IS_REAL else (1, 3)
LONG_CONTEXT_TOKENS = 32_768 if IS_REAL else 160
ANSWER_TOKENS = 40 if IS_REAL else 6
SAMPLINGS = [
    SamplingParams(temperature=1, repeat_penalty=1.2, ignore_eos=True),  # drawn on the device
    SamplingParams(temperature=1, top_k=0, min_p=0.001, ignore_eos=True),  # over the full vocabulary
    SamplingParams(temperature=1, dry_multiplier=0.5, ignore_eos=True),  # on the host
]


@pytest.fixture
def start(monkeypatch):
    """Starts workers that are wholly on the GPU, and returns each one's engine and plan."""
    if not IS_REAL:
        monkeypatch.setattr(startup, "open_gpu", lambda _: open_device("shuffled"))
        # These take the emulator far longer than the requests do. test_startup.py has them.
        monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)
        monkeypatch.setattr(startup, "warm_up", lambda *_: None)
        monkeypatch.setattr(startup, "measure_free_rows", lambda *_: 8)

    def start_worker(path, **sizes):
        config = WorkerConfig(str(path), **sizes, threads=2, gpus=1, gpu_layers=999, needs_gpu=True)
        loaded = opened.enter_context(startup.open_engine(config, lambda _: None))
        assert (loaded.engine.model.backend.device, loaded.warning) == ("cuda", "")
        return SimpleNamespace(engine=loaded.engine, plan=loaded.plan)

    with ExitStack() as opened:
        yield start_worker


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", quant="Q8_0", context=32_768)


def request(id, prompt_tokens, max_tokens=ANSWER_TOKENS):
    prompt = tuple(random.Random(id).choices(range(3, 384), k=prompt_tokens))
    sampling = replace(SAMPLINGS[id % len(SAMPLINGS)], seed=id)
    return EngineRequest(id, prompt, max_tokens, sampling, logprobs=3, cache_prompt=False)


def answer(event):
    assert event.finish.reason == "length"
    return event.tokens, event.logprobs


def last_logits(model, tokens, chunk_tokens):
    """Compute `tokens` in chunks, with no scheduler, and return the logits of each chunk's last row."""
    logits = []
    for start in range(0, len(tokens), chunk_tokens):
        model.add_lone_sequence(tokens[start : start + chunk_tokens], start, outputs=1)
        model.forward()
        logits.append(model.backend.read(model.logits))
    return np.concatenate(logits)


def assert_takes_what_was_planned(worker):
    assert worker.engine.model.backend.memory.used_bytes == worker.plan.gpu_bytes


@pytest.mark.parametrize("name", CONFIGS if IS_REAL else EMULATED_MODELS)
def test_each_architecture_matches_numpy_within_its_plan_and_in_any_chunks(start, tmp_path, name):
    write_without_torch(tmp_path, CONFIGS[name])
    path = converted(tmp_path, "F16")
    sizes = {"slots": 2, "pool_tokens": 256, "request_tokens": 256, "batch_tokens": 144}
    tokens = request(0, 200 if IS_REAL else 30).prompt  # Both pass the windows.
    worker = start(path, **sizes)
    got = last_logits(worker.engine.model, tokens, 10)
    expected = last_logits(start_engine(path, kernels="reference", **sizes).model, tokens, 10)
    errors = np.abs(got - expected).max(axis=1) / expected.std()
    tolerance = 0.05 if name in ILL_CONDITIONED_MODELS else 0.02
    assert np.isfinite(errors).all()
    # Where two experts nearly tie, rounding may change a row's choice.
    assert np.mean(errors < tolerance) > (0.6 if worker.engine.model.spec.has_experts else 0.99)
    np.testing.assert_array_equal(last_logits(worker.engine.model, tokens, 137)[-1], got[-1])
    assert_takes_what_was_planned(worker)


def test_the_engine_keeps_the_seeds_promise_at_any_number_of_streams(start, tiny):
    most = max(STREAMS)
    worker = start(tiny, slots=most, pool_tokens=most * 256, request_tokens=256)
    requests = [request(id, 1 + id * 53 % (200 if IS_REAL else 20)) for id in range(most)]
    together = [answer(event) for event in run(worker.engine, *requests)]
    assert len(set(together)) == most
    for streams in STREAMS[:-1]:
        for first in range(len(SAMPLINGS)):
            events = run(worker.engine, *requests[first : first + streams])
            assert [answer(event) for event in events] == together[first : first + streams]
    assert_takes_what_was_planned(worker)


def test_the_engine_gives_the_same_answers_after_preemption_and_beside_a_grammar(start, tiny):
    engine = start(tiny, slots=4, pool_tokens=96 if IS_REAL else 48, request_tokens=96 if IS_REAL else 48).engine
    requests = [request(id, 13) for id in range(3)]
    alone = [answer(*run(engine, asked)) for asked in requests]

    grammar = translate("regex", "[0-9]{99}")[0]
    for asked in requests:
        engine.submit(asked)
    engine.submit(
        replace(request(3, 5), grammar=grammar), GrammarMatcherFactory(engine.vocabulary).compile(grammar, ())
    )
    events = []
    while engine.requests:
        events += engine.step()
    joined = [GenerationEvent.joined([event for event in events if event.request_id == id]) for id in range(4)]
    assert engine.scheduler.preemptions > 0
    assert [answer(event) for event in joined[:3]] == alone
    assert joined[3].text.isdigit()


def test_at_scale_a_long_context_matches_the_cpu_and_has_the_same_bits_in_any_chunks(start, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", context=LONG_CONTEXT_TOKENS)
    sizes = {"slots": 1, "pool_tokens": LONG_CONTEXT_TOKENS, "request_tokens": LONG_CONTEXT_TOKENS}
    chunk_tokens = min(2048, LONG_CONTEXT_TOKENS // 2)
    tokens = request(0, LONG_CONTEXT_TOKENS).prompt
    model = start(path, **sizes, batch_tokens=chunk_tokens).engine.model
    got = last_logits(model, tokens, chunk_tokens)
    expected = last_logits(
        start_engine(path, **sizes, batch_tokens=chunk_tokens, threads=4).model, tokens, chunk_tokens
    )
    assert expected.std() > 1
    np.testing.assert_allclose(got, expected, atol=0.05)
    model.add_lone_sequence(tokens[-1:], len(tokens) - 1, outputs=1)
    model.forward()
    np.testing.assert_array_equal(model.backend.read(model.logits)[0], got[-1])


def test_at_scale_pages_beyond_two_gibibytes_into_a_layers_cache_are_found(start, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", layers=1, width=256, heads=2, kv_heads=2, inner=32)
    page_bytes = PAGE_TOKENS * 2 * 256 * 2
    pages = 2**31 // page_bytes + 2
    worker = start(path, slots=1, pool_tokens=pages * PAGE_TOKENS, batch_tokens=32)
    model, results = worker.engine.model, []
    for table in ([pages - 1, pages - 2], [0, 1]):
        model.batch.clear()
        model.batch.add(request(0, 20).prompt, 0, table, outputs=1)
        model.forward()
        results.append(model.backend.read(model.logits))
    assert results[0].std() > 1
    np.testing.assert_array_equal(*results)
    assert_takes_what_was_planned(worker)


def test_at_scale_the_planners_own_sizes_fit_the_card(start, tiny):
    worker = start(tiny)
    assert worker.plan.sizes.request_tokens == 32_768
    assert len(answer(*run(worker.engine, request(0, 20)))[0]) == ANSWER_TOKENS
    assert_takes_what_was_planned(worker)


def test_adapters_keep_their_bits_beside_others_within_the_plan(start, tiny, tmp_path):
    names = [*layer_matrices(tiny), EMBEDDINGS, "output.weight"]
    files = [write_gguf_adapter(tmp_path / f"{seed}.gguf", random_pairs(tiny, seed, names=names)) for seed in range(2)]
    adapters = [(), *((ScaledAdapter(packed_adapter(tiny, file)),) for file in files)]
    requests = [replace(request(3 * id, 20), adapters=own) for id, own in enumerate(adapters)]
    worker = start(tiny, slots=3, pool_tokens=256, request_tokens=64, batch_tokens=32, adapter_bytes=1 << 20)
    harness = Harness(worker.engine)
    assert list(map(answer, harness.run(*requests))) == [answer(*harness.run(each)) for each in requests]
    assert_takes_what_was_planned(worker)
