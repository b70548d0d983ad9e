"""What must hold of every kind of model. Their logits are held to transformers' elsewhere."""

import random
from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.support.cards import Cards
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from treadle.kernels import selftest
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.batch_defaults import CPU_BATCH_DEFAULTS
from treadle.workers.memory.planner import plan_memory, sizes_for
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime.loading import build_engine
from treadle.workers.runtime.startup import open_engine

KINDS = {
    "qwen2": {},
    "smollm3": {"layers": 4},
    "qwen3moe": {"experts": 5},
    "gemma2": {"metadata": {"gemma2.attention.sliding_window": 21}},
    "gemma3": {
        "layers": 3,
        "metadata": {"gemma3.attention.sliding_window": 9, "gemma3.attention.sliding_window_pattern": 3},
    },
}
SAMPLING = SamplingParams(seed=5, temperature=1.5, ignore_eos=True)


@pytest.fixture(scope="module", params=KINDS)
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return write_tiny_model(folder / "m.gguf", architecture=request.param, **KINDS[request.param])


def request(id, prompt_tokens, max_tokens=6):
    return EngineRequest(
        id, tuple(random.Random(id).choices(range(3, 384), k=prompt_tokens)), max_tokens, SAMPLING, logprobs=3
    )


def answer_from(file):
    spec, config = ModelSpec.from_file(file), WorkerConfig("", slots=1, request_tokens=64)
    backends = [open_backend("auto", 2)] * spec.num_layers
    [event] = run(
        build_engine(file, spec, sizes_for(config, spec, 64, CPU_BATCH_DEFAULTS), backends, lambda _: None),
        request(0, 20),
    )
    return event.tokens, event.logprobs


def test_a_seed_gives_the_same_bits_alone_cached_and_in_a_crowd(path):
    asked = request(0, 150)
    [alone] = run(start_engine(path, threads=1), asked)
    engine = start_engine(path, threads=3, batch_tokens=19)
    *_, crowded = run(engine, request(1, 33, 40), request(2, 5, 30), asked)
    [cached] = run(engine, asked)
    assert cached.finish.cached_tokens > 100
    assert {(event.tokens, event.logprobs) for event in (crowded, cached)} == {(alone.tokens, alone.logprobs)}


def test_half_on_a_gpu_it_agrees_with_the_cpu_through_a_shift_and_allocates_what_was_planned(path, monkeypatch):
    monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)
    Cards([64 << 20]).install(monkeypatch)
    asked = replace(request(2, 29, 5), sampling=replace(SAMPLING, logit_bias=((77, 100),)), keep_tokens=3)
    config, results = WorkerConfig(str(path), 1, 64, 32, batch_tokens=16, gpu_reserve_bytes=0, context_shift=True), []
    for placement in ({"gpus": 0}, {"gpus": 1, "gpu_layers": 2}):
        with open_engine(replace(config, **placement), lambda _: None) as ready:
            [event] = run(ready.engine, asked)
            results.append([entry.logprob for entry in event.logprobs])
            assert event.finish.shifted
            if ready.plan.gpu_layers:
                assert ready.engine.model.backend.memory.used_bytes == ready.plan.gpu_bytes
    np.testing.assert_allclose(*results, atol=0.03)


@pytest.mark.parametrize("pattern", [0, 1])
def test_a_shift_turns_keys_back_by_their_own_layers_rope(tmp_path, pattern):
    """With one layer, K and V depend only on a token and its position, so a fresh prompt is an oracle."""
    keys = {"attention.sliding_window": 20, "attention.sliding_window_pattern": pattern, "rope.freq_base_swa": 30.0}
    metadata = {f"gemma3.{key}": value for key, value in keys.items()}
    path = write_tiny_model(tmp_path / "m.gguf", architecture="gemma3", layers=1, metadata=metadata)
    engine, asked = start_engine(path, request_tokens=48, context_shift=True), request(0, 47, 3)
    [event] = run(engine, replace(asked, keep_tokens=0))
    [fresh] = run(engine, EngineRequest(1, (asked.prompt + event.tokens[:2])[24:], 1, logprobs=3))
    np.testing.assert_allclose(event.logprobs[2].top, fresh.logprobs[0].top, atol=0.01)


def test_experts_in_a_tensor_each_are_those_of_one_stack(tmp_path):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf", experts=3, quant="Q8_0"))
    apart = {name: tensor for name, tensor in file.tensors.items() if "_exps" not in name}
    for name, stack in file.tensors.items():
        for expert in range(3 * ("_exps" in name)):
            own, size = name.replace("_exps", f".{expert}"), stack.size_bytes // 3
            start = stack.offset_bytes + expert * size
            apart[own] = replace(stack, name=own, shape=stack.shape[1:], size_bytes=size, offset_bytes=start)
    assert answer_from(replace(file, tensors=apart)) == answer_from(file)
    del apart["blk.1.ffn_up.1.weight"]
    with pytest.raises(ModelError, match=r"blk\.1\.ffn_up"):
        ModelSpec.from_file(replace(file, tensors=apart))


def test_a_format_with_no_kernel_is_served_as_its_q8_0_copy_would_be_and_planned_so(tmp_path, monkeypatch):
    shape, kinds, quantize = {"width": 256, "inner": 256, "layers": 1}, gguf.GGMLQuantizationType, gguf.quants.quantize
    original_path = write_tiny_model(tmp_path / "nvfp4.gguf", quant="NVFP4", **shape)
    matrices = (tensor.data for tensor in gguf.GGUFReader(original_path).tensors if len(tensor.shape) == 2)
    decoded = (gguf.quants.dequantize(blocks, kinds.NVFP4) for blocks in matrices)
    with monkeypatch.context() as patch:  # The copy has the original's matrices, in the order that they were written.
        patch.setattr(gguf.quants, "quantize", lambda _, kind: quantize(next(decoded), kind))
        copy = open_gguf(write_tiny_model(tmp_path / "q.gguf", quant="Q8_0", **shape))
    original = open_gguf(original_path)
    assert answer_from(original) == answer_from(copy)
    config = WorkerConfig("", free_ram_bytes=1 << 30)
    planned = [plan_memory(config, ModelSpec.from_file(file), []).runs for file in (original, copy)]
    assert planned[0] == planned[1]
    assert "NVFP4 weights" in (notice := ModelSpec.from_file(original).conversion_notice)
    assert "0.3 MiB of the file take 0.5 MiB" in notice
    assert not ModelSpec.from_file(copy).conversion_notice


@pytest.mark.parametrize(("name", "type"), [("blk.0.attn_q", "Q8_K"), ("blk.0.ffn_up", "I8"), ("output_norm", "Q8_0")])
def test_a_type_that_cannot_be_decoded_is_refused_by_name(tmp_path, name, type):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf"))
    odd = {f"{name}.weight": replace(file.tensors[f"{name}.weight"], type=type)}
    with pytest.raises(ModelError, match=f"{name}.weight is {type}"):
        ModelSpec.from_file(replace(file, tensors={**file.tensors, **odd}))


def test_any_rows_can_be_scored_after_the_step(path):
    model, prompt = start_engine(path).model, request(0, 20).prompt
    model.batch.add(prompt, 0, [0, 1], outputs=20)
    model.forward()
    expected = model.backend.read(model.logits)
    model.batch.outputs.count = 1
    model.forward()
    model.compute_logits([17, 3, 9])
    np.testing.assert_array_equal(model.backend.read(model.logits), expected[[17, 3, 9]])
