"""Model and memory in; the layers on each device and the size of the KV pool out. It is a pure function.

Layers are placed first, beside the least pool that is of use. The pool then grows into what they leave.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from treadle.kernels.backend import PAGE_TOKENS, pages_for
from treadle.workers.config.worker_config import WorkerConfig, WorkerSizes
from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.memory.batch_defaults import BASE_THREADS, CPU_PACE, GPU_PACE, BatchDefaults, cpu_pace
from treadle.workers.memory.footprint import Footprint, Footprints
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

RAM_SHARE = 0.25  # of the memory that is free once the weights are loaded: the prefix cache fills a pool in the end
LEAST_CPU_POOL_TOKENS = 1024
LEAST_GPU_POOL_TOKENS = 4096  # layers move to the CPU before a default pool gets smaller than this
AMPLE_CONTEXT_TOKENS = 16384
MOST_POOL_TOKENS = 1 << 22  # by default: a small model would fill a large GPU with more pages than are worth listing
COMPUTE_SHARE = 0.05  # of the RAM that the weights leave free: the most that the steps of many threads may take
LEAST_SLOT_TOKENS = 1024  # of the pool for each slot, if threads are to add slots: more would preempt one another
PROCESS_BYTES = 256 << 20  # an allowance for a worker's Python, Ray and tokenizer


@dataclass(frozen=True, slots=True)
class DeviceLayers:
    """Consecutive layers on one device. The model's first brings the embedding, and its last the output."""

    gpu: int | None  # among the worker's; None is the CPU
    layers: range
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    sizes: WorkerSizes
    runs: tuple[DeviceLayers, ...]  # in the order of their layers: the CPU's, then each GPU's
    reasons: tuple[str, ...]
    problem: str  # why what was asked for cannot be had, or nothing

    @property
    def gpu_runs(self) -> list[DeviceLayers]:
        return [run for run in self.runs if run.gpu is not None]

    @property
    def gpu_layers(self) -> int:
        return sum(len(run.layers) for run in self.gpu_runs)

    @property
    def gpu_bytes(self) -> int:
        return sum(run.footprint.total_bytes for run in self.gpu_runs)


def plan(
    config: WorkerConfig, spec: ModelSpec, tensors: Mapping[str, TensorInfo], free_bytes: Sequence[int]
) -> MemoryPlan:
    """`free_bytes` has what is free now on each of the worker's GPUs. Raises TreadleError for flags that disagree."""
    check_context(config, spec)
    if config.tensor_split and free_bytes and len(config.tensor_split) != len(free_bytes):
        raise TreadleError(f"--tensor-split has {len(config.tensor_split)} shares for {len(free_bytes)} GPUs")
    return _Planner(config, spec, tensors, free_bytes).plan()


def useful_ram_bytes(config: WorkerConfig, spec: ModelSpec, tensors: Mapping[str, TensorInfo]) -> int:
    """The free RAM with which a worker on the CPU gets the pool that the flags ask for, or else an ample context."""
    asked_tokens = config.pool_tokens or config.request_tokens
    sizes = sizes_for(config, spec, asked_tokens or min(spec.context_tokens, AMPLE_CONTEXT_TOKENS), CPU_PACE)
    footprint = Footprints(spec, tensors, on_gpu=False).of(range(spec.layers), sizes)
    pool_room_bytes = footprint.pool_bytes if asked_tokens else int(footprint.pool_bytes / RAM_SHARE)
    return footprint.weight_bytes + footprint.compute_bytes + pool_room_bytes + PROCESS_BYTES


def check_context(config: WorkerConfig, spec: ModelSpec) -> None:
    tokens = config.request_tokens
    if tokens > spec.context_tokens:
        raise TreadleError(f"--request-ctx {tokens} is more than the limit of {spec.context_tokens}")
    if tokens > config.pool_tokens > 0:
        raise TreadleError(f"--request-ctx {tokens} is more than the pool of --ctx-size {config.pool_tokens}")


def sizes_for(config: WorkerConfig, spec: ModelSpec, pool_tokens: int, pace: BatchDefaults) -> WorkerSizes:
    whole_pages = pages_for(pool_tokens) * PAGE_TOKENS
    batch_tokens = min(config.batch_tokens or pace.batch_tokens, whole_pages)
    return WorkerSizes(
        slots=config.slots or pace.slots,
        pool_tokens=whole_pages,
        request_tokens=min(config.request_tokens or spec.context_tokens, pool_tokens),
        batch_tokens=batch_tokens,
        busy_tokens=min(batch_tokens, pace.busy_tokens),
        key_type=config.key_type,
        value_type=config.value_type,
        context_shift=config.context_shift,
        speculation=config.speculation,
        has_long_rope=config.uses_long_rope(spec),
    )


def show_bytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 10 << 30 else f"{size_bytes / 2**20:,.0f} MiB"


class _Planner:
    def __init__(
        self, config: WorkerConfig, spec: ModelSpec, tensors: Mapping[str, TensorInfo], free_bytes: Sequence[int]
    ) -> None:
        self._config, self._spec = config, spec
        self._cpu, self._gpu = Footprints(spec, tensors, on_gpu=False), Footprints(spec, tensors, on_gpu=True)
        self._budgets = [max(0, free - config.gpu_reserve_bytes) for free in free_bytes]
        useful_tokens = config.request_tokens or min(spec.context_tokens, LEAST_GPU_POOL_TOKENS)
        self._least_tokens = config.pool_tokens or useful_tokens

    def plan(self) -> MemoryPlan:
        layers, why_layers = self._gpu_layers()
        is_brisk = False
        if layers == self._spec.layers:  # A GPU's larger steps must not be paid for with a context that is scarce.
            context = self._sizes(self._pool_tokens(layers, CPU_PACE)[0], CPU_PACE).request_tokens
            is_brisk = bool(
                self._place(layers, self._sizes(max(self._least_tokens, min(context, AMPLE_CONTEXT_TOKENS)), GPU_PACE))
            )
        pace = GPU_PACE if is_brisk else CPU_PACE
        pool_tokens, why_pool = self._pool_tokens(layers, pace)
        # Threads set the pace only now, and only with no layer on a GPU. If they could move a layer or change a
        # request's context, they could change a seeded result.
        if not layers:
            pace = self._affordable_cpu_pace(pool_tokens)
        sizes = self._sizes(pool_tokens, pace)
        runs = self._place(layers, sizes) or self._runs(self._shared_out(layers), sizes)
        reasons = [why_layers, why_pool]
        if sizes.request_tokens < (self._config.request_tokens or self._spec.context_tokens):
            reasons.append(f"The pool is smaller than the model's context of {self._spec.context_tokens:,}.")
        if self._spec.rope.note:
            reasons.append(f"RoPE: {self._spec.rope.note}.")
        if layers and not is_brisk:
            cause = "the CPU sets the pace" if layers < self._spec.layers else "a GPU's larger ones would not fit"
            reasons.append(f"Slots and steps have the CPU's defaults, since {cause}.")
        return MemoryPlan(sizes, runs, tuple(reasons), self._problem(runs, sizes))

    def _affordable_cpu_pace(self, pool_tokens: int) -> BatchDefaults:
        """The pace for the worker's threads, or for fewer if its buffers would take too much of the RAM."""
        most_slots = max(CPU_PACE.slots, pool_tokens // LEAST_SLOT_TOKENS)
        threads = self._config.threads
        while threads > BASE_THREADS:
            pace = cpu_pace(threads, self._spec)
            pace = pace._replace(slots=min(pace.slots, most_slots))
            footprint = self._cpu.of(range(self._spec.layers), self._sizes(pool_tokens, pace))
            if footprint.compute_bytes <= COMPUTE_SHARE * (self._config.free_ram_bytes - footprint.weight_bytes):
                return pace
            threads //= 2
        return CPU_PACE

    def _gpu_layers(self) -> tuple[int, str]:
        asked, total = self._config.gpu_layers, self._spec.layers
        if not self._budgets:
            return 0, "There is no GPU to plan for, so every layer is on the CPU."
        if asked is not None:
            return min(asked, total), f"-ngl puts {min(asked, total)} of the {total} layers in GPU memory."
        # These sizes do not depend on the budget, so a larger budget never gets fewer layers.
        sizes = self._sizes(self._least_tokens, CPU_PACE)
        if self._config.tensor_split:
            layers = next(count for count in range(total, -1, -1) if self._place(count, sizes))
        else:
            layers = sum(self._packed(total, sizes))
        why = (
            f"{layers} of the {total} layers fit, beside a pool of {sizes.pool_tokens:,} tokens, in the "
            f"{show_bytes(sum(self._budgets))} of GPU memory that is free beyond the reserve."
        )
        if layers < total:
            needed = self._gpu.of(range(total), sizes).total_bytes + self._config.gpu_reserve_bytes
            why += f" All would fit on one GPU with {show_bytes(needed)} free."
        return layers, why

    def _pool_tokens(self, layers: int, pace: BatchDefaults) -> tuple[int, str]:
        config, spec = self._config, self._spec
        if config.pool_tokens:
            return config.pool_tokens, "-c sets the pool."
        most, why = MOST_POOL_TOKENS, "The pool is as large as it gets without -c."
        if layers < spec.layers:
            most, why = self._ram_pool_tokens(range(spec.layers - layers))
        if not layers:
            return most, why
        candidates = range(pages_for(self._least_tokens), pages_for(most) + 1)
        fitting = _leading(candidates, lambda pages: bool(self._place(layers, self._sizes(pages * PAGE_TOKENS, pace))))
        if not fitting:
            return self._least_tokens, "The pool is as small as it gets without -c."
        if fitting < len(candidates):
            why = "The pool takes the GPU memory that remains."
        return candidates[fitting - 1] * PAGE_TOKENS, why

    def _ram_pool_tokens(self, layers: range) -> tuple[int, str]:
        config = self._config
        page = self._cpu.of(layers, self._sizes(PAGE_TOKENS, CPU_PACE))
        affordable = int((config.free_ram_bytes - page.weight_bytes) * RAM_SHARE / page.pool_bytes) * PAGE_TOKENS
        least = max(config.request_tokens, LEAST_CPU_POOL_TOKENS)
        contexts = config.slots or CPU_PACE.slots  # The slots that threads add share the pool, and do not enlarge it.
        full = contexts * (config.request_tokens or self._spec.context_tokens)
        if full <= max(affordable, least):
            holders = "every slot" if config.slots else f"each of {contexts} slots"
            return full, f"The pool holds a full context for {holders}."
        if affordable < least:
            return least, "Little RAM is free, so the pool is as small as it gets without -c."
        return affordable, f"The pool is held to {RAM_SHARE:.0%} of the RAM that the weights leave free."

    def _place(self, layers: int, sizes: WorkerSizes) -> tuple[DeviceLayers, ...] | None:
        """The last `layers` on the GPUs and the rest on the CPU, if the GPUs have room."""
        counts = self._shared_out(layers) if self._config.tensor_split else self._packed(layers, sizes)
        runs = self._runs(counts, sizes)
        return runs if sum(counts) == layers and not any(map(self._excess_bytes, runs)) else None

    def _packed(self, layers: int, sizes: WorkerSizes) -> list[int]:
        """How many of the last `layers` each GPU takes, when they are filled from the last."""
        counts: list[int] = []
        for budget in reversed(self._budgets):
            counts.insert(0, self._most_layers(self._spec.layers - sum(counts), layers - sum(counts), budget, sizes))
        return counts

    def _most_layers(self, stop: int, most: int, budget: int, sizes: WorkerSizes) -> int:
        starts = range(stop - 1, stop - most - 1, -1)
        return _leading(starts, lambda start: self._gpu.of(range(start, stop), sizes).total_bytes <= budget)

    def _shared_out(self, layers: int) -> list[int]:
        """In proportion to --tensor-split, or else to the budgets."""
        if not self._budgets:
            return []
        sums = list(accumulate(self._config.tensor_split or [budget + 1.0 for budget in self._budgets], initial=0.0))
        return [stop - start for start, stop in pairwise(round(layers * (each / sums[-1])) for each in sums)]

    def _runs(self, counts: list[int], sizes: WorkerSizes) -> tuple[DeviceLayers, ...]:
        bounds = accumulate([self._spec.layers - sum(counts), *counts], initial=0)
        return tuple(
            DeviceLayers(
                gpu, range(start, stop), (self._cpu if gpu is None else self._gpu).of(range(start, stop), sizes)
            )
            for gpu, (start, stop) in zip([None, *range(len(counts))], pairwise(bounds), strict=True)
            if start < stop
        )

    def _excess_bytes(self, run: DeviceLayers) -> int:
        return 0 if run.gpu is None else max(0, run.footprint.total_bytes - self._budgets[run.gpu])

    def _problem(self, runs: tuple[DeviceLayers, ...], sizes: WorkerSizes) -> str:
        ram_bytes = self._config.total_ram_bytes
        for run in runs:
            if run.gpu is not None and self._excess_bytes(run):
                return (
                    f"the {len(run.layers)} layers that -ngl puts on GPU {run.gpu} need "
                    f"{show_bytes(run.footprint.total_bytes)} with a pool of {sizes.pool_tokens:,} tokens, and "
                    f"{show_bytes(self._budgets[run.gpu])} are free beyond the reserve: use -ngl auto, or lower "
                    "--ctx-size or --gpu-reserve"
                )
            if run.gpu is None and ram_bytes is not None and run.footprint.weight_bytes > ram_bytes:
                return (
                    f"the weights on the CPU need {show_bytes(run.footprint.weight_bytes)} of RAM, and there are "
                    f"{show_bytes(ram_bytes)} for each worker: use a smaller file, or fewer workers. "
                    "A checkpoint is quantised only if its name ends in a type, such as :Q8_0"
                )
            if run.gpu is None and ram_bytes is not None and run.footprint.pool_bytes > ram_bytes:
                return (
                    f"a KV pool of {sizes.pool_tokens:,} tokens needs {show_bytes(run.footprint.pool_bytes)} of RAM, "
                    f"and there are {show_bytes(ram_bytes)} for each worker: lower --ctx-size"
                )
        return ""

    def _sizes(self, pool_tokens: int, pace: BatchDefaults) -> WorkerSizes:
        return sizes_for(self._config, self._spec, pool_tokens, pace)


def _leading(candidates: range, fits: Callable[[int], bool]) -> int:
    """How many candidates fit, given that all which do come first."""
    return bisect_left(candidates, True, key=lambda each: not fits(each))
