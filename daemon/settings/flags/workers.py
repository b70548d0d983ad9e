"""The flags for how many workers there are, where they run, and how long requests wait for them."""

import re
from math import inf, isnan
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields

MAX_WORKERS = 256


def _option(name: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Workers and the queue", **more)


def _seconds(name: str, help: str) -> Any:
    def check(seconds: float) -> float:
        if isnan(seconds):
            raise typer.BadParameter("it must be a number")
        return seconds

    return _option(name, "SECONDS", help, min=0, max=86_400, callback=check)


def fleet_group(
    workers: Annotated[
        str | None,
        _option(
            "--workers",
            "N|MIN:MAX",
            "Copies of the model. A range follows the queue.",
            show_default="one for each GPU, or else each NUMA node",
        ),
    ] = None,
    scale_down_after: Annotated[float, _seconds("--scale-down-after", "How long a spare worker stays.")] = 60,
    in_process: Annotated[bool, _option("--in-process", None, "Run the workers here, without Ray.")] = False,
    ray_address: Annotated[
        str | None, _option("--ray-address", "HOST:PORT|auto", "Run the workers on this Ray cluster.")
    ] = None,
    ray_token_file: Annotated[str | None, _option("--ray-token-file", "PATH", "That cluster's token.")] = None,
    max_queue: Annotated[int, _option("--max-queue", "N", "Requests that may wait; more get 429.", min=0)] = 1024,
    queue_timeout: Annotated[float, _seconds("--queue-timeout", "How long each may wait; 0 is for ever.")] = 600,
    drain_timeout: Annotated[
        float, _seconds("--drain-timeout", "How long requests have to finish when a worker or the daemon is drained.")
    ] = 30,
) -> Fields:
    least, most = _range(workers) if workers else (None, None)
    if ray_address and in_process:
        raise typer.BadParameter("--in-process runs without Ray, so give only one of them", param_hint="--ray-address")
    if ray_token_file and not ray_address:
        raise typer.BadParameter("it has no use without --ray-address", param_hint="--ray-token-file")
    return {
        "workers": most,
        "least_workers": least,
        "scale_down_seconds": scale_down_after,
        "in_process": in_process,
        "ray_address": ray_address,
        "ray_token_file": ray_token_file,
        "max_queue": max_queue,
        "queue_seconds": queue_timeout or inf,
        "drain_seconds": drain_timeout,
    }


def _range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip(), re.ASCII)
    if not match or not 1 <= (least := int(match[1])) <= (most := int(match[2] or least)) <= MAX_WORKERS:
        raise typer.BadParameter(
            f"it must be N or MIN:MAX, from 1 to {MAX_WORKERS}, not {text[:40]!r}", param_hint="--workers"
        )
    return least, most
