"""`treadle plan`: what one worker of `treadle serve` would do with the same flags."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from treadle.daemon.cli.flags.typer_options import JsonFlag, with_flags
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.flags.devices import NumaFlag, ThreadsFlag, parse_numa_mode
from treadle.daemon.settings.flags.memory import MemoryFlags, gpu_flag, parse_bytes, unless_automatic
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.daemon.settings.flags.rope import ContextShiftFlag, RopeFlags
from treadle.daemon.settings.flags.workers import MAX_WORKERS

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

_NO_GPU_HINT = "--gpu-memory 8GiB plans for a GPU that is not here."


@dataclass(frozen=True)
class PlacementFlags:
    """How the workers share this machine. Unlike `serve`, it takes no range of workers."""

    workers: Annotated[
        int | None, FlagInfo(metavar="N", min=1, max=MAX_WORKERS, help="Copies of the model that share this machine.")
    ] = None
    threads: ThreadsFlag = 0
    numa: NumaFlag = "auto"

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        return replace(
            settings, workers=self.workers, threads=unless_automatic(self.threads), numa=parse_numa_mode(self.numa)
        )


@with_flags
def plan(
    *,
    as_json: JsonFlag = False,
    gpu_memory: Annotated[
        str | None,
        gpu_flag(
            metavar="SIZE,SIZE", help="What is free on each of the worker's GPUs.", show_default="ask this machine's"
        ),
    ] = None,
    context_shift: ContextShiftFlag = False,
    model: ModelFlags,
    memory: MemoryFlags,
    placement: PlacementFlags,
    rope: RopeFlags,
) -> None:
    """Show where a model's layers and workers would go, and why, without loading it."""
    from treadle.daemon.deployments.plan_report import plan_report
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.system.machine import inspect_machine
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.files.gguf.overrides import open_gguf_with_overrides, unused_override_warnings
    from treadle.workers.files.sources.resolve import resolve_model

    settings = ServeSettings(context_shift=context_shift)
    for group in (model, memory, placement, rope):
        settings = group.apply(settings)
    if gpu_memory is None:
        free_bytes, notes = _probe_gpus(settings)
    else:
        free_bytes = [parse_bytes(size, "--gpu-memory") for size in gpu_memory.split(",")]
        notes = []
    with progress_display() as display:
        file = open_gguf_with_overrides(
            resolve_model(settings.model, settings.hf_repo, display.progress), settings.overrides
        )
        report = plan_report(file, settings, inspect_machine(), free_bytes, notes)
        display.say(*unused_override_warnings(file))
    print(json.dumps(report, indent=2) if as_json else _format_report(file.path.name, report))


def _probe_gpus(settings: "ServeSettings") -> tuple[list[int], list[str]]:
    """The bytes free on each GPU that the first worker would get, and notes on why it would get none."""
    from treadle.daemon.system.gpus import expects_gpus
    from treadle.kernels.choose import GpuError, as_gpu_error, count_gpus, open_gpu

    if not expects_gpus():
        return [], [_NO_GPU_HINT]
    wanted_gpus = len(settings.tensor_split) or 1
    free_bytes = []
    try:
        for index in range(min(count_gpus(), wanted_gpus)):
            with as_gpu_error("the GPU failed"), closing(open_gpu(index)) as device:
                free_bytes.append(device.free_bytes())
    except (GpuError, MemoryError) as error:
        return [], [f"This machine's GPU cannot be used: {error}.", _NO_GPU_HINT]
    return free_bytes, []


def _format_report(model_name: str, report: dict[str, Any]) -> str:
    from treadle.workers.memory.planner import format_size

    lines = [
        f"{model_name}: {report['gpu_layers']} of {report['total_layers']} layers in GPU memory",
        "",
        _table_row("", ["layers", "weights", "KV pool", "compute", "total", "free"]),
    ]
    for segment in report["placement"]:
        device = "CPU" if segment["gpu"] is None else f"GPU {segment['gpu']}"
        sizes = [*segment["parts"].values(), segment["bytes"], segment["free_bytes"]]
        shown_sizes = ["" if size is None else format_size(size) for size in sizes]
        lines.append(_table_row(device, [str(segment["layers"]), *shown_sizes]))
    lines += [
        "",
        f"Pool: {report['pool_tokens']:,} tokens ({report['cache_type_k']} keys, {report['cache_type_v']} values), "
        f"up to {report['request_tokens']:,} for a request. Slots: {report['slots']}. "
        f"Prompt tokens in a step: {report['batch_tokens']:,}.",
        *report["reasons"],
    ]
    if report["problem"]:
        lines.append(f"It would not start: {report['problem']}.")
    return "\n".join(lines)


def _table_row(label: str, cells: Sequence[str]) -> str:
    columns = "".join(f"{cell:>11}" for cell in cells)
    return f"{label:<6}{columns}".rstrip()
