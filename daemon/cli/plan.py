"""`treadle plan`: what one worker of `treadle serve` would do with the same flags."""

import json
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cli import memory_flags as flags
from treadle.daemon.cli.rope_flags import rope_choices, with_rope_flags

if TYPE_CHECKING:
    from treadle.daemon.options import Options
    from treadle.workers.planner import Plan

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed
_PARTS = ("weight_bytes", "pool_bytes", "compute_bytes")


@with_rope_flags
def plan(
    model: flags.Model = None,
    hf_repo: flags.HfRepo = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    parallel: flags.Parallel = 0,
    ctx_size: flags.CtxSize = 0,
    request_ctx: flags.RequestCtx = 0,
    batch_size: flags.BatchSize = 0,
    key_type: flags.KeyType = "f16",
    value_type: flags.ValueType = "f16",
    gpu_memory: Annotated[
        str | None,
        flags.gpu_flag(
            "--gpu-memory",
            metavar="SIZE,SIZE",
            help="What is free on each of the worker's GPUs.",
            default="ask this machine's",
        ),
    ] = None,
    gpu_layers: flags.GpuLayers = "auto",
    tensor_split: flags.TensorSplit = None,
    gpu_reserve: flags.GpuReserve = None,
    context_shift: flags.ContextShift = False,
    **rope_flags: Any,
) -> None:
    """Show where a model's layers would go, and why, without loading it."""
    from treadle.daemon.display import showing
    from treadle.daemon.machine import inspect_machine
    from treadle.daemon.options import worker_config
    from treadle.workers import planner
    from treadle.workers.model.gguf_file import open_gguf
    from treadle.workers.model.source import resolve_model
    from treadle.workers.model.spec import ModelSpec

    sizes = parallel, ctx_size, request_ctx, batch_size
    options = flags.memory_options(model, hf_repo, *sizes, key_type, value_type, gpu_layers, tensor_split, gpu_reserve)
    options = replace(options, rope=rope_choices(rope_flags), context_shift=context_shift)
    if gpu_memory is None:
        free_bytes, notes = _free_here(options)
    else:
        free_bytes, notes = [flags.parse_bytes(each, "--gpu-memory") for each in gpu_memory.split(",")], []
    with showing() as display:
        file = open_gguf(resolve_model(model, hf_repo, display.progress))
    config = worker_config(options, str(file.path), inspect_machine(), workers=1, gpus=len(free_bytes))
    chosen = planner.plan(
        config, ModelSpec.from_file(file, config.rope, config.request_tokens), file.tensors, free_bytes
    )
    report = _report(chosen, free_bytes, config.gpu_reserve_bytes, notes)
    print(json.dumps(report, indent=2) if as_json else _in_words(file.path.name, report))


def _free_here(options: "Options") -> tuple[list[int], list[str]]:
    """What is free on the GPUs that the first worker would get, or else why it would get none."""
    from treadle.daemon.gpus import expects_gpus
    from treadle.kernels.choose import GpuError, as_gpu_error, count_gpus, open_gpu

    hint = "--gpu-memory 8GiB plans for a GPU that is not here."
    if not expects_gpus():
        return [], [hint]
    free_bytes = []
    try:
        for index in range(min(count_gpus(), len(options.tensor_split) or 1)):
            with as_gpu_error("the GPU failed"), closing(open_gpu(index)) as device:
                free_bytes.append(device.free_bytes())
    except (GpuError, MemoryError) as error:
        return [], [f"This machine's GPU cannot be used: {error}.", hint]
    return free_bytes, []


def _report(chosen: "Plan", free_bytes: list[int], reserve_bytes: int, notes: list[str]) -> dict[str, Any]:
    sizes = chosen.sizes
    return {
        "version": JSON_VERSION,
        "fits": not chosen.problem,
        "problem": chosen.problem or None,
        "gpu_layers": chosen.gpu_layers,
        "total_layers": chosen.runs[-1].layers.stop,
        "gpu_bytes": chosen.gpu_bytes,
        "parts": {part: sum(getattr(run.footprint, part) for run in chosen.gpu_runs) for part in _PARTS},
        "reserve_bytes": reserve_bytes,
        "slots": sizes.slots,
        "pool_tokens": sizes.pool_tokens,
        "request_tokens": sizes.request_tokens,
        "batch_tokens": sizes.batch_tokens,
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
        "reasons": [*chosen.reasons, *notes],
    }


def _in_words(name: str, report: dict[str, Any]) -> str:
    from treadle.workers.planner import show_bytes

    table = [["", "layers", "weights", "KV pool", "compute", "total", "free"]]
    for run in report["placement"]:
        amounts = *run["parts"].values(), run["bytes"], run["free_bytes"]
        device = "CPU" if run["gpu"] is None else f"GPU {run['gpu']}"
        table.append([device, str(run["layers"]), *("" if each is None else show_bytes(each) for each in amounts)])
    return "\n".join(
        [
            f"{name}: {report['gpu_layers']} of {report['total_layers']} layers in GPU memory",
            "",
            *(f"{device:<6}{''.join(f'{cell:>11}' for cell in cells)}".rstrip() for device, *cells in table),
            "",
            f"Pool: {report['pool_tokens']:,} tokens ({report['cache_type_k']} keys, {report['cache_type_v']} values), "
            f"up to {report['request_tokens']:,} for a request. Slots: {report['slots']}. "
            f"Prompt tokens in a step: {report['batch_tokens']:,}.",
            *report["reasons"],
            *([f"It would not start: {report['problem']}."] if report["problem"] else []),
        ]
    )
