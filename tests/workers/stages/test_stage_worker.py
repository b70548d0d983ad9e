"""Stages on threads of their own, with links that the test controls."""

import time
from dataclasses import replace
from threading import Timer

from tests.support.models import write_tiny_model
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.config.store_options import StoreOptions
from treadle.workers.config.worker_config import StageConfig, WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.batch_defaults import CPU_BATCH_DEFAULTS
from treadle.workers.memory.planner import sizes_for
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.page_store import StoreCommand
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.stages.links import StageSession
from treadle.workers.stages.operations import Forward, ReadPages
from treadle.workers.stages.worker import StageWorker


def test_pages_are_saved_though_their_read_overtakes_a_step_that_nobody_awaits(tmp_path):
    path = write_tiny_model(tmp_path / "tiny.gguf", layers=2)
    config = WorkerConfig(str(path), 2, 512, 256, batch_tokens=64, threads=1, store=StoreOptions(str(tmp_path / "kv")))
    file = open_gguf(path)
    spec = config.read_spec(file)
    config = replace(config, fingerprint=take_fingerprint(file, spec, config))
    sizes = sizes_for(config, spec, 512, CPU_BATCH_DEFAULTS)
    first, second = (StageWorker(replace(config, stage=StageConfig(range(n, n + 1), sizes))) for n in range(2))
    late_steps = []

    def to_second(message):
        second.deliver(message)
        if isinstance(message.operation, Forward):
            first.send(CommandFrame(cancel=(1,), store_commands=(StoreCommand("flush"),)).pack())

    def to_first(message):
        if isinstance(message.operation, Forward):
            late_steps.append(message)
            return
        first.deliver(message)
        if isinstance(message.operation, ReadPages):
            Timer(0.1, first.deliver, [late_steps.pop()]).start()

    try:
        second.send(StageSession(1, to_first))
        first.send(StageSession(1, to_second))
        first.send(CommandFrame(submit=(EngineRequest(1, tuple(range(3, 203)), 1, SamplingParams(seed=1)),)).pack())
        deadline = time.monotonic() + 10
        while not (report := ReportFrame.unpack(first.receive(0.1))).store_replies:
            assert report.status.state != "failed", report.status.error
            assert time.monotonic() < deadline, "the flush got no reply"
        assert list(tmp_path.glob("kv/*/*.kv"))
    finally:
        for stage in (first, second):
            stage.close()
            stage.join()
