"""Draft models and MTP heads on a GPU, or on an emulated one, started as `serve` starts them."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.kernels.devices import open_device, wanted_devices
from tests.support.architectures import converted
from tests.support.drafts import fix_costs, record_drafts, start_drafting, write_with_mtp_head
from tests.support.engines import run
from tests.support.models import write_tiny_model
from treadle.kernels import selftest
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import startup

IS_REAL = "gpu" in wanted_devices()
pytestmark = [
    pytest.mark.tier2,
    pytest.mark.skipif(not IS_REAL and "emulator" not in wanted_devices(), reason="TREADLE_TEST_DEVICES has no GPU"),
]
SIZES = {"slots": 2, "pool_tokens": 640, "request_tokens": 48, "batch_tokens": 16, "threads": 1}
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=10))
ON_DEVICE = SamplingParams(temperature=1, seed=1, repeat_penalty=1.01, logit_bias=((260, 32), (300, 31), (40, 30)))
REQUESTS = [
    EngineRequest(0, PROMPT, 16, ON_DEVICE, logprobs=2),
    EngineRequest(1, PROMPT[:4], 16, replace(ON_DEVICE, dry_multiplier=0.001), logprobs=2),  # sampled on the host
]


@pytest.fixture
def start(monkeypatch):
    if not IS_REAL:
        monkeypatch.setattr(startup, "open_gpu", lambda _: open_device("shuffled"))
        # These take the emulator far longer than the requests do. The draft's own warm-up does run.
        monkeypatch.setattr(selftest, "check_kernels", lambda *_: None)
        monkeypatch.setattr(startup, "warm_up", lambda *_: None)
        monkeypatch.setattr(startup, "measure_free_rows", lambda *_: 8)

    def start_worker(path, draft, gpu_layers):
        drafts = DraftOptions(str(draft), uses_ngrams=False, max_tokens=3)
        config = WorkerConfig(str(path), **SIZES, gpus=1, gpu_layers=gpu_layers, needs_gpu=True, drafts=drafts)
        loaded = opened.enter_context(startup.open_engine(config, lambda _: None))
        fix_costs(loaded.engine)
        return loaded

    with ExitStack() as opened:
        yield start_worker


@pytest.mark.parametrize(("kind", "gpu_layers"), [("model", 999), ("head", 999), ("head", 1)])
def test_drafts_are_the_cpus_change_no_bit_and_take_what_was_planned(start, tmp_path, kind, gpu_layers):
    if kind == "model":
        path, draft = write_tiny_model(tmp_path / "m.gguf"), write_tiny_model(tmp_path / "d.gguf", quant="Q4_0")
    else:
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        write_with_mtp_head(tmp_path, "qwen3_5_text", **layers)
        path, draft = converted(tmp_path, "F16"), ""
    loaded = start(path, draft, gpu_layers)
    engine = loaded.engine
    assert engine.speculator.draft_model.backend.device == "cuda"
    drafts = record_drafts(engine)
    got = [(event.tokens, event.logprobs) for event in run(engine, *REQUESTS)]
    assert engine.accepted_tokens > 5
    assert engine.model.backend.memory.used_bytes == loaded.plan.gpu_bytes

    on_cpu = start_drafting(path, draft, max_tokens=3, kernels="reference", **SIZES)
    first_drafts, cpu_drafts = dict(drafts), record_drafts(on_cpu)
    run(on_cpu, *REQUESTS)
    agreements = [first_drafts[context] == tokens for context, tokens in cpu_drafts if context in first_drafts]
    assert sum(agreements) >= max(3, 0.75 * len(agreements))

    engine.speculator.drafters = []
    assert [(event.tokens, event.logprobs) for event in run(engine, *REQUESTS)] == got
