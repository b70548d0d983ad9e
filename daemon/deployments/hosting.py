"""From the operator's flags to where the workers run, how many there are, and what each is told."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from treadle.daemon.cluster.interface import Cluster
from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.policy import Placement, place_workers
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.daemon.system.gpus import allot
from treadle.daemon.system.machine import inspect_machine
from treadle.daemon.system.threads import in_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hosting:
    """It is chosen before the model is fetched, so that a bad flag costs no download.

    `prepare` then fits the cluster to the model. It returns what all workers are told, and the scaler if there is one.
    """

    cluster: Cluster  # not yet started
    prepare: Callable[[ModelFile, ModelSpec], tuple[WorkerConfig, Autoscaler | None]]


class _LocalCluster(Cluster, Protocol):
    placements: tuple[Placement, ...]


async def choose_hosting(options: ServeSettings) -> Hosting:
    if options.ray_address:
        return _on_cluster(options, options.ray_address)
    allotment = await in_thread("gpus", lambda: allot(options))
    cluster: _LocalCluster
    # Imported here so that each way of running pays only for its own modules.
    if options.in_process:
        from treadle.daemon.cluster.in_process import InProcess

        cluster = InProcess()
    else:
        from treadle.daemon.cluster.embedded import EmbeddedRay

        cluster = EmbeddedRay(allotment.gpus)

    def prepare(file: ModelFile, spec: ModelSpec) -> tuple[WorkerConfig, Autoscaler]:
        request = placement_request(options, file, spec)
        if allotment.gpus_per_worker:
            request = replace(request, workers=allotment.workers, uses_gpus=True)
        layout = place_workers(inspect_machine(), request)
        if layout.reasons:
            log.info("%s", " ".join(describe_layout(layout)))
        cluster.placements = layout.placements

        config = worker_config(options, str(file.path.absolute()), allotment.gpus_per_worker)
        thread_counts = {placement.threads for placement in layout.placements}
        if len(thread_counts) == 1:  # for the summary
            config = replace(config, threads=thread_counts.pop())
        workers = len(layout.placements)
        return config, Autoscaler(options.least_workers or workers, workers, options.scale_down_seconds)

    return Hosting(cluster, prepare)


def _on_cluster(options: ServeSettings, address: str) -> Hosting:
    from treadle.daemon.cluster.joined.joined_ray import JoinedRay

    cluster = JoinedRay(address, options)

    def prepare(file: ModelFile, spec: ModelSpec) -> tuple[WorkerConfig, Autoscaler | None]:
        cluster.layouts.request = placement_request(options, file, spec)
        most = options.workers
        scaler = Autoscaler(options.least_workers or most, most, options.scale_down_seconds) if most else None
        return worker_config(options, str(file.path.absolute()), gpus=0), scaler

    return Hosting(cluster, prepare)
