"""The memory planner's decisions as JSON, for `treadle plan` and the console."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.policy import place_workers
from treadle.daemon.settings.serve import ServeSettings, placement_request, read_spec, worker_config
from treadle.daemon.system.machine import Machine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.memory.planner import plan_memory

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
) -> dict[str, Any]:
    """The plan for the first worker, with `free_bytes` free on each of its GPUs. The notes follow its reasons.

    Raises `TreadleError` if the settings contradict each other or the model.
    """
    spec = read_spec(settings, file)
    uses_gpus = bool(free_bytes) and settings.gpu_layers != 0
    layout = place_workers(machine, replace(placement_request(settings, file, spec), uses_gpus=uses_gpus))
    config = layout.placements[0].applied_to(worker_config(settings, str(file.path), gpus=len(free_bytes)))
    config = replace(config, has_unified_memory=has_unified_memory)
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
        "placement": [
            {
                "device": "cpu" if run.gpu is None else "cuda",
                "gpu": run.gpu,
                "free_bytes": None if run.gpu is None else free_bytes[run.gpu],
                "first_layer": run.layers.start,
                "layers": len(run.layers),
                "bytes": run.footprint.total_bytes,
                "parts": {
                    "weight_bytes": run.footprint.weight_bytes,
                    "pool_bytes": run.footprint.pool_bytes,
                    "compute_bytes": run.footprint.compute_bytes,
                },
            }
            for run in memory_plan.runs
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
