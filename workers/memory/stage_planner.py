"""Plans a worker that is a pipeline: each stage's layers, and the sizes that all of them share.

Like planner.py, it is a pure function. Layers are split first, beside a small pool. Windows and recurrent state then
take a share of what the layers leave, and the pool grows until some stage has no more room for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.batch_defaults import (
    CPU_BATCH_DEFAULTS,
    GPU_BATCH_DEFAULTS,
    BatchDefaults,
    cpu_batch_defaults,
)
from treadle.workers.memory.footprint import Footprint, FootprintCalculator
from treadle.workers.memory.gpu_placement import count_fitting
from treadle.workers.memory.planner import (
    MAX_POOL_TOKENS,
    MIN_CPU_POOL_TOKENS,
    MIN_GPU_POOL_TOKENS,
    POOL_RAM_SHARE,
    PROCESS_BYTES,
    STATE_SHARE,
    check_context_flags,
    sizes_for,
)
from treadle.workers.memory.size_text import format_size
from treadle.workers.memory.stage_split import most_stages, split_by_shares, split_by_speed
from treadle.workers.memory.state_sizes import min_stateful_slots
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

# Speeds that differ by less than this factor count as equal, so that like machines always get the same split.
SPEED_TOLERANCE = 1.25


@dataclass(frozen=True, slots=True)
class StageDevice:
    """What one stage could have of a node: a GPU, or cores and RAM."""

    node: str
    free_bytes: int
    speed: float = 1.0  # in any unit that all stages share
    is_gpu: bool = False
    threads: int = 1


class PlannedStage(NamedTuple):
    device: StageDevice
    layers: range
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class PipelinePlan:
    """Where a pipeline's layers go, and the sizes that every stage loads them with."""

    sizes: WorkerSizes
    stages: tuple[PlannedStage, ...]
    problem: str = ""  # why the plan does not fit, and what to change; empty if it fits


def check_stages(config: WorkerConfig, spec: ModelSpec, stage_count: int) -> None:
    """Raise TreadleError unless the model can be cut into this many stages, with these flags."""
    flag = f"--pipeline-parallel-size {stage_count}"
    if 0 < (config.gpu_layers or 0) < spec.num_layers or config.cpu_experts.layers(spec):
        raise TreadleError(
            f"{flag} puts each stage on one device: leave out -ngl and the flags that keep experts on the CPU"
        )
    if spec.is_encoder:
        raise TreadleError(f"{flag} cannot be used with {spec.architecture}, an encoder: use --workers for more speed")
    if stage_count > (most := most_stages(spec)):
        cause = "layers that share a KV cache stay together" if most < spec.num_layers else "each needs a layer"
        raise TreadleError(f"{flag} is too many: this model can have {most} stages, since {cause}")


class PipelinePlanner:
    """Plans one model with one set of flags, on any devices."""

    def __init__(self, config: WorkerConfig, spec: ModelSpec) -> None:
        check_context_flags(config, spec)
        self._config = config
        self._spec = spec
        self._calculators = {is_gpu: FootprintCalculator(spec, is_gpu) for is_gpu in (False, True)}

    def choose(self, devices: Sequence[StageDevice], stage_count: int, shares: Sequence[float] = ()) -> list[int]:
        """Return the indices of the devices to use, in order: the first if the model fits them, else the roomiest."""
        indices = list(range(len(devices)))
        if len(devices) > stage_count and self.plan(devices[:stage_count], shares).problem:
            indices.sort(key=lambda index: self._budget_bytes(devices[index]), reverse=True)
        return sorted(indices[:stage_count])

    def plan(self, devices: Sequence[StageDevice], shares: Sequence[float] = ()) -> PipelinePlan:
        """Give each device a stage, in order. `shares` of the layers take the place of the devices' speeds."""
        check_stages(self._config, self._spec, len(devices))
        for pool_tokens in self._smallest_pools():
            sizes = self._sizes(pool_tokens, CPU_BATCH_DEFAULTS, min_stateful_slots(self._spec))
            if runs := self._split(devices, shares, sizes):
                return self._grow(devices, runs, pool_tokens)
        runs = split_by_shares(self._spec, shares or [self._budget_bytes(device) + 1 for device in devices])
        plan = self._plan_with(devices, runs, sizes)
        return replace(plan, problem=self._problem(plan, shares))

    def has_room(self, device: StageDevice, layers: range, sizes: WorkerSizes) -> bool:
        return self._footprint(device, layers, sizes).total_bytes <= self._budget_bytes(device)

    def _smallest_pools(self) -> list[int]:
        """Return the pools that the layers are to leave room for, to be tried in turn."""
        if flag_tokens := self._config.pool_tokens or self._config.request_tokens:
            return [flag_tokens]
        return [min(self._spec.context_tokens, tokens) for tokens in (MIN_GPU_POOL_TOKENS, MIN_CPU_POOL_TOKENS)]

    def _split(self, devices: Sequence[StageDevice], shares: Sequence[float], sizes: WorkerSizes) -> list[range] | None:
        def fits(stage: int, layers: range) -> bool:
            return self.has_room(devices[stage], layers, sizes)

        if not shares:
            return split_by_speed(self._spec, _without_noise([device.speed for device in devices]), fits)
        runs = split_by_shares(self._spec, shares)
        return runs if all(fits(stage, layers) for stage, layers in enumerate(runs)) else None

    def _grow(self, devices: Sequence[StageDevice], runs: list[range], pool_tokens: int) -> PipelinePlan:
        """Enlarge the steps, then the windows and states, and then the pool, each as far as every stage allows."""
        config, spec = self._config, self._spec
        stateful_slots = min_stateful_slots(spec)

        def plan_with(pool_tokens: int, defaults: BatchDefaults, stateful_slots: int) -> PipelinePlan:
            return self._plan_with(devices, runs, self._sizes(pool_tokens, defaults, stateful_slots))

        cpu_threads = [device.threads for device in devices if not device.is_gpu]
        defaults = cpu_batch_defaults(min(cpu_threads), spec) if cpu_threads else GPU_BATCH_DEFAULTS
        if not self._fits(plan_with(pool_tokens, defaults, stateful_slots)):
            defaults = CPU_BATCH_DEFAULTS

        while spec.needs_checkpoints and 2 * stateful_slots <= defaults.slots:
            largest = plan_with(config.pool_tokens or MAX_POOL_TOKENS, defaults, 2 * stateful_slots)
            is_affordable = all(
                stage.footprint.state_bytes <= STATE_SHARE * _spare_bytes(stage) for stage in largest.stages
            )
            if not (is_affordable and self._fits(plan_with(pool_tokens, defaults, 2 * stateful_slots))):
                break
            stateful_slots *= 2

        def can_afford(pages: int) -> bool:
            plan = plan_with(pages * PAGE_TOKENS, defaults, stateful_slots)
            return self._fits(plan) and all(stage.device.is_gpu or _has_modest_pool(stage) for stage in plan.stages)

        full_tokens = (config.slots or defaults.slots) * (config.request_tokens or spec.context_tokens)
        most_tokens = config.pool_tokens or min(full_tokens, config.max_pool_tokens or MAX_POOL_TOKENS)
        page_counts = range(pages_for(pool_tokens) + 1, pages_for(most_tokens) + 1)
        if affordable := count_fitting(page_counts, can_afford):
            pool_tokens = page_counts[affordable - 1] * PAGE_TOKENS
        return plan_with(pool_tokens, defaults, stateful_slots)

    def _problem(self, plan: PipelinePlan, shares: Sequence[float]) -> str:
        stage = max(plan.stages, key=lambda stage: stage.footprint.total_bytes - self._budget_bytes(stage.device))
        advice = "change --tensor-split, " if shares else ""
        if len({(stage.device.node, stage.device.is_gpu) for stage in plan.stages}) == 1 and not stage.device.is_gpu:
            advice += "add nodes with --ray-address, since stages on one machine share its RAM"
        else:
            advice += "raise --pipeline-parallel-size and add a node"
        return (
            f"the model does not fit {len(plan.stages)} stages with a pool of {plan.sizes.pool_tokens:,} tokens. "
            f"{len(stage.layers)} layers need {format_size(stage.footprint.total_bytes)}, and {stage.device.node} has "
            f"{format_size(self._budget_bytes(stage.device))} for them: "
            f"{advice}, or use a smaller file or context"
        )

    def _fits(self, plan: PipelinePlan) -> bool:
        return all(stage.footprint.total_bytes <= self._budget_bytes(stage.device) for stage in plan.stages)

    def _plan_with(self, devices: Sequence[StageDevice], runs: list[range], sizes: WorkerSizes) -> PipelinePlan:
        pairs = zip(devices, runs, strict=True)
        stages = (PlannedStage(device, layers, self._footprint(device, layers, sizes)) for device, layers in pairs)
        return PipelinePlan(sizes, tuple(stages))

    def _footprint(self, device: StageDevice, layers: range, sizes: WorkerSizes) -> Footprint:
        return self._calculators[device.is_gpu].stage_footprint(layers, sizes)

    def _budget_bytes(self, device: StageDevice) -> int:
        return max(0, device.free_bytes - (self._config.gpu_reserve_bytes if device.is_gpu else PROCESS_BYTES))

    def _sizes(self, pool_tokens: int, defaults: BatchDefaults, stateful_slots: int) -> WorkerSizes:
        return sizes_for(self._config, self._spec, pool_tokens, defaults, stateful_slots)


def _spare_bytes(stage: PlannedStage) -> int:
    return stage.device.free_bytes - stage.footprint.weight_bytes


def _has_modest_pool(stage: PlannedStage) -> bool:
    """Whether a pool in RAM leaves the rest of the machine enough."""
    pages_bytes = stage.footprint.pool_bytes - stage.footprint.state_bytes
    return max(pages_bytes, stage.footprint.state_bytes) <= POOL_RAM_SHARE * _spare_bytes(stage)


def _without_noise(speeds: Sequence[float]) -> list[float]:
    """Give each speed that is within `SPEED_TOLERANCE` of a higher one that one's value."""
    levels: list[float] = []
    for speed in sorted(speeds, reverse=True):
        if not levels or speed * SPEED_TOLERANCE < levels[-1]:
            levels.append(speed)
    return [min(level for level in levels if level >= speed) for speed in speeds]
