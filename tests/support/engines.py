"""Runs requests on an engine, with no thread or server around it. The benchmarks use this too."""

from functools import reduce
from pathlib import Path

from treadle.kernels.backend import Backend
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.memory.batch_defaults import GPU_BATCH_DEFAULTS, cpu_batch_defaults
from treadle.workers.memory.planner import sizes_for
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.runtime.loading import build_engine


def load_engine(config: WorkerConfig, backend: Backend) -> Engine:
    """Load the whole model on one open backend, with no plan and no warm-up. `config` must give the pool."""
    file = open_gguf_with_overrides(Path(config.model_path), config.overrides)
    spec = config.read_spec(file)
    defaults = cpu_batch_defaults(config.threads, spec) if backend.device == "cpu" else GPU_BATCH_DEFAULTS
    sizes = sizes_for(config, spec, config.pool_tokens, defaults)
    return build_engine(file, spec, sizes, [backend] * spec.num_layers, lambda _: None)


def start_engine(
    path, *, kernels="auto", threads=2, slots=16, pool_tokens=4096, request_tokens=512, **settings
) -> Engine:
    """Load an engine on the CPU. `settings` are further fields of `WorkerConfig`."""
    config = WorkerConfig(str(path), slots, pool_tokens, request_tokens, threads, kernels=kernels, **settings)
    return load_engine(config, open_backend(kernels, threads))


def run(engine: Engine, *requests: EngineRequest) -> list[GenerationEvent]:
    """Run the requests together until all have ended, and return each one's events joined into one."""
    for request in requests:
        engine.submit(request)
    events = []
    while engine.requests:
        events += engine.step()
    return [
        reduce(GenerationEvent.followed_by, (event for event in events if event.request_id == request.id))
        for request in requests
    ]
