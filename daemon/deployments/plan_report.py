"""The result of `treadle plan --json`, from plain values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.policy import place_workers
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.daemon.system.machine import Machine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.memory.planner import plan
from treadle.workers.models.spec import ModelSpec

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed
_PARTS = ("weight_bytes", "pool_bytes", "compute_bytes")


def plan_report(
    file: ModelFile, options: ServeSettings, machine: Machine, free_bytes: Sequence[int], notes: Sequence[str] = ()
) -> dict[str, Any]:
    """For the first worker, with `free_bytes` free on each of its GPUs. Raises TreadleError if options disagree."""
    spec = ModelSpec.from_file(file, options.rope, options.request_tokens or 0)
    uses_gpus = bool(free_bytes) and options.gpu_layers != 0
    layout = place_workers(machine, replace(placement_request(options, file, spec), uses_gpus=uses_gpus))
    config = layout.placements[0].applied_to(worker_config(options, str(file.path), gpus=len(free_bytes)))
    chosen = plan(config, spec, file.tensors, free_bytes)
    sizes = chosen.sizes
    return {
        "version": JSON_VERSION,
        "fits": not chosen.problem,
        "problem": chosen.problem or None,
        "gpu_layers": chosen.gpu_layers,
        "total_layers": chosen.runs[-1].layers.stop,
        "gpu_bytes": chosen.gpu_bytes,
        "parts": {part: sum(getattr(run.footprint, part) for run in chosen.gpu_runs) for part in _PARTS},
        "reserve_bytes": config.gpu_reserve_bytes,
        "slots": sizes.slots,
        "pool_tokens": sizes.pool_tokens,
        "request_tokens": sizes.request_tokens,
        "batch_tokens": sizes.batch_tokens,
        "busy_tokens": sizes.busy_tokens,
        "cache_type_k": sizes.key_type,
        "cache_type_v": sizes.value_type,
        "placement": [
            {
                "device": "cpu" if run.gpu is None else "cuda",
                "gpu": run.gpu,
                "free_bytes": None if run.gpu is None else free_bytes[run.gpu],
                "first_layer": run.layers.start,
                "layers": len(run.layers),
                "bytes": run.footprint.total_bytes,
                "parts": {part: getattr(run.footprint, part) for part in _PARTS},
            }
            for run in chosen.runs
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
        "reasons": [*chosen.reasons, *describe_layout(layout), *filter(None, [spec.conversion_notice]), *notes],
    }
