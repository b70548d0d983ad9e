"""The flags for the daemon itself, and for what its workers run on."""

from typing import TYPE_CHECKING, Annotated

import typer

from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.groups import Fields, notice

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


def daemon_group(
    alias: Annotated[
        str | None, typer.Option("-a", "--alias", metavar="NAME", help="The model's name in the API.")
    ] = None,
    host: Annotated[str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
) -> Fields:
    return {
        "alias": alias and alias.partition(",")[0],  # llama-server takes a list, and replies with the first
        "host": host,
        "port": port,
    }


def device_group(
    threads: flags.Threads = 0,
    numa: flags.Numa = "auto",
    kernels: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="For the CPU: an instruction set, or reference.", rich_help_panel=flags.WORKER_PANEL
        ),
    ] = "auto",
    device: flags.Device = "auto",
    gpus_per_worker: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="GPUs for each copy of the model.",
            show_default="1",
            rich_help_panel=flags.GPU_PANEL,
        ),
    ] = None,
    speculation: Annotated[
        bool,
        typer.Option(
            help="Guess tokens from a request's own text. It changes no answer.", rich_help_panel=flags.WORKER_PANEL
        ),
    ] = True,
) -> Fields:
    return {
        "threads": flags.chosen(threads),
        "numa": flags.checked_numa(numa),
        "kernels": kernels,
        "device": flags.checked_device(device),
        "gpus_per_worker": gpus_per_worker,
        "speculation": speculation,
    }


def keep_group(
    context_shift: flags.ContextShift = False,
    keep: Annotated[
        int,
        typer.Option(metavar="N", min=-1, help="Tokens that a shift keeps; -1 is the prompt.", rich_help_panel="RoPE"),
    ] = 0,
) -> Fields:
    if keep and not context_shift:
        notice("--keep has no effect without --context-shift.")
    return {"context_shift": context_shift, "keep_tokens": keep}


def check_device(options: "ServeSettings") -> None:
    if options.kernels != "auto" and not options.ray_address:  # On a cluster each node says what it runs.
        from treadle.kernels.choose import available_kernels

        if options.kernels not in (available := available_kernels()):
            complaint = f"this machine runs {', '.join(available)}, not {options.kernels}"
            raise typer.BadParameter(complaint, param_hint="--kernels")
    if options.device == "cpu" or options.gpu_layers == 0:
        if unused := options.gpu_flags + ["--device cuda"] * (options.device == "cuda"):
            cause = "--device cpu" if options.device == "cpu" else "-ngl 0"
            raise typer.BadParameter(f"{unused[0]} needs a GPU, which {cause} rules out")
    elif options.tensor_split and options.gpus_per_worker not in (None, len(options.tensor_split)):
        raise typer.BadParameter(
            f"it needs a share for each of --gpus-per-worker {options.gpus_per_worker}", param_hint="--tensor-split"
        )
