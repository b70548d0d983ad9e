"""From the operator's flags to where the workers run, how many there are, and what each is told."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from treadle.daemon.cluster.interface import Cluster
from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.policy import WorkerPlacement, place_workers
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.settings.gpu_allotment import allot_gpus
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.daemon.system.machine import inspect_machine
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hosting:
    """Where the workers are to run: in this process, on an embedded Ray, or on a joined cluster.

    It is chosen before the model is fetched, so that a bad flag costs no download. `prepare` then fits the cluster to
    the model. It returns what all workers are told, and the autoscaler if there is one.
    """

    cluster: Cluster  # not yet started
    prepare: Callable[[ModelFile, ModelSpec], tuple[WorkerConfig, Autoscaler | None]]


class _LocalCluster(Cluster, Protocol):
    """A cluster on this machine alone, which is told each worker's cores before it starts."""

    placements: tuple[WorkerPlacement, ...]


async def choose_hosting(settings: ServeSettings) -> Hosting:
    """The hosting that the settings ask for. Only that hosting's modules are imported, to keep the start quick."""
    if settings.ray_address:
        return _on_joined_cluster(settings, settings.ray_address)
    return await _on_this_machine(settings)


async def _on_this_machine(settings: ServeSettings) -> Hosting:
    allotment = await run_in_thread("gpus", lambda: allot_gpus(settings))
    cluster: _LocalCluster
    if settings.in_process:
        from treadle.daemon.cluster.in_process import InProcessCluster

        cluster = InProcessCluster()
    else:
        from treadle.daemon.cluster.embedded import EmbeddedRay

        cluster = EmbeddedRay(allotment.visible_gpus, settings.logs_json)

    def prepare(file: ModelFile, spec: ModelSpec) -> tuple[WorkerConfig, Autoscaler]:
        request = placement_request(settings, file, spec)
        if allotment.gpus_per_worker:
            request = replace(request, workers=allotment.workers, uses_gpus=True)
        layout = place_workers(inspect_machine(), request)
        if layout.reasons:
            log.info("%s", " ".join(describe_layout(layout)))
        cluster.placements = layout.placements

        config = worker_config(settings, str(file.path.absolute()), allotment.gpus_per_worker)
        thread_counts = {placement.threads for placement in layout.placements}
        if len(thread_counts) == 1:  # The start-up summary shows it.
            config = replace(config, threads=thread_counts.pop())
        return config, _autoscaler(settings, max_workers=len(layout.placements))

    return Hosting(cluster, prepare)


def _on_joined_cluster(settings: ServeSettings, address: str) -> Hosting:
    from treadle.daemon.cluster.joined.joined_ray import JoinedRay

    cluster = JoinedRay(address, settings)

    def prepare(file: ModelFile, spec: ModelSpec) -> tuple[WorkerConfig, Autoscaler | None]:
        cluster.layouts.request = placement_request(settings, file, spec)
        autoscaler = _autoscaler(settings, max_workers=settings.workers) if settings.workers else None
        return worker_config(settings, str(file.path.absolute()), gpus=0), autoscaler

    return Hosting(cluster, prepare)


def _autoscaler(settings: ServeSettings, max_workers: int) -> Autoscaler:
    min_workers = settings.min_workers or max_workers
    return Autoscaler(min_workers, max_workers, settings.scale_down_seconds)
