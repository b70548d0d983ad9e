"""A worker's start-up: pin the thread, test the GPUs, plan the memory, load the model and warm it up.

If a GPU runs out of memory on the way, it plans again with less. If none can be used, it falls back to the CPU.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from treadle.kernels.backend import Backend
from treadle.kernels.choose import GpuError, as_gpu_error, open_backend, open_gpu
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.fingerprint import check_fingerprint
from treadle.workers.config.pinning import pin_this_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.encoder_engine import EncoderEngine
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.memory.advice import context_flag_names
from treadle.workers.memory.gpu_placement import DeviceLayers
from treadle.workers.memory.planner import MemoryPlan, plan_memory
from treadle.workers.memory.size_text import format_size
from treadle.workers.models.blocks.declarations import Matrix
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.models.weights import LoadProgress
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.status import GpuLayout
from treadle.workers.runtime.loading import build_encoder_engine, build_engine
from treadle.workers.runtime.warmup import measure_free_rows, warm_up, warm_up_draft, warm_up_encoder

# After each failure, the share of the failed plan's GPU memory that the next plan may take. Each try loads the weights.
RETRY_MEMORY_SHARES = (0.9, 0.8, 0.7, 0.5, 0.5, 0.5, 0.0)
GPU_RELEASE_SECONDS = 10
_NEW_LAYOUT_WARNING = (
    "its GPUs have no room for the layers as the worker before it had them, so a seed may give other text than it did"
)


@dataclass(frozen=True, slots=True)
class LoadedEngine:
    """An engine that is ready to serve, with the plan that it was loaded by."""

    engine: Engine | EncoderEngine
    plan: MemoryPlan
    gpu_names: tuple[str, ...] = ()
    gpu_layout: GpuLayout | None = None
    warning: str = ""  # why the worker got less than the flags asked for
    traceback: str = ""  # of an unexpected exception that cost it the GPU


@contextmanager
def open_engine(config: WorkerConfig, progress: LoadProgress) -> Iterator[LoadedEngine]:
    """Load an engine, whose backends stay open for as long as the block.

    The calling thread stays pinned as `config` says.
    """
    # First, so that the kernels' threads and the weights' pages follow it.
    pinning_warnings = pin_this_thread(config.pinning)
    file = open_gguf_with_overrides(Path(config.model_path), config.overrides)
    with ExitStack() as open_backends:
        spec = config.read_spec(file)
        check_fingerprint(file, spec, config)
        loader = _EngineLoader(config, file, spec, progress, open_backends)
        try:
            loaded = loader.load()
        except TreadleError as error:
            if not config.vision.is_optional:
                raise
            spec = replace(config, vision=VisionOptions()).read_spec(file)
            loaded = replace(loader, spec=spec).load()
            loaded = replace(loaded, warning="; ".join(filter(None, [f"it takes no images: {error}", loaded.warning])))
        file.check_unchanged()
        if spec.vision:
            spec.vision.file.check_unchanged()
        warnings = filter(None, [loaded.warning, *loaded.plan.warnings, *pinning_warnings])
        yield replace(loaded, warning="; ".join(warnings))


class CheckedGpu(NamedTuple):
    name: str
    free_bytes: int
    has_unified_memory: bool = False


@dataclass(frozen=True, slots=True)
class _EngineLoader:
    """One start-up. The backends of the try that succeeds are left in `open_backends`."""

    config: WorkerConfig
    file: ModelFile
    spec: ModelSpec
    progress: LoadProgress
    open_backends: ExitStack

    def load(self) -> LoadedEngine:
        """Load on the GPUs if there are any that work, and otherwise on the CPU."""
        if self.config.planned_gpu_bytes:
            return self._load_as_planned()
        warning = traceback = ""
        if self.config.gpus:
            try:
                return self._load_on_gpus()
            except GpuError as error:
                if self.config.needs_gpu:
                    raise TreadleError(f"--device cuda: {error}") from error
                traceback = error.traceback
                warning = f"it is serving on the CPU, not the GPU: {error}"
        cpu_plan = self._plan_or_raise([])
        return LoadedEngine(self._load_plan(cpu_plan), cpu_plan, warning=warning, traceback=traceback)

    def _load_as_planned(self) -> LoadedEngine:
        """Load the plan that the daemon made room for, on GPUs that other models share. There is no smaller plan."""
        memory_plan = self._plan_or_raise(list(self.config.planned_gpu_bytes))
        for run in memory_plan.gpu_runs:
            assert run.gpu is not None
            self._wait_for_free_bytes(run.gpu, run.footprint.total_bytes)
        names = tuple(check_gpu(self.config, self.spec, index).name for index in range(self.config.gpus))
        try:
            engine = self._load_plan(memory_plan)
        except MemoryError:
            raise TreadleError(
                f"the GPU ran out of memory with {_summary(memory_plan)}: raise --gpu-reserve, or lower -c"
            ) from None
        return LoadedEngine(engine, memory_plan, names, _layout_of(memory_plan, len(names)))

    def _wait_for_free_bytes(self, gpu: int, needed_bytes: int) -> None:
        """Wait for the driver to take back the memory of a worker that has just ended."""
        deadline = time.monotonic() + GPU_RELEASE_SECONDS
        with as_gpu_error("the GPU failed"), closing(open_gpu(self.config.first_gpu + gpu)) as device:
            while (free_bytes := device.free_bytes()) < needed_bytes and time.monotonic() < deadline:
                time.sleep(0.05)
        if free_bytes < needed_bytes:
            raise TreadleError(
                f"it needs {format_size(needed_bytes)} of GPU memory, and only {format_size(free_bytes)} are free: "
                "see what else is using the GPU, with nvidia-smi"
            )

    def _load_on_gpus(self) -> LoadedEngine:
        """Load with the layout of the worker that this one replaces, or else with the best that fits.

        Raises GpuError where the CPU could serve instead.
        """
        gpus = [check_gpu(self.config, self.spec, index) for index in range(self.config.gpus)]
        config = replace(self.config, has_unified_memory=any(gpu.has_unified_memory for gpu in gpus))
        if config.earlier_layout:
            with suppress(TreadleError):
                return replace(self, config=_with_layout(config, config.earlier_layout))._load_what_fits(gpus)
        loaded = replace(self, config=config)._load_what_fits(gpus)
        if config.earlier_layout not in (None, loaded.gpu_layout):
            return replace(loaded, warning="; ".join(filter(None, [_NEW_LAYOUT_WARNING, loaded.warning])))
        return loaded

    def _load_what_fits(self, gpus: list[CheckedGpu]) -> LoadedEngine:
        """Load by ever smaller plans until one fits."""
        names = tuple(gpu.name for gpu in gpus)
        free_bytes = [gpu.free_bytes for gpu in gpus]
        first_plan = self._plan_or_raise(free_bytes)
        if not first_plan.gpu_layers:
            raise GpuError(
                f"{format_size(max(free_bytes))} of GPU memory are free, too little for one layer and the reserve: "
                f"free some, or lower {context_flag_names(self.config)} or --gpu-reserve"
            )
        current_plan = first_plan
        for share in RETRY_MEMORY_SHARES:
            with suppress(MemoryError):
                engine = self._load_plan(current_plan)
                warning = "" if current_plan is first_plan else _step_down_warning(first_plan, current_plan)
                return LoadedEngine(engine, current_plan, names, _layout_of(current_plan, len(gpus)), warning)
            for run in current_plan.gpu_runs:
                assert run.gpu is not None
                free_bytes[run.gpu] = int(share * run.footprint.total_bytes) + self.config.gpu_reserve_bytes
            smaller_plan = plan_memory(self.config, self.spec, free_bytes)
            if smaller_plan.problem:
                raise TreadleError(
                    f"the GPU ran out of memory with {_summary(current_plan)}: "
                    f"use -ngl auto, or lower -ngl or {context_flag_names(self.config)}"
                )
            if not smaller_plan.gpu_layers:
                break
            current_plan = smaller_plan
        raise GpuError("the GPU ran out of memory with every plan: see what else is using it, with nvidia-smi")

    def _plan_or_raise(self, free_bytes: list[int]) -> MemoryPlan:
        memory_plan = plan_memory(self.config, self.spec, free_bytes)
        if memory_plan.problem:
            raise TreadleError(memory_plan.problem)
        return memory_plan

    def _load_plan(self, memory_plan: MemoryPlan) -> Engine | EncoderEngine:
        """Open the plan's backends, load the model on them and warm it up. A failure gives back all that it took."""
        with ExitStack() as attempt:
            if memory_plan.gpu_layers:
                attempt.enter_context(as_gpu_error("the GPU failed", passing=(TreadleError,)))
            opened = [(run, self._open_backend(run, attempt)) for run in memory_plan.runs]
            _, first_backend = opened[0]  # the CPU's, if that holds any experts
            backends = [backend for run, backend in opened for _ in run.layers]
            if self.spec.is_encoder:
                encoder_engine = build_encoder_engine(self.spec, memory_plan.sizes, backends, self.progress)
                warm_up_encoder(encoder_engine.model)
                self.open_backends.push(attempt.pop_all())
                return encoder_engine
            expert_backends = [
                first_backend if layer in run.cpu_expert_layers else backend
                for run, backend in opened
                for layer in run.layers
            ]
            engine = build_engine(self.file, self.spec, memory_plan.sizes, backends, self.progress, expert_backends)
            warm_up(engine.model, memory_plan.sizes)
            if engine.speculator.draft_model:
                warm_up_draft(engine.speculator.draft_model)
            is_all_on_gpus = all(run.gpu is not None for run in memory_plan.runs)
            if is_all_on_gpus and engine.speculator.drafters and not self.spec.has_experts:
                engine.speculator.costs.free_rows = measure_free_rows(engine.model, memory_plan.sizes)
            self.open_backends.push(attempt.pop_all())
        return engine

    def _open_backend(self, run: DeviceLayers, attempt: ExitStack) -> Backend:
        if run.gpu is None:
            return attempt.enter_context(closing(open_backend(self.config.kernels, self.config.threads)))
        device = attempt.enter_context(closing(open_gpu(self.config.first_gpu + run.gpu)))
        return CudaBackend(device, run.footprint.total_bytes)


def check_gpu(config: WorkerConfig, spec: ModelSpec, index: int) -> CheckedGpu:
    """Test the kernels that this model needs on a GPU, and read its free memory after the test has ended."""
    from treadle.kernels.selftest import SelfTestError, check_encoder_kernels, check_kernels  # slow to import

    declarations = (declared for layer in spec.layers for declared in layer.declarations)
    matrices = [declared for declared in declarations if isinstance(declared, Matrix)]
    matrix_formats = sorted({matrix.tensor.format for matrix in matrices if matrix.use != "experts"})
    expert_formats = sorted({matrix.tensor.format for matrix in matrices if matrix.use == "experts"})
    try:
        with (
            as_gpu_error("the kernels failed their self-test", explained=(SelfTestError,)),
            closing(open_gpu(config.first_gpu + index)) as device,
        ):
            if spec.is_encoder:
                check_encoder_kernels(CudaBackend(device), matrix_formats)
            else:
                cache = max(spec.caches, key=lambda cache: cache.head_dim)
                check_kernels(
                    CudaBackend(device),
                    matrix_formats,
                    cache.heads // cache.kv_heads,
                    cache.head_dim,
                    config.key_type,
                    None if cache.is_latent else config.value_type,
                    expert_formats,
                    spec.is_recurrent,
                )
            if vision := spec.vision:
                tower_matrices = (declared for declared in vision.declarations if isinstance(declared, Matrix))
                check_encoder_kernels(CudaBackend(device), sorted({matrix.tensor.format for matrix in tower_matrices}))
        with as_gpu_error("the GPU failed"), closing(open_gpu(config.first_gpu + index)) as device:
            return CheckedGpu(device.name, device.free_bytes(), device.has_unified_memory)
    except MemoryError:
        return CheckedGpu(name="", free_bytes=0)


def _layout_of(memory_plan: MemoryPlan, gpus: int) -> GpuLayout:
    counts = {run.gpu: len(run.layers) for run in memory_plan.gpu_runs}
    return GpuLayout(tuple(counts.get(gpu, 0) for gpu in range(gpus)), tuple(memory_plan.cpu_expert_layers))


def _with_layout(config: WorkerConfig, layout: GpuLayout) -> WorkerConfig:
    """Return the configuration that leaves the planner no layout but this one."""
    return replace(
        config,
        gpu_layers=sum(layout.layer_counts),
        tensor_split=layout.layer_counts,
        cpu_experts=replace(config.cpu_experts, settled_layers=frozenset(layout.cpu_expert_layers)),
    )


def _step_down_warning(first_plan: MemoryPlan, final_plan: MemoryPlan) -> str:
    return (
        f"it ran out of memory with {_summary(first_plan)}, and stepped down to {_summary(final_plan)}: "
        "a larger --gpu-reserve saves the failed tries"
    )


def _summary(memory_plan: MemoryPlan) -> str:
    layers = f"{memory_plan.gpu_layers} layers in GPU memory"
    if memory_plan.cpu_expert_layers:
        layers += f" ({len(memory_plan.cpu_expert_layers)} without their experts)"
    return f"{layers} and a pool of {memory_plan.sizes.pool_tokens:,} tokens"
