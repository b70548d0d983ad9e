"""Builds an engine on backends that are already open."""

from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.kernels.backend import Backend
from treadle.workers.config.worker_config import WorkerConfig, WorkerSizes
from treadle.workers.engine.engine import Engine
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import open_overridden
from treadle.workers.kv_cache.page_pool import PagePool
from treadle.workers.memory.batch_defaults import BASE_THREADS, GPU_PACE, cpu_pace
from treadle.workers.memory.planner import sizes_for
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.weights import WeightLoader
from treadle.workers.text.vocabulary import Vocabulary

Progress = Callable[[float], None]  # from 0 to 1


def load_engine(config: WorkerConfig, backend: Backend) -> Engine:
    """The whole model on one backend, with no plan: `config` must give the pool."""
    file = open_overridden(Path(config.model_path), config.overrides)
    spec = ModelSpec.from_file(file, config.rope, config.request_tokens)
    pace = cpu_pace(config.threads, spec) if backend.device == "cpu" else GPU_PACE
    sizes = sizes_for(config, spec, config.pool_tokens, pace)
    return build_engine(file, spec, sizes, [backend] * spec.layers, lambda _: None, config.threads)


def build_engine(
    file: ModelFile,
    spec: ModelSpec,
    sizes: WorkerSizes,
    backends: Sequence[Backend],
    progress: Progress,
    threads: int = BASE_THREADS,
) -> Engine:
    """`backends` has one for each layer, and `threads` is how many those on the CPU have."""
    model = Transformer(spec, WeightLoader(file, spec.norm_epsilon, progress), backends, sizes)
    scheduler = Scheduler(PagePool(sizes.pages), sizes.slots, sizes.batch_tokens, sizes.busy_tokens)
    free_rows = _free_rows(spec, backends, threads) if sizes.speculation else 0
    return Engine(model, Vocabulary.from_file(file), scheduler, sizes.request_tokens, free_rows)


def _free_rows(spec: ModelSpec, backends: Sequence[Backend], threads: int) -> int:
    if spec.traits.experts:  # A row of a mixture brings its own experts to be read, so next to none is free.
        return 1
    return min((cpu_pace(threads, spec) if backend.device == "cpu" else GPU_PACE).free_rows for backend in backends)
