"""Plans made real on emulated GPUs: their bytes, their results, and what a worker does when one fails."""

import random
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.cards import MODULE, Cards
from tests.support.emulator import EmulatedDevice
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.kernels import selftest
from treadle.kernels.cpu import backend as cpu
from treadle.workers.config.cpu_experts import CpuExperts
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.planner import plan_memory
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.protocol.status import GpuLayout
from treadle.workers.runtime.startup import open_engine
from treadle.workers.runtime.warmup import measure_free_rows
from treadle.workers.runtime.worker import Worker

MIB = 2**20
ROOMY = 64 * MIB
Q8 = {"key_type": "q8_0", "value_type": "q8_0"}
PLACEMENTS = {
    "one GPU": ({"gpus": 1}, ["cuda"]),
    "CPU and GPU": ({"gpus": 1, "gpu_layers": 2}, ["cpu", "cuda"]),
    "two GPUs": ({"gpus": 2, "tensor_split": (1, 3)}, ["cuda", "cuda"]),
    "all three, q8_0": ({"gpus": 2, "gpu_layers": 2, "tensor_split": (1, 1), **Q8}, ["cpu", "cuda", "cuda"]),
}
SAMPLING = SamplingParams(seed=5, temperature=1, repeat_penalty=1.2, ignore_eos=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("startup") / "tiny.gguf", layers=4)


@pytest.fixture
def untested(monkeypatch):
    """The self-test takes the emulator longer than the tiny model does."""
    monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)


def configured(path, **settings):
    usual = {"slots": 2, "pool_tokens": 256, "batch_tokens": 32, "gpus": 1, "gpu_reserve_bytes": 0}
    return WorkerConfig(str(path), **usual | settings)


def start(path, **settings):
    return open_engine(configured(path, **settings), lambda _: None)


def bytes_for(path, **settings):
    file = open_gguf(path)
    return plan_memory(configured(path, **settings), ModelSpec.from_file(file), [2**40]).gpu_bytes


def request(id, prompt_tokens, max_tokens=4):
    prompt = tuple(random.Random(id).choices(range(3, 384), k=prompt_tokens))
    return EngineRequest(id, prompt, max_tokens, SAMPLING, logprobs=3)


def logits_of(model):
    model.batch.clear()
    model.batch.add(request(0, 20).prompt, 0, [3, 1], outputs=2)
    model.batch.add(request(1, 5).prompt, 0, [2], outputs=1)
    model.forward()
    return model.backend.read(model.logits)


@pytest.mark.parametrize("name", PLACEMENTS)
def test_a_split_model_agrees_with_the_reference_and_keeps_the_seeds_promise(tiny, monkeypatch, untested, name):
    Cards([ROOMY, ROOMY]).install(monkeypatch)
    settings, devices = PLACEMENTS[name]
    cache = Q8 if "key_type" in settings else {}
    expected = logits_of(start_engine(tiny, kernels="reference", **cache).model)
    with start(tiny, **settings) as ready:
        engine = ready.engine
        assert [backend.device for backend in engine.model.backends] == devices
        assert expected.std() > 1
        np.testing.assert_allclose(logits_of(engine.model), expected, atol=0.1 if cache else 0.03)

        asked = request(7, 45)
        (alone,) = run(engine, asked)
        (cached,) = run(engine, asked)
        _, crowded = run(engine, request(8, 13), replace(asked, cache_prompt=False))
        assert len(alone.tokens) == 4
        assert {(event.tokens, event.logprobs) for event in (cached, crowded)} == {(alone.tokens, alone.logprobs)}


def test_a_mixture_that_does_not_fit_keeps_attention_on_the_gpu_and_agrees_with_the_reference(
    tmp_path, monkeypatch, untested
):
    path = write_tiny_model(tmp_path / "mixture.gguf", layers=3, experts=4)
    Cards([bytes_for(path, cpu_experts=CpuExperts(first_layers=2))]).install(monkeypatch)
    expected = logits_of(start_engine(path, kernels="reference").model)
    with start(path) as ready:
        model = ready.engine.model
        assert (ready.plan.gpu_layers, ready.plan.cpu_expert_layers, ready.warning) == (3, [0, 1], "")
        assert [segment.backend.device for segment in model.segments] == ["cuda", "cpu", "cuda", "cpu", "cuda"]
        np.testing.assert_allclose(logits_of(model), expected, atol=0.03)

        asked = request(7, 40, max_tokens=2)
        (alone,) = run(ready.engine, asked)
        _, crowded = run(ready.engine, request(8, 5, max_tokens=2), replace(asked, cache_prompt=False))
        assert (crowded.tokens, crowded.logprobs) == (alone.tokens, alone.logprobs)
        assert model.backend.memory.used_bytes == ready.plan.gpu_bytes == model.backend.gpu.peak_bytes


@pytest.mark.parametrize("seed", range(8))
def test_each_gpu_allocates_what_was_planned_and_nothing_after_the_warm_up(tmp_path, monkeypatch, untested, seed):
    Cards([ROOMY, ROOMY]).install(monkeypatch)
    rng = random.Random(seed)
    shape = {"layers": 3, "kv_heads": rng.choice([1, 2, 4]), "inner": rng.choice([96, 288]), "tied": seed < 4}
    path = write_tiny_model(tmp_path / "m.gguf", quant=rng.choice(["F16", "Q8_0"]), **shape)
    sizes = {"slots": rng.choice([1, 3]), "pool_tokens": rng.choice([40, 700]), "batch_tokens": rng.choice([1, 24])}
    with start(path, **sizes, **list(PLACEMENTS.values())[seed % 4][0]) as ready:
        guided = replace(request(0, 9, 2), negative_prompt=(5, 6), sampling=replace(SAMPLING, cfg_scale=2))
        run(ready.engine, guided, request(1, 8, 2))
        for planned, segment in zip(ready.plan.runs, ready.engine.model.segments, strict=True):
            if planned.gpu is not None:
                backend = segment.backend
                assert backend.memory.used_bytes == planned.footprint.total_bytes == backend.gpu.peak_bytes


def test_each_gpu_allocates_the_one_copy_of_a_codebook_that_was_planned(tmp_path, monkeypatch, untested):
    Cards([ROOMY, ROOMY]).install(monkeypatch)
    path = write_tiny_model(tmp_path / "m.gguf", quant="IQ1_S", width=256, inner=256)
    with start(path, gpus=2, tensor_split=(1, 1), slots=1, batch_tokens=1) as ready:
        allocated = [segment.backend.memory.used_bytes for segment in ready.engine.model.segments]
        assert len(allocated) == 2
        assert allocated == [planned.footprint.total_bytes for planned in ready.plan.runs]


def test_a_context_shift_across_devices_matches_the_cpus_and_stays_within_the_plan(tiny, monkeypatch, untested):
    Cards([ROOMY]).install(monkeypatch)
    forced = replace(SAMPLING, logit_bias=((77, 100),))
    asked, results = EngineRequest(1, tuple(range(3, 47)), 7, forced, logprobs=0, keep_tokens=3), []
    for placement in ({"gpus": 0}, {"gpu_layers": 2}):
        with start(tiny, request_tokens=48, context_shift=True, **placement) as ready:
            [event] = run(ready.engine, asked)
            results.append([entry.logprob for entry in event.logprobs])
            assert event.finish.shifted
            if ready.plan.gpu_layers:
                assert ready.engine.model.backend.memory.used_bytes == ready.plan.gpu_bytes
    np.testing.assert_allclose(*results, atol=0.03)


def test_the_cpu_allocates_the_weights_and_pool_that_were_planned(tiny, monkeypatch):
    sizes = []

    def counted(size):
        sizes.append(size)
        return np.zeros(size, np.uint8)

    monkeypatch.setattr(cpu, "allocate_lazily", counted)
    monkeypatch.setattr(cpu.WeightArena, "allocate", staticmethod(counted))
    with start(tiny, gpus=0, pool_tokens=8192, **Q8) as ready:
        assert sum(sizes) <= ready.plan.runs[0].footprint.total_bytes <= 1.05 * sum(sizes)


def test_the_warm_up_captures_every_graph_that_serving_needs(tiny, monkeypatch, untested):
    Cards([ROOMY]).install(monkeypatch)
    with start(tiny, slots=10) as ready:
        gpu = ready.engine.model.backend.gpu
        captures = gpu.captures
        run(ready.engine, *(request(id, 1, 1 + id % 3) for id in range(10)))
        run(ready.engine, *(request(id, 1 + 9 * id, 1 + id % 4) for id in range(10)))
        run(ready.engine, replace(request(0, 30, 1), scores_prompt=True), replace(request(1, 11, 0), pooling="mean"))
        assert gpu.captures == captures > 0


def test_within_one_budget_a_larger_pool_gets_fewer_layers_and_a_quantised_one_more(tiny, monkeypatch, untested):
    large = {"slots": 4, "pool_tokens": 4 * 8192}
    budget, layers = bytes_for(tiny, gpu_layers=2, **large), []
    for settings in ({"slots": 1, "pool_tokens": 512}, large, large | Q8):
        cards = Cards([budget]).install(monkeypatch)
        with start(tiny, **settings) as ready:
            ends = run(ready.engine, *(request(id, 12, 2) for id in range(ready.plan.sizes.slots)))
            assert {event.finish.reason for event in ends} == {"length"}
            assert not ready.warning
            layers.append(ready.plan.gpu_layers)
        assert max(device.peak_bytes for device in cards.opened) <= budget
    assert layers == [4, 2, 3]


@pytest.mark.parametrize(("fixed_seconds", "row_seconds", "free_rows"), [(6, 1, 6), (0, 1, 1), (5, 0, 32)])
def test_free_rows_are_a_steps_fixed_time_over_its_time_for_a_row(tiny, fixed_seconds, row_seconds, free_rows):
    model, sizes = start_engine(tiny).model, WorkerSizes(2, 32, 32, 32, 32, "f16", "f16")
    elapsed = []
    model.rehearse = lambda: elapsed.append(fixed_seconds + row_seconds * model.batch.rows.count)
    assert measure_free_rows(model, sizes, clock=lambda: sum(elapsed)) == pytest.approx(free_rows)


def test_the_self_test_passes_sound_kernels_and_notices_a_row_whose_last_bits_depend_on_the_batch():
    with closing(cpu.CpuBackend(1, cpu.instruction_sets()[0])) as backend:
        selftest.check_kernels(backend, ["Q8_0"], 4, 128, is_recurrent=True)
        read = backend.read
        backend.read = lambda buffer: read(buffer) * np.float32(1 + 1e-6 * (buffer.rows.count > 1))
        with pytest.raises(selftest.SelfTestError, match="Q8_0 matmul gives a row other bits alone"):
            selftest.check_kernels(backend, ["Q8_0"], 1, 32)


def test_the_self_tests_memory_is_given_back_before_the_plan_is_made(tiny, monkeypatch):
    cards = Cards([bytes_for(tiny, pool_tokens=4096)]).install(monkeypatch)
    with start(tiny, pool_tokens=4096) as ready:
        assert (ready.plan.gpu_layers, ready.warning) == (4, "")
        assert cards.opened[0].launches > 0
    assert [device.allocated_bytes for device in cards.opened] == [0] * len(cards.opened)


@pytest.mark.parametrize(("pool_tokens", "layers"), [(0, 4), (34816, 2)])
def test_a_worker_steps_down_when_its_plan_runs_out_of_memory(tiny, monkeypatch, untested, pool_tokens, layers):
    cards = Cards([40 * MIB], boast_bytes=12 * MIB).install(monkeypatch)
    with start(tiny, pool_tokens=pool_tokens) as ready:
        assert "stepped down" in ready.warning
        assert ready.plan.gpu_layers == layers
        assert sum(device.allocated_bytes for device in cards.opened) == ready.plan.gpu_bytes <= 40 * MIB
        assert len(run(ready.engine, request(0, 5))[0].tokens) == 4


def test_a_worker_steps_down_when_the_driver_has_no_room_for_a_graph(tiny, monkeypatch, untested):
    def capture(device, launches, real=EmulatedDevice.capture):
        if device.free_bytes() < MIB:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        return real(device, launches)

    Cards([ROOMY]).install(monkeypatch)
    monkeypatch.setattr(EmulatedDevice, "capture", capture)
    with start(tiny, pool_tokens=0) as ready:
        assert "stepped down" in ready.warning
        assert 0.89 * ROOMY < ready.plan.gpu_bytes <= 0.9 * ROOMY


def test_a_replacement_keeps_the_earlier_layout_where_a_fresh_plan_would_differ(tiny, monkeypatch, untested):
    Cards([ROOMY, ROOMY]).install(monkeypatch)
    with start(tiny, gpus=2) as fresh:
        assert fresh.gpu_layout == GpuLayout((0, 4), ())
    with start(tiny, gpus=2, gpu_layers=3, tensor_split=(2, 1)) as first:
        expected = logits_of(first.engine.model)
    with start(tiny, gpus=2, earlier_layout=first.gpu_layout) as replacement:
        assert (replacement.gpu_layout, replacement.warning) == (GpuLayout((2, 1), ()), "")
        assert np.array_equal(logits_of(replacement.engine.model), expected)


def test_a_replacement_with_no_room_for_the_earlier_layout_serves_and_warns(tiny, monkeypatch, untested):
    Cards([0, ROOMY]).install(monkeypatch)
    with start(tiny, gpus=2, earlier_layout=GpuLayout((2, 2), ())) as replacement:
        assert replacement.gpu_layout == GpuLayout((0, 4), ())
        assert "a seed may give other text" in replacement.warning


def test_on_unified_memory_the_default_pool_leaves_most_of_the_ram_free(tiny, monkeypatch, untested):
    Cards([ROOMY], has_unified_memory=True).install(monkeypatch)
    with start(tiny, pool_tokens=0, free_ram_bytes=ROOMY) as ready:
        assert ready.plan.gpu_layers == 4
        assert 0.2 * ROOMY < ready.plan.runs[0].footprint.pool_bytes <= 0.25 * ROOMY
    with start(tiny, pool_tokens=32768, free_ram_bytes=ROOMY) as ready:
        assert ready.plan.runs[0].footprint.pool_bytes >= 0.5 * ROOMY


def test_layers_that_were_asked_for_are_refused_if_they_do_not_fit(tiny, monkeypatch, untested):
    Cards([20 * MIB]).install(monkeypatch)
    with pytest.raises(TreadleError, match="use -ngl auto"), start(tiny, pool_tokens=32768, gpu_layers=99):
        pass


@pytest.mark.parametrize("needs_gpu", [True, False])
def test_a_python_bug_is_not_blamed_on_the_gpu_and_its_traceback_is_reported(tiny, monkeypatch, untested, needs_gpu):
    def mistaken_upload(*_):
        return {}["no such key"]

    Cards([ROOMY]).install(monkeypatch)
    monkeypatch.setattr(EmulatedDevice, "upload", mistaken_upload)
    worker = Worker(configured(tiny, needs_gpu=needs_gpu))
    while (status := ReportFrame.unpack(worker.receive(10)).status).state == "loading":
        pass
    worker.close()
    assert status.state == ("failed" if needs_gpu else "ready")
    assert "a bug in Treadle, and no fault of the GPU (KeyError: 'no such key')" in status.error + status.warning
    assert "in mistaken_upload" in status.traceback


def without_cupy(monkeypatch):
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    monkeypatch.setitem(sys.modules, "cupy", None)


@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (Cards([ROOMY], is_faulty=True).install, "self-test (the F16 matmul differs from NumPy"),
        (Cards([ROOMY], architecture=61).install, "Card 0 is sm_61"),
        (Cards([MIB]).install, "too little for one layer"),
        (without_cupy, "CuPy is not installed: install Treadle's cuda12 or cuda13 extra"),
    ],
    ids=["wrong kernels", "old card", "full card", "no CuPy"],
)
def test_an_unusable_gpu_is_refused_by_cuda_and_loudly_left_by_auto(tiny, monkeypatch, arrange, words):
    arrange(monkeypatch)
    starting = partial(start, tiny, gpu_reserve_bytes=MIB)
    with pytest.raises(TreadleError, match=r"^--device cuda: .*$") as refusal, starting(needs_gpu=True):
        pass
    assert words in str(refusal.value)
    with starting() as ready:
        assert "serving on the CPU" in ready.warning
        assert words in ready.warning
        assert run(ready.engine, request(0, 5))[0].tokens == run(start_engine(tiny), request(0, 5))[0].tokens
