"""A worker's engine with adapters, against models into which the same adapters were merged."""

import time
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from tests.support.adapters import (
    EMBEDDINGS,
    Harness,
    layer_matrices,
    packed_adapter,
    random_pairs,
    write_gguf_adapter,
    write_merged_model,
)
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.cuda import open_cuda_backend
from tests.support.emulator import EmulatedDevice
from tests.support.engines import load_engine, run, start_engine
from tests.support.models import write_tiny_model
from treadle.kernels import selftest
from treadle.workers.adapters.loader import read_local_adapter
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.adapters import ScaledAdapter
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import startup

PROMPT = tuple(range(10, 50))
POOL_BYTES = 1 << 20


def request(id, *adapters, max_tokens=6, **fields):
    adapters = tuple(each if isinstance(each, ScaledAdapter) else ScaledAdapter(each) for each in adapters)
    sampling = SamplingParams(seed=5, ignore_eos=True)
    return EngineRequest(id, PROMPT, max_tokens, sampling, logprobs=2, adapters=adapters, **fields)


def scoring(id, *adapters):
    return request(id, *adapters, max_tokens=0, scores_prompt=True)


def prompt_logprobs(event):
    return np.array([each.logprob for each in event.progress.logprobs])


def answer(event):
    assert event.finish.reason == "length", event.finish
    return event.tokens, event.logprobs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("lora") / "base.gguf", quant="F32", tied=False)


@pytest.fixture(scope="module")
def pairs(model):
    """The first is on every matrix, the second of rank 20 on a few, and the others on the layers."""
    everything = [*layer_matrices(model), EMBEDDINGS, "output.weight"]
    few = ["blk.0.attn_k.weight", "blk.1.ffn_up.weight"]
    return [
        random_pairs(model, 0, names=everything),
        random_pairs(model, 1, 20, few),
        *(random_pairs(model, seed) for seed in (2, 3, 4)),
    ]


@pytest.fixture(scope="module")
def adapters(model, pairs):
    paths = [write_gguf_adapter(model.with_name(f"{index}.gguf"), own) for index, own in enumerate(pairs)]
    return [packed_adapter(model, path) for path in paths]


def open_engine(model, device, adapter_bytes=POOL_BYTES):
    if device != "emulator":
        return start_engine(model, kernels=device, adapter_bytes=adapter_bytes)
    config = WorkerConfig(str(model), 4, 512, 128, batch_tokens=32, adapter_bytes=adapter_bytes)
    return load_engine(config, open_cuda_backend(EmulatedDevice()))


EMULATOR = pytest.param("emulator", marks=pytest.mark.tier2)


@pytest.mark.parametrize("device", ["reference", "auto", EMULATOR])
def test_scaled_adapters_give_the_logprobs_of_the_model_that_they_are_merged_into(model, pairs, adapters, device):
    merged = write_merged_model(model.with_name("merged.gguf"), model, (pairs[0], 0.5), (pairs[1], -2.0))
    [expected] = run(start_engine(merged, kernels="reference"), scoring(1))
    both = scoring(1, ScaledAdapter(adapters[0], 0.5), ScaledAdapter(adapters[1], -2.0))
    adapted, plain = Harness(open_engine(model, device)).run(both, scoring(2))
    np.testing.assert_allclose(prompt_logprobs(adapted), prompt_logprobs(expected), atol=0.02)
    assert np.abs(prompt_logprobs(plain) - prompt_logprobs(expected)).max() > 0.5


@pytest.mark.parametrize("name", ["phi3", "qwen3_5_text", "gemma4_text", "gemma4", "lfm2", "gemma2", "gpt_oss"])
def test_adapters_reach_fused_split_and_capped_matrices_of_other_families(tmp_path, name):
    write_without_torch(tmp_path, CONFIGS[name])
    base = converted(tmp_path)
    names = [name for name in layer_matrices(base) if "conv1d" not in name and "shortconv.conv" not in name]
    pairs = random_pairs(base, 0, names=[name for name in names if not name.endswith(".bias")], gain=1.0)
    architecture = open_engine(base, "auto").model.spec.architecture
    adapter = packed_adapter(base, write_gguf_adapter(tmp_path / "a.gguf", pairs, architecture=architecture))
    [expected] = run(open_engine(write_merged_model(tmp_path / "merged.gguf", base, (pairs, 1.0)), "auto"), scoring(1))
    adapted, plain = Harness(open_engine(base, "auto", 4 << 20)).run(scoring(1, adapter), scoring(2))
    error, effect = (np.abs(prompt_logprobs(each) - prompt_logprobs(expected)).max() for each in (adapted, plain))
    assert error < effect / 50


@pytest.mark.parametrize("device", ["auto", EMULATOR])
def test_a_request_has_the_same_bits_alone_and_beside_other_adapters(model, adapters, device):
    requests = [request(0), request(1, adapters[0]), request(2, adapters[1], adapters[2]), request(3, adapters[2])]
    requests = [replace(each, cache_prompt=False) for each in requests]
    harness = Harness(open_engine(model, device))
    alone = [answer(*harness.run(each)) for each in requests]
    steps = harness.driver.engine.steps
    assert list(map(answer, harness.run(*requests))) == alone
    assert harness.driver.engine.steps - steps < steps / 2
    assert len(set(alone)) == len(requests)
    assert answer(*run(open_engine(model, device, adapter_bytes=0), requests[0])) == alone[0]


def test_cached_pages_go_by_an_adapters_content_and_scale(model, pairs, adapters):
    harness = Harness(open_engine(model, "auto"))
    copy = packed_adapter(model, write_gguf_adapter(model.with_name("copy.gguf"), pairs[0]))
    posing = request(1, cache_salt=request(1, adapters[0]).full_cache_salt.removesuffix(";"))
    new = [request(1, adapters[0]), request(1), request(1, adapters[1]), request(1, ScaledAdapter(copy, 2.0)), posing]
    assert [harness.run(each)[0].finish.cached_tokens for each in [*new, request(1, copy)]] == [0, 0, 0, 0, 0, 32]


def test_more_adapters_than_the_pool_holds_take_turns_and_keep_their_bits(model, adapters):
    requests = [request(id, *adapters[2 + id % 3 :][: 1 + id // 6], max_tokens=3 + id) for id in range(9)]
    expected = list(map(answer, Harness(open_engine(model, "auto")).run(*requests)))
    cramped = Harness(open_engine(model, "auto", adapter_bytes=2 * adapters[2].size_bytes))
    assert list(map(answer, cramped.run(*requests))) == expected
    assert len(cramped.driver._handler.adapters.resident_digests) == 2


def test_a_popular_adapter_cannot_keep_another_out_for_ever(model, adapters):
    harness = Harness(start_engine(model, slots=3, adapter_bytes=adapters[2].size_bytes))
    harness.send(request(0, adapters[2]), request(1, adapters[3]))
    for id in range(2, 8):
        harness.send(request(id, adapters[2]))
    while harness.driver.is_busy:
        harness.turn()
    assert [event.request_id for event in harness.events if event.finish].index(1) == 4


def test_streams_go_on_while_an_adapter_loads_and_its_request_can_be_cancelled(model, adapters):
    may_read = Event()

    def read_slowly(adapter):
        may_read.wait(10)
        return read_local_adapter(adapter)

    harness = Harness(open_engine(model, "auto"), read_slowly)
    waiting, cancelled, plain = request(1, adapters[0]), request(2, adapters[1]), request(3)
    started_at = time.monotonic()
    harness.send(waiting, cancelled, plain, cancel=(2,))
    assert harness.result(cancelled).finish.reason == "cancelled"
    assert answer(harness.result(plain))
    assert harness.driver.is_busy and time.monotonic() - started_at < 10
    may_read.set()
    assert answer(harness.result(waiting))


def test_an_adapter_that_cannot_be_loaded_ends_only_its_own_request_and_is_tried_again(model, adapters, tmp_path):
    harness = Harness(open_engine(model, "auto"))
    content = Path(adapters[0].path).read_bytes()
    moved = replace(adapters[0], path=str(tmp_path / "moved"))
    missing, other = harness.run(request(1, moved), request(2, adapters[1]))
    assert missing.finish.reason == "error" and "No such file" in missing.finish.detail and answer(other)
    Path(moved.path).write_bytes(content[:-1] + b"x")
    assert "damaged" in harness.run(request(1, moved))[0].finish.detail
    Path(moved.path).write_bytes(content)
    assert answer(*harness.run(request(1, moved)))
    [too_large] = harness.run(request(1, replace(adapters[1], size_bytes=POOL_BYTES + 32)))
    assert "larger than the worker's" in too_large.finish.detail


@pytest.mark.tier2
def test_a_model_that_is_half_on_a_gpu_warms_up_and_applies_adapters_within_its_plan(model, adapters, monkeypatch):
    monkeypatch.setattr(startup, "open_gpu", lambda _: EmulatedDevice())
    monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)
    config = WorkerConfig(str(model), 1, 64, 64, batch_tokens=16, gpus=1, gpu_layers=1, adapter_bytes=POOL_BYTES)
    [expected] = Harness(open_engine(model, "auto")).run(scoring(1, adapters[0]))
    with startup.open_engine(replace(config, gpu_reserve_bytes=0), lambda _: None) as loaded:
        assert [backend.device for backend in loaded.engine.model.backends] == ["cpu", "cuda"]
        [got] = Harness(loaded.engine).run(scoring(1, adapters[0]))
        assert loaded.engine.model.backend.memory.used_bytes == loaded.plan.gpu_bytes
    np.testing.assert_allclose(prompt_logprobs(got), prompt_logprobs(expected), atol=0.02)
