"""Plans a worker's memory: the layers on each device, the size of the KV pool, and the size of a step.

It is a pure function of the flags, the model's header and the memory that is free. Layers are placed first, beside
the smallest useful pool. Windows and recurrent state then take a share of the memory that the layers leave, and the
pool grows into the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.advice import advise
from treadle.workers.memory.batch_defaults import (
    BASE_THREADS,
    CPU_BATCH_DEFAULTS,
    ENCODER_SLOTS,
    ENCODER_STEP_FACTOR,
    GPU_BATCH_DEFAULTS,
    BatchDefaults,
    cpu_batch_defaults,
)
from treadle.workers.memory.footprint import FootprintCalculator
from treadle.workers.memory.gpu_placement import DeviceLayers, LayerPlacer, count_fitting
from treadle.workers.memory.size_text import format_size, round_up_size
from treadle.workers.memory.stage_split import fill_in_order, most_stages
from treadle.workers.memory.state_sizes import (
    min_stateful_slots,
    state_checkpoints,
    state_slots,
    window_checkpoints,
    window_pool_tokens,
)
from treadle.workers.memory.unused_flags import unused_flag_warnings
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

# The bounds of a pool that no flag sets.
MIN_CPU_POOL_TOKENS = 1024
MIN_GPU_POOL_TOKENS = 4096  # Layers move to the CPU before the pool gets smaller than this.
MAX_POOL_TOKENS = 1 << 22  # A small model would fill a large GPU with more pages than are worth listing.

# Shares of the RAM that the weights leave free.
POOL_RAM_SHARE = 0.25  # for a pool that no flag sets. The prefix cache fills any pool in the end
STATE_SHARE = 0.25  # for windows and recurrent state, if no flag sets the slots. It applies to a GPU's memory too
COMPUTE_RAM_SHARE = 0.05  # the most that the larger steps of many threads may take

AMPLE_CONTEXT_TOKENS = 16384
# More threads add slots only while each slot has this much of the pool. Any more slots would preempt one another.
MIN_POOL_TOKENS_PER_SLOT = 1024
MAX_PROPOSED_STAGES = 16
PROCESS_BYTES = 256 << 20  # an allowance for a worker's Python, Ray and tokenizer


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """Where a worker's layers go, and the sizes that it loads them with."""

    sizes: WorkerSizes
    runs: tuple[DeviceLayers, ...]  # in the order of their layers: the CPU's, then each GPU's
    reasons: tuple[str, ...]  # sentences for the user
    problem: str  # why the plan does not fit, and what to change; empty if it fits
    checkpoints: int = 0  # recurrent states, or windows, that are kept beyond those of running requests
    checkpoint_bytes: int = 0  # their part of the runs' `pool_bytes`
    warnings: tuple[str, ...] = ()  # of flags that have no effect

    @property
    def gpu_runs(self) -> list[DeviceLayers]:
        return [run for run in self.runs if run.gpu is not None]

    @property
    def gpu_layers(self) -> int:
        return sum(len(run.layers) for run in self.gpu_runs)

    @property
    def cpu_expert_layers(self) -> list[int]:
        """The layers that are on a GPU, except for their experts."""
        return [layer for run in self.runs for layer in run.cpu_expert_layers]

    @property
    def gpu_bytes(self) -> int:
        return sum(run.footprint.total_bytes for run in self.gpu_runs)


def plan_memory(
    config: WorkerConfig,
    spec: ModelSpec,
    free_bytes: Sequence[int],
    *,
    with_advice: bool = True,
) -> MemoryPlan:
    """Plan a worker's memory, given the bytes that are free now on each of its GPUs.

    Raises TreadleError for flags that disagree. What does not fit is the plan's `problem` instead. The advice that
    ends a problem takes some twenty more plans to find.
    """
    check_context_flags(config, spec)
    if config.tensor_split and free_bytes and len(config.tensor_split) != len(free_bytes):
        raise TreadleError(f"--tensor-split has {len(config.tensor_split)} shares for {len(free_bytes)} GPUs")
    calculators = FootprintCalculator(spec, on_gpu=False), FootprintCalculator(spec, on_gpu=True)
    plan = _MemoryPlanner(config, spec, calculators, free_bytes).plan()
    if not plan.problem or not with_advice:
        return plan

    def fits(other_config: WorkerConfig) -> bool:
        other_plan = _MemoryPlanner(other_config, spec, calculators, free_bytes).plan()
        return not other_plan.problem and (other_plan.gpu_layers > 0 or not config.needs_gpu)

    advice = advise(config, spec, plan.sizes.pool_tokens, fits)
    if spec.draft:
        advice += f". --no-speculation leaves out {spec.draft_description}"
    if spec.vision:
        advice += ". The projector takes memory too, which a lower --image-max-tokens may save"
    if stages := _stages_that_would_fit(config, spec, calculators[0], plan):
        if free_bytes or config.gpu_layers or config.cpu_experts.layers(spec):  # The count is of CPU nodes.
            advice += ". Pipeline stages can spread the model over several GPUs or nodes: see --pipeline-parallel-size"
        else:
            advice += f". --pipeline-parallel-size {stages} spreads the model over {stages} nodes like this one"
    return replace(plan, problem=f"{plan.problem}: {advice}")


def _stages_that_would_fit(config: WorkerConfig, spec: ModelSpec, on_cpu: FootprintCalculator, plan: MemoryPlan) -> int:
    """Return how many machines with this one's RAM a model needs that is too large for it, or else 0."""
    is_short_of_ram = config.total_ram_bytes is not None and any(
        run.gpu is None and run.footprint.total_bytes > config.total_ram_bytes for run in plan.runs
    )
    if not is_short_of_ram:
        return 0

    def fits(_stage: int, layers: range) -> bool:
        return on_cpu.stage_footprint(layers, plan.sizes).total_bytes + PROCESS_BYTES <= config.free_ram_bytes

    stage_counts = range(2, min(MAX_PROPOSED_STAGES, most_stages(spec)) + 1)
    return next((count for count in stage_counts if fill_in_order(spec, count, fits)), 0)


def useful_ram_bytes(config: WorkerConfig, spec: ModelSpec) -> int:
    """Return the free RAM with which a worker on the CPU gets the pool that the flags ask for, or an ample context."""
    sizes = sizes_for(config, spec, _ample_pool_tokens(config, spec), CPU_BATCH_DEFAULTS, min_stateful_slots(spec))
    footprint = FootprintCalculator(spec, on_gpu=False).footprint(range(spec.num_layers), sizes)
    is_set_by_flag = config.pool_tokens or config.request_tokens
    pool_room_bytes = footprint.pool_bytes if is_set_by_flag else int(footprint.pool_bytes / POOL_RAM_SHARE)
    return footprint.weight_bytes + footprint.compute_bytes + pool_room_bytes + PROCESS_BYTES


def _ample_pool_tokens(config: WorkerConfig, spec: ModelSpec) -> int:
    """Return the pool that the flags ask for, or else one that holds an ample context."""
    return config.pool_tokens or config.request_tokens or min(spec.context_tokens, AMPLE_CONTEXT_TOKENS)


def check_context_flags(config: WorkerConfig, spec: ModelSpec) -> None:
    """Raise TreadleError if --request-ctx is more than the model or the pool allows, or if it cannot shift."""
    if config.context_shift and spec.is_recurrent:
        raise TreadleError(
            f"--context-shift cannot be used with {spec.architecture}: its recurrent layers cannot forget tokens"
        )
    tokens = config.request_tokens
    if tokens > spec.context_tokens:
        raise TreadleError(f"--request-ctx {tokens} is more than the limit of {spec.context_tokens}")
    if config.pool_tokens > 0 and tokens > config.pool_tokens:
        raise TreadleError(f"--request-ctx {tokens} is more than the pool of --ctx-size {config.pool_tokens}")


def sizes_for(
    config: WorkerConfig, spec: ModelSpec, pool_tokens: int, defaults: BatchDefaults, max_stateful_slots: int = 0
) -> WorkerSizes:
    """Return a worker's sizes with this pool. `defaults` fill in what the flags leave open.

    Unless a flag sets the slots, windows and recurrent state are sized for no more than `max_stateful_slots`. Every
    request needs a whole state, so that limits a recurrent model's slots. Short requests can share a window's room.
    """
    if spec.is_encoder:
        return _encoder_sizes(config, spec, defaults)
    rounded_pool_tokens = pages_for(pool_tokens) * PAGE_TOKENS
    batch_tokens = min(config.batch_tokens or defaults.batch_tokens, rounded_pool_tokens)
    stateful_slots = config.slots or min(defaults.slots, max_stateful_slots or defaults.slots)
    return WorkerSizes(
        slots=stateful_slots if spec.is_recurrent else config.slots or defaults.slots,
        pool_tokens=rounded_pool_tokens,
        request_tokens=min(config.request_tokens or spec.context_tokens, pool_tokens),
        batch_tokens=batch_tokens,
        busy_tokens=min(batch_tokens, defaults.busy_tokens),
        key_type=config.key_type,
        value_type=config.value_type,
        context_shift=config.context_shift,
        adapter_bytes=config.adapter_bytes,
        speculation=config.speculation,
        drafts=config.drafts,
        has_long_rope=config.uses_long_rope(spec),
        window_pool_tokens=window_pool_tokens(config, spec, stateful_slots, batch_tokens, rounded_pool_tokens),
        state_slots=state_slots(config, stateful_slots),
    )


def _encoder_sizes(config: WorkerConfig, spec: ModelSpec, defaults: BatchDefaults) -> WorkerSizes:
    """An encoder has no KV cache. Its pool takes no memory, and only bounds an input's length."""
    request_tokens = min(config.request_tokens or spec.context_tokens, config.pool_tokens or spec.context_tokens)
    batch_tokens = config.batch_tokens or ENCODER_STEP_FACTOR * defaults.batch_tokens
    return WorkerSizes(
        slots=config.slots or ENCODER_SLOTS,
        pool_tokens=pages_for(request_tokens) * PAGE_TOKENS,
        request_tokens=request_tokens,
        batch_tokens=batch_tokens,
        busy_tokens=batch_tokens,
        key_type=config.key_type,
        value_type=config.value_type,
        speculation=False,
    )


class _Decision(NamedTuple):
    """A number that the planner has chosen, and the sentence that tells the user why."""

    value: int
    reason: str


class _MemoryPlanner:
    """The steps of one call of `plan_memory`."""

    def __init__(
        self,
        config: WorkerConfig,
        spec: ModelSpec,
        calculators: tuple[FootprintCalculator, FootprintCalculator],
        free_bytes: Sequence[int],
    ) -> None:
        self._config = config
        self._spec = spec
        budget_bytes = [max(0, free - config.gpu_reserve_bytes) for free in free_bytes]
        self._placer = LayerPlacer(spec, *calculators, budget_bytes, config.tensor_split)
        useful_tokens = config.request_tokens or min(spec.context_tokens, MIN_GPU_POOL_TOKENS)
        self._min_pool_tokens = config.pool_tokens or useful_tokens
        self._max_stateful_slots = min_stateful_slots(spec)  # It grows once the layers are placed.

    def plan(self) -> MemoryPlan:
        spec = self._spec
        self._placer = replace(self._placer, cpu_experts=self._choose_cpu_experts())
        gpu_layers, layers_reason = self._choose_gpu_layers()
        is_all_on_gpus = gpu_layers == spec.num_layers and not self._placer.cpu_experts
        uses_gpu_defaults = is_all_on_gpus and self._has_room_for_gpu_defaults()
        defaults = GPU_BATCH_DEFAULTS if uses_gpu_defaults else CPU_BATCH_DEFAULTS
        self._grow_stateful_slots(gpu_layers, defaults)
        pool_tokens, pool_reason = self._choose_pool_tokens(gpu_layers, defaults)
        # Threads enlarge the step only now, and only with no layer on a GPU. If they could move a layer or change a
        # request's context, they could change a seeded result.
        if not gpu_layers:
            defaults = self._affordable_cpu_defaults(pool_tokens)
        sizes = self._sizes(pool_tokens, defaults)
        runs = self._placer.place(gpu_layers, sizes)

        reasons = [layers_reason, self._experts_reason(runs), pool_reason]
        if sizes.request_tokens < (self._config.request_tokens or spec.context_tokens):
            reasons.append(f"The pool is smaller than the model's context of {spec.context_tokens:,}.")
        stateful_slots = self._config.slots or min(defaults.slots, self._max_stateful_slots)
        if spec.needs_checkpoints and stateful_slots < (self._config.slots or defaults.slots):
            kind = "Recurrent states" if spec.is_recurrent else "Windows"
            reasons.append(f"{kind} are sized for {stateful_slots} at once, to save memory. -np sets that number.")
        if spec.draft:
            reasons.append(f"The last layer's device also holds {spec.draft_description}, and its KV cache.")
        if spec.rope.note:
            reasons.append(f"RoPE: {spec.rope.note}.")
        if gpu_layers and not uses_gpu_defaults:
            cause = "a GPU's larger ones would not fit" if is_all_on_gpus else "the CPU sets the pace"
            reasons.append(f"Slots and steps have the CPU's defaults, since {cause}.")
        warnings = tuple(unused_flag_warnings(self._config, spec))
        plan = MemoryPlan(sizes, runs, tuple(filter(None, reasons)), self._problem(runs, sizes), warnings=warnings)
        return self._with_checkpoints(plan, stateful_slots) if spec.needs_checkpoints else plan

    def _choose_cpu_experts(self) -> frozenset[int]:
        """Choose the layers whose experts stay on the CPU: the fewest first ones that let the GPUs' layers fit."""
        if not self._placer.budget_bytes:
            return frozenset()
        if (from_flags := self._config.cpu_experts.layers(self._spec)) is not None:
            return from_flags
        expert_layers = self._spec.expert_layers
        gpu_layers = self._wanted_gpu_layers()
        if not expert_layers or self._placer.fits(gpu_layers, self._sizes(self._min_pool_tokens, CPU_BATCH_DEFAULTS)):
            return frozenset()
        # Once experts must move, a few more cost little speed, and make room for a context that an agent can use.
        sizes = self._sizes(_ample_pool_tokens(self._config, self._spec), CPU_BATCH_DEFAULTS)

        def is_too_few(count: int) -> bool:
            return not replace(self._placer, cpu_experts=frozenset(expert_layers[:count])).fits(gpu_layers, sizes)

        return frozenset(expert_layers[: count_fitting(range(len(expert_layers)), is_too_few)])

    def _wanted_gpu_layers(self) -> int:
        """Return all the layers, or those of -ngl together with any whose caches they read."""
        total = self._spec.num_layers
        start = 0 if self._config.gpu_layers is None else max(0, total - self._config.gpu_layers)
        return total - max(point for point in self._spec.split_points if point <= start)

    def _choose_gpu_layers(self) -> _Decision:
        total = self._spec.num_layers
        if not self._placer.budget_bytes:
            return _Decision(0, "There is no GPU to plan for, so every layer is on the CPU.")
        if self._config.gpu_layers is not None:
            gpu_layers = self._wanted_gpu_layers()
            reason = f"-ngl puts {gpu_layers} of the {total} layers in GPU memory"
            if gpu_layers > self._config.gpu_layers:
                reason += ", since layers that share a KV cache stay together"
            return _Decision(gpu_layers, f"{reason}.")
        # These sizes do not depend on the budget, so a larger budget never gets fewer layers.
        sizes = self._sizes(self._min_pool_tokens, CPU_BATCH_DEFAULTS)
        gpu_layers = self._placer.max_gpu_layers(sizes)
        beside = "" if self._spec.is_encoder else f", beside a pool of {sizes.pool_tokens:,} tokens,"
        reason = (
            f"{gpu_layers} of the {total} layers fit{beside} in the "
            f"{format_size(sum(self._placer.budget_bytes))} of GPU memory that is free beyond the reserve."
        )
        if gpu_layers < total or self._placer.cpu_experts:
            whole_model = self._placer.on_gpu.footprint(range(total), sizes)
            needed_bytes = round_up_size(whole_model.total_bytes + self._config.gpu_reserve_bytes)
            what = "All, with their experts," if self._placer.cpu_experts else "All"
            reason += f" {what} would fit on one GPU with {format_size(needed_bytes)} free."
        return _Decision(gpu_layers, reason)

    def _experts_reason(self, runs: tuple[DeviceLayers, ...]) -> str:
        count = sum(len(run.cpu_expert_layers) for run in runs)
        cause = "to make room" if self._config.cpu_experts.layers(self._spec) is None else "as the flags ask"
        return f"The experts of {count} of those layers are on the CPU, {cause}." if count else ""

    def _grow_stateful_slots(self, gpu_layers: int, defaults: BatchDefaults) -> None:
        """Double the slots that windows and recurrent state are sized for, while each device can afford them."""
        if self._config.slots or not self._spec.needs_checkpoints:
            return
        most_slots = defaults.slots if gpu_layers else GPU_BATCH_DEFAULTS.slots  # which threads may yet reach

        def can_afford(slots: int) -> bool:
            size = partial(sizes_for, self._config, self._spec, defaults=defaults._replace(slots=slots))
            if not self._placer.fits(gpu_layers, size(self._min_pool_tokens)):
                return False
            for run in self._placer.place(gpu_layers, size(self._config.pool_tokens or MAX_POOL_TOKENS)):
                room_bytes = self._config.free_ram_bytes if run.gpu is None else self._placer.budget_bytes[run.gpu]
                if run.footprint.state_bytes > STATE_SHARE * max(0, room_bytes - run.footprint.weight_bytes):
                    return False
            return True

        while 2 * self._max_stateful_slots <= most_slots and can_afford(2 * self._max_stateful_slots):
            self._max_stateful_slots *= 2

    def _with_checkpoints(self, plan: MemoryPlan, stateful_slots: int) -> MemoryPlan:
        """Return the plan with its checkpoints counted. Their bytes are what a plan with none would save."""
        config = replace(self._config, state_checkpoints=0)
        sizes = plan.sizes
        window_tokens = window_pool_tokens(config, self._spec, stateful_slots, sizes.batch_tokens, sizes.pool_tokens)
        bare_sizes = replace(sizes, window_pool_tokens=window_tokens, state_slots=state_slots(config, stateful_slots))
        bare_bytes = sum(run.footprint.state_bytes for run in self._placer.place(plan.gpu_layers, bare_sizes))
        count = state_checkpoints if self._spec.is_recurrent else window_checkpoints
        return replace(
            plan,
            checkpoints=count(self._config, stateful_slots),
            checkpoint_bytes=sum(run.footprint.state_bytes for run in plan.runs) - bare_bytes,
        )

    def _has_room_for_gpu_defaults(self) -> bool:
        """Return whether a GPU's larger steps fit beside every layer, without taking from a context that is scarce."""
        all_layers = self._spec.num_layers
        pool_with_small_steps = self._choose_pool_tokens(all_layers, CPU_BATCH_DEFAULTS).value
        context_tokens = self._sizes(pool_with_small_steps, CPU_BATCH_DEFAULTS).request_tokens
        kept_pool_tokens = max(self._min_pool_tokens, min(context_tokens, AMPLE_CONTEXT_TOKENS))
        return self._placer.fits(all_layers, self._sizes(kept_pool_tokens, GPU_BATCH_DEFAULTS))

    def _choose_pool_tokens(self, gpu_layers: int, defaults: BatchDefaults) -> _Decision:
        """Choose the largest pool that both the RAM and the GPUs allow, unless a flag sets it."""
        if self._spec.is_encoder:
            return _Decision(self._min_pool_tokens, "An encoder takes each input whole, and has no KV cache.")
        if self._config.pool_tokens:
            return _Decision(self._config.pool_tokens, "-c sets the pool.")
        if gpu_layers < self._spec.num_layers:
            limit = self._pool_tokens_in_ram(gpu_layers)
        else:
            limit = _Decision(MAX_POOL_TOKENS, "The pool is as large as it gets without -c.")
        if self._config.max_pool_tokens:
            shared_tokens = max(self._config.max_pool_tokens, self._min_pool_tokens)
            limit = min(limit, _Decision(shared_tokens, "The pool leaves room for other models. -c sets its size."))
        if not gpu_layers:
            return limit
        if self._config.has_unified_memory:
            limit = min(limit, self._pool_tokens_in_unified_memory(defaults))

        def fits(pages: int) -> bool:
            return self._placer.fits(gpu_layers, self._sizes(pages * PAGE_TOKENS, defaults))

        page_counts = range(pages_for(self._min_pool_tokens), pages_for(limit.value) + 1)
        fitting = count_fitting(page_counts, fits)
        if not fitting:
            return _Decision(self._min_pool_tokens, "The pool is as small as it gets without -c.")
        reason = "The pool takes the GPU memory that remains." if fitting < len(page_counts) else limit.reason
        return _Decision(page_counts[fitting - 1] * PAGE_TOKENS, reason)

    def _pool_tokens_in_unified_memory(self, defaults: BatchDefaults) -> _Decision:
        """Limit a GPU's pool as the CPU's is limited, since the rest of the machine needs the same memory."""
        free_bytes = max(self._config.free_ram_bytes, sum(self._placer.budget_bytes))  # A cgroup limits only the first.

        def is_affordable(pages: int) -> bool:
            sizes = self._sizes(pages * PAGE_TOKENS, defaults)
            footprint = self._placer.on_gpu.footprint(range(self._spec.num_layers), sizes)
            pages_bytes = footprint.pool_bytes - footprint.state_bytes
            growing_bytes = pages_bytes or footprint.pool_bytes  # the windows, if no layer has full attention
            return growing_bytes <= POOL_RAM_SHARE * (free_bytes - footprint.weight_bytes)

        pages = count_fitting(range(1, pages_for(MAX_POOL_TOKENS) + 1), is_affordable)
        reason = f"The GPU shares the RAM, so the pool is held to {POOL_RAM_SHARE:.0%} of what the weights leave free."
        return _Decision(pages * PAGE_TOKENS, reason)

    def _pool_tokens_in_ram(self, gpu_layers: int) -> _Decision:
        config = self._config
        min_tokens = max(config.request_tokens, MIN_CPU_POOL_TOKENS)
        one_page_sizes = self._sizes(PAGE_TOKENS, CPU_BATCH_DEFAULTS)
        one_page = self._placer.cpu_footprint(gpu_layers, one_page_sizes)
        budget_bytes = (config.free_ram_bytes - one_page.weight_bytes) * POOL_RAM_SHARE

        def is_affordable(pages: int) -> bool:
            footprint = self._placer.cpu_footprint(gpu_layers, self._sizes(pages * PAGE_TOKENS, CPU_BATCH_DEFAULTS))
            window_bytes = footprint.state_bytes - one_page.state_bytes  # They grow with the pool, up to a point.
            return max(footprint.pool_bytes - footprint.state_bytes, window_bytes) <= budget_bytes

        slots = one_page_sizes.slots  # The slots that threads add share the pool, and do not enlarge it.
        full_tokens = slots * (config.request_tokens or self._spec.context_tokens)
        affordable_tokens = count_fitting(range(1, pages_for(full_tokens) + 1), is_affordable) * PAGE_TOKENS
        if full_tokens <= max(affordable_tokens, min_tokens):
            which_slots = "every slot" if config.slots else f"each of {slots} slots"
            return _Decision(full_tokens, f"The pool holds a full context for {which_slots}.")
        if affordable_tokens < min_tokens:
            return _Decision(min_tokens, "Little RAM is free, so the pool is as small as it gets without -c.")
        reason = f"The pool is held to {POOL_RAM_SHARE:.0%} of the RAM that the weights leave free."
        return _Decision(affordable_tokens, reason)

    def _affordable_cpu_defaults(self, pool_tokens: int) -> BatchDefaults:
        """Return the defaults for the worker's threads, or for fewer if those would take too much of the RAM."""
        max_slots = max(CPU_BATCH_DEFAULTS.slots, pool_tokens // MIN_POOL_TOKENS_PER_SLOT)
        threads = self._config.threads
        while threads > BASE_THREADS:
            defaults = cpu_batch_defaults(threads, self._spec)
            defaults = defaults._replace(slots=min(defaults.slots, max_slots))
            footprint = self._placer.on_cpu.footprint(range(self._spec.num_layers), self._sizes(pool_tokens, defaults))
            if footprint.compute_bytes <= COMPUTE_RAM_SHARE * (self._config.free_ram_bytes - footprint.weight_bytes):
                return defaults
            threads //= 2
        return CPU_BATCH_DEFAULTS

    def _problem(self, runs: tuple[DeviceLayers, ...], sizes: WorkerSizes) -> str:
        """Explain the first run of layers that does not fit its device. Return "" if all fit."""
        for run in runs:
            if run.gpu is None:
                if problem := self._ram_problem(run, sizes):
                    return problem
            elif self._placer.is_over_budget(run):
                return (
                    f"the {len(run.layers)} layers that -ngl puts on GPU {run.gpu} need "
                    f"{format_size(run.footprint.total_bytes)} with a pool of {sizes.pool_tokens:,} tokens, and "
                    f"{format_size(self._placer.budget_bytes[run.gpu])} are free beyond the reserve"
                )
        return self._unified_memory_problem(runs) if self._config.has_unified_memory else ""

    def _unified_memory_problem(self, runs: tuple[DeviceLayers, ...]) -> str:
        needed_bytes = sum(run.footprint.total_bytes for run in runs)
        if self._config.total_ram_bytes is None:
            return ""
        memory_bytes = max(self._config.total_ram_bytes, sum(self._placer.budget_bytes))
        if needed_bytes <= memory_bytes:
            return ""
        return f"the model needs {format_size(needed_bytes)}, and the GPU and the CPU share {format_size(memory_bytes)}"

    def _ram_problem(self, run: DeviceLayers, sizes: WorkerSizes) -> str:
        ram_bytes = self._config.total_ram_bytes
        if ram_bytes is None:
            return ""
        if run.footprint.weight_bytes > ram_bytes:
            return (
                f"the weights on the CPU need {format_size(run.footprint.weight_bytes)} of RAM, and there are "
                f"{format_size(ram_bytes)} for each worker"
            )
        if run.footprint.total_bytes > ram_bytes:
            other_bytes = run.footprint.total_bytes - run.footprint.pool_bytes
            return (
                f"a KV pool of {sizes.pool_tokens:,} tokens needs {format_size(run.footprint.pool_bytes)} of RAM, "
                f"beside {format_size(other_bytes)} for the weights and buffers, "
                f"and there are {format_size(ram_bytes)} for each worker"
            )
        return ""

    def _sizes(self, pool_tokens: int, defaults: BatchDefaults) -> WorkerSizes:
        return sizes_for(self._config, self._spec, pool_tokens, defaults, self._max_stateful_slots)
