"""The memory planner's decisions as JSON, for `treadle plan` and the console."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.inventory import stage_device
from treadle.daemon.placement.policy import MachineLayout, place_workers
from treadle.daemon.settings.serve import ServeSettings, placement_request, read_spec, worker_config
from treadle.daemon.system.machine import Machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.memory.gpu_placement import DeviceLayers
from treadle.workers.memory.planner import MemoryPlan, plan_memory
from treadle.workers.memory.stage_planner import PipelinePlan, PipelinePlanner, StageDevice
from treadle.workers.protocol.errors import TreadleError

THIS_MACHINE = "this machine"
JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed


def plan_report(
    file: ModelFile,
    settings: ServeSettings,
    machine: Machine,
    free_bytes: Sequence[int],
    notes: Sequence[str] = (),
    *,
    with_advice: bool = True,
    has_unified_memory: bool = False,
    stage_devices: Sequence[StageDevice] = (),
) -> dict[str, Any]:
    """The plan for the first worker, with `free_bytes` free on each of its GPUs. The notes follow its reasons.

    A pipeline's stages go on some of `stage_devices`, or with none, on this machine's GPUs or shares of its cores.
    Raises `TreadleError` if the settings contradict each other or the model.
    """
    spec = read_spec(settings, file)
    uses_gpus = bool(free_bytes) and settings.gpu_layers != 0
    request = replace(placement_request(settings, file, spec), uses_gpus=uses_gpus)
    if settings.stage_count > 1:
        request = replace(request, workers=(settings.workers or 1) * settings.stage_count)
    layout = place_workers(machine, request)
    config = layout.placements[0].applied_to(worker_config(settings, str(file.path), gpus=len(free_bytes)))
    config = replace(config, has_unified_memory=has_unified_memory)
    stage_nodes: list[str] = []
    if settings.stage_count > 1:
        devices = stage_devices or _own_devices(config, settings.stage_count, free_bytes if uses_gpus else ())
        planner = PipelinePlanner(config, spec)
        devices = [devices[index] for index in planner.choose(devices, settings.stage_count, settings.stage_shares)]
        memory_plan = _as_memory_plan(planner.plan(devices, settings.stage_shares), settings)
        stage_nodes = [device.node for device in devices]
        free_bytes = [device.free_bytes for device in devices]
        layout = MachineLayout((), ())
    else:
        memory_plan = plan_memory(config, spec, free_bytes, with_advice=with_advice)
    sizes = memory_plan.sizes
    reasons = [*memory_plan.reasons, *(f"{warning}." for warning in memory_plan.warnings), *describe_layout(layout)]
    if spec.conversion_notice:
        reasons.append(spec.conversion_notice)
    problem = memory_plan.problem
    if not problem and config.needs_gpu and not memory_plan.gpu_layers:
        problem = "--device cuda needs a GPU with room for a layer: use --device auto"
    return {
        "version": JSON_VERSION,
        "fits": not problem,
        "problem": problem or None,
        "gpu_layers": memory_plan.gpu_layers,
        "total_layers": memory_plan.runs[-1].layers.stop,
        "cpu_expert_layers": memory_plan.cpu_expert_layers,
        "gpu_bytes": memory_plan.gpu_bytes,
        "parts": {
            "weight_bytes": sum(run.footprint.weight_bytes for run in memory_plan.gpu_runs),
            "pool_bytes": sum(run.footprint.pool_bytes for run in memory_plan.gpu_runs),
            "compute_bytes": sum(run.footprint.compute_bytes for run in memory_plan.gpu_runs),
        },
        "reserve_bytes": config.gpu_reserve_bytes,
        "slots": sizes.slots,
        "pool_tokens": sizes.pool_tokens,
        "request_tokens": sizes.request_tokens,
        "full_requests": min(sizes.slots, sizes.pool_tokens // max(1, sizes.request_tokens)),  # that fit at once
        "batch_tokens": sizes.batch_tokens,
        "busy_tokens": sizes.busy_tokens,
        "cache_type_k": sizes.key_type,
        "cache_type_v": sizes.value_type,
        "state_checkpoints": memory_plan.checkpoints,
        "checkpoint_bytes": memory_plan.checkpoint_bytes,
        "adapter_bytes": sizes.adapter_bytes,
        "pipeline_parallel_size": settings.stage_count,
        "placement": [
            {
                "device": "cpu" if run.gpu is None else "cuda",
                "gpu": run.gpu,
                "node": stage_nodes[index] if stage_nodes else None,
                "free_bytes": free_bytes[index] if stage_nodes else None if run.gpu is None else free_bytes[run.gpu],
                "first_layer": run.layers.start,
                "layers": len(run.layers),
                "bytes": run.footprint.total_bytes,
                "parts": {
                    "weight_bytes": run.footprint.weight_bytes,
                    "pool_bytes": run.footprint.pool_bytes,
                    "compute_bytes": run.footprint.compute_bytes,
                },
            }
            for index, run in enumerate(memory_plan.runs)
        ],
        "workers": [
            {
                "threads": placement.threads,
                "cpus": list(placement.pinning.cpus) or None,
                "memory_policy": placement.pinning.memory_policy,
                "memory_nodes": list(placement.pinning.memory_nodes),
            }
            for placement in layout.placements
        ],
        "reasons": [*reasons, *notes],
    }


def _own_devices(config: WorkerConfig, stage_count: int, gpu_free_bytes: Sequence[int]) -> list[StageDevice]:
    """A device of this machine for each stage. `config` has one stage's share of its cores and RAM."""
    if not gpu_free_bytes:
        return [stage_device(THIS_MACHINE, replace(config, gpus=0))] * stage_count
    if len(gpu_free_bytes) < stage_count:
        raise TreadleError(f"--pipeline-parallel-size {stage_count} needs a GPU for each stage")
    return [StageDevice(THIS_MACHINE, size_bytes, is_gpu=True) for size_bytes in gpu_free_bytes[:stage_count]]


def _as_memory_plan(plan: PipelinePlan, settings: ServeSettings) -> MemoryPlan:
    """A pipeline's plan with a run for each stage. A stage's GPU has the stage's own index."""
    runs = tuple(
        DeviceLayers(index if stage.device.is_gpu else None, stage.layers, stage.footprint)
        for index, stage in enumerate(plan.stages)
    )
    split = "--tensor-split" if settings.stage_shares else "each stage's speed, as far as its memory allows"
    reasons = [f"Layers are split by {split}. The first stage also has the output matrix, and samples."]
    if not settings.pool_tokens:
        reasons.append("All stages have the same pool, so the one with the least room sets its size.")
    return MemoryPlan(plan.sizes, runs, tuple(reasons), plan.problem)
