"""`treadle plan`: what one worker of `treadle serve` would do with the same flags."""

import json
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.groups import Fields, options_from, with_groups
from treadle.daemon.cli.flags.model import model_group
from treadle.daemon.cli.flags.rope import rope_group
from treadle.daemon.cli.flags.workers import MAX_WORKERS

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


def _placement_group(
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="Copies of the model that share this machine."),
    ] = None,
    threads: flags.Threads = 0,
    numa: flags.Numa = "auto",
) -> Fields:
    return {"workers": workers, "threads": flags.chosen(threads), "numa": flags.checked_numa(numa)}


GROUPS = (model_group, flags.memory_group, _placement_group, rope_group)


@with_groups(GROUPS)
def plan(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    gpu_memory: Annotated[
        str | None,
        flags.gpu_flag(
            "--gpu-memory",
            metavar="SIZE,SIZE",
            help="What is free on each of the worker's GPUs.",
            default="ask this machine's",
        ),
    ] = None,
    context_shift: flags.ContextShift = False,
    **grouped: Any,
) -> None:
    """Show where a model's layers and workers would go, and why, without loading it."""
    from treadle.daemon.deployments.plan_report import plan_report
    from treadle.daemon.system.machine import inspect_machine
    from treadle.daemon.terminal.progress import showing
    from treadle.workers.files.gguf.overrides import idle_overrides, open_overridden
    from treadle.workers.files.sources.resolve import resolve_model

    options = replace(options_from(GROUPS, grouped), context_shift=context_shift)
    if gpu_memory is None:
        free_bytes, notes = _free_here(options)
    else:
        free_bytes, notes = [flags.parse_bytes(each, "--gpu-memory") for each in gpu_memory.split(",")], []
    with showing() as display:
        file = open_overridden(resolve_model(options.model, options.hf_repo, display.progress), options.overrides)
        report = plan_report(file, options, inspect_machine(), free_bytes, notes)
        display.say(*idle_overrides(file))
    print(json.dumps(report, indent=2) if as_json else _in_words(file.path.name, report))


def _free_here(options: "ServeSettings") -> tuple[list[int], list[str]]:
    """What is free on the GPUs that the first worker would get, or else why it would get none."""
    from treadle.daemon.system.gpus import expects_gpus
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


def _in_words(name: str, report: dict[str, Any]) -> str:
    from treadle.workers.memory.planner import show_bytes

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
