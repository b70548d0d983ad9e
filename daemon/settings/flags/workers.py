"""The flags for how many workers there are, where they run, and how long requests wait for them."""

import re
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

MAX_WORKERS = 256
MAX_STAGES = 32

_flag = partial(FlagInfo, panel="Workers and the queue")
_seconds_flag = partial(_flag, metavar="SECONDS", min=0, max=86_400)


@dataclass(frozen=True)
class WorkerPoolFlags:
    """The pool of workers, and the queue in front of it."""

    workers: Annotated[
        str | None,
        _flag(
            metavar="N|MIN:MAX",
            help="Copies of the model. A range follows the queue, and one from 0 loads on demand.",
            show_default="one for each GPU, or else each NUMA node",
        ),
    ] = None
    pipeline_parallel_size: Annotated[
        int, _flag(metavar="N", min=1, max=MAX_STAGES, help="Spread each copy over this many nodes or GPUs.")
    ] = 1
    scale_down_after: Annotated[float, _seconds_flag(help="How long a spare worker stays.")] = 60
    in_process: Annotated[bool, _flag("--in-process", help="Run the workers here, without Ray.")] = False
    ray_address: Annotated[str | None, _flag(metavar="HOST:PORT|auto", help="Run the workers on this Ray cluster.")] = (
        None
    )
    ray_token_file: Annotated[str | None, _flag(metavar="PATH", help="That cluster's token.")] = None
    max_queue: Annotated[int, _flag(metavar="N", min=0, help="Requests that may wait; more get 429.")] = 1024
    queue_timeout: Annotated[float, _seconds_flag(help="How long each may wait; 0 is for ever.")] = 600
    drain_timeout: Annotated[
        float, _seconds_flag(help="How long requests have to finish when a worker or the daemon is drained.")
    ] = 30

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        min_workers, max_workers = _parse_worker_range(self.workers) if self.workers else (None, None)
        if self.ray_address and self.in_process:
            raise InvalidSettingError("--in-process runs without Ray, so give only one of them", "--ray-address")
        if self.ray_token_file and not self.ray_address:
            raise InvalidSettingError("it has no use without --ray-address", "--ray-token-file")
        return replace(
            settings,
            workers=max_workers,
            min_workers=min_workers,
            scale_down_seconds=float(self.scale_down_after),
            stage_count=self.pipeline_parallel_size,
            in_process=self.in_process,
            ray_address=self.ray_address,
            ray_token_file=self.ray_token_file,
            max_queue=self.max_queue,
            queue_seconds=float(self.queue_timeout) or inf,
            drain_seconds=float(self.drain_timeout),
        )


def with_stage_shares(settings: "ServeSettings") -> "ServeSettings":
    """The settings with --tensor-split taken as the stages' shares, if there are stages. Each has one device."""
    if settings.stage_count == 1:
        return settings
    if (settings.gpus_per_worker or 1) > 1:
        raise InvalidSettingError("each stage of --pipeline-parallel-size has one GPU", "--gpus-per-worker")
    if len(settings.tensor_split) not in (0, settings.stage_count):
        raise InvalidSettingError(f"it needs a share for each of the {settings.stage_count} stages", "--tensor-split")
    if not all(settings.tensor_split):
        raise InvalidSettingError("each stage has layers, so no share can be 0: ask for fewer stages", "--tensor-split")
    return replace(settings, stage_shares=settings.tensor_split, tensor_split=())


def _parse_worker_range(text: str) -> tuple[int, int]:
    """The fewest and the most workers, from N or MIN:MAX."""
    if match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip(), re.ASCII):
        min_workers = int(match[1])
        max_workers = int(match[2] or match[1])
        if min_workers <= max_workers and 1 <= max_workers <= MAX_WORKERS:
            return min_workers, max_workers
    complaint = f"it must be N or MIN:MAX, from 1 to {MAX_WORKERS} or with a MIN of 0, not {text[:40]!r}"
    raise InvalidSettingError(complaint, "--workers")
