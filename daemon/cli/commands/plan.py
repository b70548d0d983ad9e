"""`treadle plan`: what one worker of `treadle serve` would do with the same flags."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from treadle.daemon.cli.flags.typer_options import JsonFlag, as_usage_errors
from treadle.daemon.cli.serve_command import ServeCommand
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.memory import parse_bytes

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.workers.files.gguf.model_file import ModelFile

MAX_PLANNED_GPUS = 1024
_NO_GPU_HINT = "--gpu-memory 8GiB plans for a GPU that is not here."
_CLUSTER_NOTE = "This plan is for this machine. Each node of --ray-address makes its own."


@dataclass(frozen=True)
class PlanFlags:
    """The flags that `treadle plan` has beside those of `treadle serve`."""

    as_json: JsonFlag = False
    gpu_memory: Annotated[
        str | None,
        FlagInfo(
            metavar="SIZE,SIZE", help="What is free on each of the worker's GPUs.", show_default="ask this machine's"
        ),
    ] = None
    ram: Annotated[
        str | None,
        FlagInfo(
            metavar="SIZE,SIZE",
            help="The free RAM of the machine to plan for, or of each node.",
            show_default="this one's",
        ),
    ] = None


class PlanCommand(ServeCommand):
    """Reads the command line of `treadle plan`."""

    own_flags = PlanFlags


class _PlannedGpus(NamedTuple):
    """The GPUs to plan for."""

    free_bytes: list[int]  # on each GPU of the first worker
    workers: int | None  # None leaves their number to the machine's NUMA nodes
    notes: Sequence[str] = ()  # on why there is no GPU
    has_unified_memory: bool = False


def plan(context: typer.Context) -> None:
    """Show where a model's layers and workers would go, and why, from its header alone.

    It takes every flag and variable of `treadle serve`, and its --config file. Several models get a plan each.
    """
    flags: PlanFlags = context.obj.own_flags
    definitions = context.obj.catalogue.definitions
    if not context.obj.settings.has_catalogue:
        settings: ServeSettings = context.obj.settings
        joins_cluster = bool(settings.ray_address) and settings.stage_count > 1 and not (flags.ram or flags.gpu_memory)
        with planning(settings, flags, None, joins_cluster) as (_, file, report):
            print(json.dumps(report, indent=2) if flags.as_json else _format_report(file.path.name, report), flush=True)
        if joins_cluster:
            os._exit(0)  # Ray's exit hooks would wait for its connections to time out.
        return
    from treadle.daemon.deployments.plan_report import JSON_VERSION

    ram_bytes = context.obj.settings.models_ram_bytes
    reports = {model.name: _plan_model(model.settings, flags, ram_bytes) for model in definitions}
    if flags.as_json:
        print(json.dumps({"version": JSON_VERSION, "models": reports}, indent=2))
    else:
        print("\n\n".join(_format_report(name, report) for name, report in reports.items()))


def _plan_model(settings: "ServeSettings", flags: PlanFlags, ram_bytes: int | None) -> dict[str, Any]:
    with planning(settings, flags, ram_bytes) as (_, _, report):
        return report


@contextmanager
def planning(
    settings: "ServeSettings", flags: PlanFlags, ram_bytes: int | None, joins_cluster: bool = False
) -> Iterator[tuple["ServeSettings", "ModelFile", dict[str, Any]]]:
    """The settings with local paths, the model's header, and its plan. The files last as long as the block.

    With `joins_cluster`, a pipeline is planned for the nodes of the running cluster.
    """
    from treadle.daemon.adapters.budget import with_adapters_fetched
    from treadle.daemon.deployments.cluster_plan import propose_stages, survey_cluster
    from treadle.daemon.deployments.plan_report import plan_report
    from treadle.daemon.placement.inventory import Inventory
    from treadle.daemon.settings.draft_files import with_head_beside, with_named_draft
    from treadle.daemon.settings.projector_files import resolve_with_projector
    from treadle.daemon.settings.serve import read_spec
    from treadle.daemon.system.machine import inspect_machine
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.files.gguf.overrides import open_gguf_with_overrides, unused_override_warnings
    from treadle.workers.files.sources.preview import previewing
    from treadle.workers.memory.stage_planner import StageDevice
    from treadle.workers.models.spec import ModelSpec

    with as_usage_errors():
        machine = inspect_machine()
        node_bytes = [parse_bytes(size, "--ram") for size in flags.ram.split(",")] if flags.ram else []
        if 1 < len(node_bytes) < settings.stage_count or (len(node_bytes) > 1 and flags.gpu_memory):
            raise InvalidSettingError("give one size, or one for each stage's node and no --gpu-memory", "--ram")
        if node_bytes:
            size_bytes = max(node_bytes)
            one_node = replace(machine.topology, memories=())  # This machine's NUMA nodes are not that one's.
            machine = replace(machine, total_bytes=size_bytes, free_bytes=size_bytes, topology=one_node)
        machine = Inventory(machine).limited_to(ram_bytes).machine
        gpus = _gpus_to_plan_for(settings, flags.gpu_memory, has_own_gpus=len(node_bytes) < 2)
    settings = replace(settings, workers=gpus.workers)
    is_pipeline = settings.stage_count > 1
    notes = (
        [*gpus.notes, _CLUSTER_NOTE] if settings.ray_address and not (is_pipeline and flags.gpu_memory) else gpus.notes
    )
    if is_pipeline and settings.ray_address and len(node_bytes) == 1 and not flags.gpu_memory:
        node_bytes *= settings.stage_count
    threads = settings.threads or machine.cores
    nodes = [StageDevice(f"node {index}", size, threads=threads) for index, size in enumerate(node_bytes)]
    with previewing() as preview, progress_display() as display:
        settings = with_named_draft(settings, preview.resolve, display.progress)
        resolve = partial(preview.resolve, settings.model, settings.hf_repo, display.progress)
        path, settings = resolve_with_projector(settings, resolve)
        settings = with_head_beside(settings, path, None, display.progress)
        file = open_gguf_with_overrides(path, settings.overrides)
        if settings.adapters.is_enabled:
            settings = with_adapters_fetched(settings, file, ModelSpec.from_file(file), display.progress)

        def plan_on(settings: "ServeSettings", devices: Sequence[StageDevice]) -> dict[str, Any]:
            return plan_report(
                file,
                settings,
                machine,
                gpus.free_bytes,
                () if devices else notes,
                has_unified_memory=gpus.has_unified_memory,
                stage_devices=devices,
            )

        if joins_cluster:
            report = plan_on(settings, survey_cluster(settings, file))
        else:
            report = plan_on(settings, nodes if is_pipeline and len(nodes) > 1 else ())
        if not (report["fits"] or is_pipeline) and len(nodes) > 1:
            report = propose_stages(settings, nodes, read_spec(settings, file), plan_on) or report
        display.say(*unused_override_warnings(file))
        yield settings, file, report


def _gpus_to_plan_for(settings: "ServeSettings", gpu_memory: str | None, has_own_gpus: bool) -> _PlannedGpus:
    """The GPUs of the first worker. A pipeline has one for each stage."""
    if settings.stage_count > 1:
        has_own_gpus = has_own_gpus and not settings.ray_address
        settings = replace(settings, gpus_per_worker=settings.stage_count)
    if gpu_memory is not None:
        return _described_gpus(settings, gpu_memory)
    return _probe_gpus(settings) if has_own_gpus else _PlannedGpus([], settings.workers)


def _described_gpus(settings: "ServeSettings", gpu_memory: str) -> _PlannedGpus:
    """The GPUs of --gpu-memory. One size stands for each of --gpus-per-worker."""
    free_bytes = [parse_bytes(size, "--gpu-memory") for size in gpu_memory.split(",")]
    if settings.device == "cpu":
        return _PlannedGpus([], settings.workers, ["--device cpu leaves the GPUs of --gpu-memory unused."])
    gpu_count = settings.gpus_per_worker or len(free_bytes)
    if gpu_count > MAX_PLANNED_GPUS:
        raise InvalidSettingError(f"a plan is for at most {MAX_PLANNED_GPUS} GPUs", "--gpu-memory")
    if len(free_bytes) == 1:
        free_bytes *= gpu_count
    if len(free_bytes) != gpu_count:
        flag = "--pipeline-parallel-size" if settings.stage_count > 1 else "--gpus-per-worker"
        raise InvalidSettingError(f"give one size, or one for each of {flag} {gpu_count}", "--gpu-memory")
    return _PlannedGpus(free_bytes, settings.workers)


def _probe_gpus(settings: "ServeSettings") -> _PlannedGpus:
    """This machine's GPUs, shared out as `treadle serve` would share them."""
    from treadle.daemon.settings.gpu_allotment import requested_gpus_per_worker, share_gpus
    from treadle.daemon.system.gpus import expects_gpus
    from treadle.kernels.choose import GpuError, as_gpu_error, count_gpus, open_gpu

    if not requested_gpus_per_worker(settings):
        return _PlannedGpus([], settings.workers)
    if not expects_gpus():
        return _PlannedGpus([], settings.workers, [_NO_GPU_HINT])
    free_bytes = []
    has_unified_memory = False
    try:
        # On a cluster, the other workers take other machines' GPUs.
        local_settings = replace(settings, workers=None) if settings.ray_address else settings
        allotment = share_gpus(local_settings, count_gpus())
        for index in range(allotment.gpus_per_worker):
            with as_gpu_error("the GPU failed"), closing(open_gpu(index)) as device:
                free_bytes.append(device.free_bytes())
                has_unified_memory |= device.has_unified_memory
    except (GpuError, MemoryError) as error:
        return _PlannedGpus([], settings.workers, [f"This machine's GPU cannot be used: {error}.", _NO_GPU_HINT])
    return _PlannedGpus(free_bytes, allotment.workers, has_unified_memory=has_unified_memory)


def _format_report(model_name: str, report: dict[str, Any]) -> str:
    from treadle.workers.memory.size_text import format_size

    heading = f"{model_name}: {report['gpu_layers']} of {report['total_layers']} layers in GPU memory"
    if report["cpu_expert_layers"]:
        heading += f", {len(report['cpu_expert_layers'])} of them with their experts on the CPU"
    if report["pipeline_parallel_size"] > 1:
        heading += f", in {report['pipeline_parallel_size']} stages"
    lines = [
        heading,
        "",
        _table_row("", ["layers", "weights", "KV pool", "compute", "total", "free"]),
    ]
    for segment in report["placement"]:
        device = "CPU" if segment["gpu"] is None else f"GPU {segment['gpu']}"
        sizes = [*segment["parts"].values(), segment["bytes"], segment["free_bytes"]]
        shown_sizes = ["" if size is None else format_size(size) for size in sizes]
        row = _table_row(device, [str(segment["layers"]), *shown_sizes])
        lines.append(f"{row}  on {segment['node']}" if segment["node"] else row)
    lines += [
        "",
        f"Pool: {report['pool_tokens']:,} tokens ({report['cache_type_k']} keys, {report['cache_type_v']} values), "
        f"up to {report['request_tokens']:,} for a request. Slots: {report['slots']}. "
        f"Prompt tokens in a step: {report['batch_tokens']:,}.",
    ]
    if report["pool_tokens"]:
        lines.append(f"Full-length requests that fit at once: {report['full_requests']:,}.")
    if report["state_checkpoints"]:
        checkpoint_size = format_size(report["checkpoint_bytes"])
        lines.append(f"Checkpoints: up to {report['state_checkpoints']:,}, which add {checkpoint_size} to the pool.")
    if report["adapter_bytes"]:
        lines.append(f"Adapters: {format_size(report['adapter_bytes'])} of each device's weights hold those in use.")
    lines += report["reasons"]
    if report["problem"]:
        lines.append(f"It would not start: {report['problem']}.")
    return "\n".join(lines)


def _table_row(label: str, cells: Sequence[str]) -> str:
    columns = "".join(f"{cell:>11}" for cell in cells)
    return f"{label:<6}{columns}".rstrip()
