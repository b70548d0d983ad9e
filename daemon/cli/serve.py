"""`treadle serve`. Where llama-server has the same flag, it has the same spellings and meaning."""

import asyncio
import os
import sys
import traceback
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from treadle.daemon.cli.sampling_flags import sampling_defaults, with_sampling_flags
from treadle.workers.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.options import Options


def _size(*names: str, help: str, default: str, most: int = 2**31 - 1) -> Any:
    return typer.Option(
        *names, help=help, show_default=default, min=-1, max=most, metavar="N", rich_help_panel="Each worker"
    )


@with_sampling_flags
def serve(
    model: Annotated[
        str | None, typer.Option("-m", "--model", metavar="PATH", help="A GGUF file, or a folder of safetensors.")
    ] = None,
    hf_repo: Annotated[
        str | None, typer.Option("-hf", "--hf-repo", metavar="REPO[:QUANT]", help="A model on Hugging Face.")
    ] = None,
    alias: Annotated[
        str | None, typer.Option("-a", "--alias", metavar="NAME", help="The model's name in the API.")
    ] = None,
    host: Annotated[str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="Copies of the model, each in its own process.")
    ] = 1,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Requests that may wait for a slot; more get 429.")
    ] = 1024,
    in_process: Annotated[bool, typer.Option("--in-process", help="Run the workers here, without Ray.")] = False,
    parallel: Annotated[
        int, _size("-np", "--parallel", help="Requests that run at once.", default="16", most=4096)
    ] = 0,
    ctx_size: Annotated[
        int, _size("-c", "--ctx-size", help="Tokens in the KV pool that they share.", default="from free memory")
    ] = 0,
    request_ctx: Annotated[
        int, _size("--request-ctx", help="The most tokens in one request.", default="the model's context")
    ] = 0,
    threads: Annotated[
        int, _size("-t", "--threads", help="Threads for arithmetic.", default="a share of the cores", most=1024)
    ] = 0,
    batch_size: Annotated[
        int, _size("-b", "--batch-size", help="The most prompt tokens in one step.", default="256", most=65536)
    ] = 0,
    kernels: Annotated[
        str, typer.Option(metavar="NAME", help="An instruction set, or reference.", rich_help_panel="Each worker")
    ] = "auto",
    **sampling_flags: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and llama-server's."""
    from treadle.daemon.options import Options  # imported late, like the rest of the daemon, to keep --help quick

    if (model is None) == (hf_repo is None):
        raise typer.BadParameter("name one model, with either -m PATH or -hf REPO")
    _check_kernels(kernels)
    options = Options(
        model=model,
        hf_repo=hf_repo,
        alias=alias,
        host=host,
        port=port,
        slots=_chosen(parallel),
        pool_tokens=_chosen(ctx_size),
        request_tokens=_chosen(request_ctx),
        threads=_chosen(threads),
        batch_tokens=_chosen(batch_size),
        workers=workers,
        max_queue=max_queue,
        kernels=kernels,
        in_process=in_process,
        sampling=sampling_defaults(sampling_flags),
    )
    asyncio.run(_serve_and_exit(options))


def _chosen(size: int) -> int | None:
    return size if size > 0 else None


def _check_kernels(name: str) -> None:
    if name != "auto":
        from treadle.kernels.choose import available_kernels

        if name not in (available := available_kernels()):
            raise typer.BadParameter(f"this machine runs {', '.join(available)}, not {name}", param_hint="--kernels")


async def _serve_and_exit(options: "Options") -> NoReturn:
    from treadle.daemon import lifetime
    from treadle.daemon.display import showing

    status = 1
    try:
        with showing() as display:
            await lifetime.serve(options, display)
        status = 0
    except (TreadleError, OSError) as error:
        print("treadle:", *str(error).splitlines(), file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        # An orderly exit would wait for downloads, and run Ray's exit hooks against processes that are gone.
        os._exit(status)
