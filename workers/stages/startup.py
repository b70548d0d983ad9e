"""A stage's start-up. The daemon has planned it, so it loads that plan or fails."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from treadle.kernels.backend import Backend
from treadle.kernels.choose import as_gpu_error, open_backend, open_gpu
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.fingerprint import check_fingerprint
from treadle.workers.config.pinning import pin_this_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.memory.footprint import FootprintCalculator
from treadle.workers.models.stage_contents import holds_head, stage_tensors
from treadle.workers.models.weights import LoadProgress, WeightLoader
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.runtime.loading import EngineParts, load_parts
from treadle.workers.runtime.startup import check_gpu
from treadle.workers.runtime.warmup import warm_up, warm_up_draft
from treadle.workers.stages.model import StageModel
from treadle.workers.stages.pipeline_model import PipelineModel


class LoadedStage(NamedTuple):
    model: StageModel
    engine_parts: EngineParts | None  # in the first stage
    warning: str


@contextmanager
def open_stage(config: WorkerConfig, progress: LoadProgress) -> Iterator[LoadedStage]:
    """Load a stage, whose backend stays open for as long as the block. The calling thread stays pinned."""
    stage = config.stage
    assert stage
    pinning_warnings = pin_this_thread(config.pinning)
    file = open_gguf_with_overrides(Path(config.model_path), config.overrides)
    spec = config.read_spec(file)
    if not stage.has_partial_files:
        check_fingerprint(file, spec, config)
    footprint = FootprintCalculator(spec, on_gpu=config.gpus > 0).stage_footprint(stage.layers, stage.sizes)
    weights = WeightLoader(sum(tensor.file_bytes for tensor in stage_tensors(spec, stage.layers)), progress)
    is_first = holds_head(stage.layers)

    with ExitStack() as open_device:
        with ExitStack() as loading:
            backend: Backend
            if config.gpus:
                loading.enter_context(as_gpu_error("the GPU failed", passing=(TreadleError,)))
                name = check_gpu(config, spec, index=0).name
                device = open_device.enter_context(closing(open_gpu(config.first_gpu)))
                backend = CudaBackend(device, footprint.total_bytes)
            else:
                backend = open_device.enter_context(closing(open_backend(config.kernels, config.threads)))
                name = backend.kernels
            model = (PipelineModel if is_first else StageModel)(spec, weights, backend, stage, name, footprint)
            parts = load_parts(file, model, weights) if is_first else None
            warm_up(model, stage.sizes)
            if parts and parts.draft_model:
                warm_up_draft(parts.draft_model)
        file.check_unchanged()
        if spec.vision:
            spec.vision.file.check_unchanged()
        yield LoadedStage(model, parts, "; ".join(pinning_warnings))
