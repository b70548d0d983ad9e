"""From a configuration to a proven engine: pin, test the GPUs, plan, load, warm up, and step down until it holds."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.kernels.backend import Backend
from treadle.kernels.choose import GpuError, as_gpu_error, open_backend, open_gpu
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.fingerprint import check_fingerprint
from treadle.workers.config.pinning import pin_this_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import open_overridden
from treadle.workers.memory.planner import MemoryPlan, plan, show_bytes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import arrange
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.runtime.loading import Progress, build_engine
from treadle.workers.runtime.warmup import warm_up

# After each failure, the share of the failed plan's GPU memory that the next may take. Each try loads the weights.
STEPS_DOWN = (0.9, 0.8, 0.7, 0.5, 0.5, 0.5, 0.0)


@dataclass(frozen=True, slots=True)
class Started:
    engine: Engine
    plan: MemoryPlan
    gpu_names: tuple[str, ...] = ()
    warning: str = ""  # why it is less than was asked for


@contextmanager
def started(config: WorkerConfig, progress: Progress) -> Iterator[Started]:
    """The backends stay open for as long as the block. The calling thread stays pinned as `config` says."""
    warnings = pin_this_thread(config.pinning)  # first, so that the kernels' threads and the weights' pages follow it
    file = open_overridden(Path(config.model_path), config.overrides)
    with ExitStack() as stack:
        spec = ModelSpec.from_file(file, config.rope, config.request_tokens)
        check_fingerprint(file, spec, config)
        result = _Startup(config, file, spec, progress, stack).start()
        file.check_unchanged()
        yield replace(result, warning="; ".join(filter(None, [result.warning, *warnings])))


@dataclass(frozen=True, slots=True)
class _Startup:
    config: WorkerConfig
    file: ModelFile
    spec: ModelSpec
    progress: Progress
    stack: ExitStack

    def start(self) -> Started:
        warning = ""
        if self.config.gpus:
            try:
                return self._on_gpus()
            except GpuError as error:
                if self.config.needs_gpu:
                    raise TreadleError(f"--device cuda: {error}") from None
                warning = f"it is serving on the CPU, not the GPU: {error}"
        chosen = self._plan([])
        return Started(self._load(chosen), chosen, warning=warning)

    def _on_gpus(self) -> Started:
        names, free_bytes = zip(*map(self._examine, range(self.config.gpus)), strict=True)
        first = chosen = self._plan(list(free_bytes))
        if not chosen.gpu_layers:
            raise GpuError(
                f"{show_bytes(max(free_bytes))} of GPU memory are free, too little for one layer and the reserve: "
                "free some, or lower --ctx-size or --gpu-reserve"
            )
        for share in STEPS_DOWN:
            with suppress(MemoryError):
                result = Started(self._load(chosen), chosen, names)
                warning = (
                    f"it ran out of memory with {_outline(first)}, and stepped down to {_outline(chosen)}: "
                    "a larger --gpu-reserve saves the failed tries"
                )
                return result if chosen is first else replace(result, warning=warning)
            limits = list(free_bytes)
            for run in chosen.gpu_runs:
                assert run.gpu is not None
                limits[run.gpu] = int(share * run.footprint.total_bytes) + self.config.gpu_reserve_bytes
            failed, free_bytes = chosen, tuple(limits)
            chosen = plan(self.config, self.spec, self.file.tensors, limits)
            if chosen.problem:
                raise TreadleError(
                    f"the GPU ran out of memory with {_outline(failed)}: use -ngl auto, or lower -ngl or --ctx-size"
                )
            if not chosen.gpu_layers:
                break
        raise GpuError("the GPU ran out of memory with every plan: see what else is using it, with nvidia-smi")

    def _examine(self, gpu: int) -> tuple[str, int]:
        """Test a GPU's kernels, and return its name and the bytes that are free once the test's are given back."""
        from treadle.kernels.selftest import check_kernels  # its oracle needs gguf, which is slow to import

        config, spec = self.config, self.spec
        tensors = arrange(self.file.tensors).values()
        formats, stacked = (sorted({each.format for each in tensors if len(each.shape) == axes}) for axes in (2, 3))
        heads = spec.heads // spec.kv_heads, spec.head_dim
        try:
            with (
                as_gpu_error("the kernels failed their self-test"),
                closing(open_gpu(config.first_gpu + gpu)) as device,
            ):
                check_kernels(CudaBackend(device), formats, *heads, config.key_type, config.value_type, stacked)
            with as_gpu_error("the GPU failed"), closing(open_gpu(config.first_gpu + gpu)) as device:
                return device.name, device.free_bytes()
        except MemoryError:
            return "", 0

    def _plan(self, free_bytes: list[int]) -> MemoryPlan:
        chosen = plan(self.config, self.spec, self.file.tensors, free_bytes)
        if chosen.problem:
            raise TreadleError(chosen.problem)
        return chosen

    def _load(self, chosen: MemoryPlan) -> Engine:
        """If it fails, all that it took is given back."""
        with ExitStack() as attempt:
            if chosen.gpu_layers:
                attempt.enter_context(as_gpu_error("the GPU failed", passing=(TreadleError,)))
            backends: list[Backend] = []
            for run in chosen.runs:
                backend: Backend
                if run.gpu is None:
                    backend = attempt.enter_context(closing(open_backend(self.config.kernels, self.config.threads)))
                else:
                    device = attempt.enter_context(closing(open_gpu(self.config.first_gpu + run.gpu)))
                    backend = CudaBackend(device, run.footprint.total_bytes)
                backends += [backend] * len(run.layers)
            engine = build_engine(self.file, self.spec, chosen.sizes, backends, self.progress, self.config.threads)
            if chosen.gpu_layers:
                warm_up(engine.model, chosen.sizes)
            self.stack.push(attempt.pop_all())
        return engine


def _outline(chosen: MemoryPlan) -> str:
    return f"{chosen.gpu_layers} layers in GPU memory and a pool of {chosen.sizes.pool_tokens:,} tokens"
