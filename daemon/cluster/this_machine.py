"""This machine as the only node of a cluster. The embedded Ray and the in-process cluster are both built on it."""

import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.daemon.cluster.interface import Reservation, StageConnection, WorkerResources
from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.inventory import Inventory, stage_device
from treadle.daemon.placement.policy import PlacementRequest, place_workers
from treadle.daemon.settings.gpu_allotment import allot_gpus, measure_usable_gpus, requested_gpus_per_worker, share_gpus
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.gpus import measure_gpus_in_child
from treadle.daemon.system.machine import inspect_machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.stage_planner import StageDevice
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

NODE_ID = ""

StartWorker = Callable[[WorkerConfig, WorkerResources], StageConnection]
Reserve = Callable[[Sequence[WorkerResources]], list[Reservation | None]]


@dataclass(frozen=True, slots=True)
class ThisMachine:
    """The memory and GPUs that the daemon found at its start."""

    inventory: Inventory
    gpu_count: int

    @classmethod
    def inspect(cls, settings: ServeSettings, models: Sequence[ServeSettings]) -> Self:
        """Look at the machine, or raise `TreadleError` if it has too few GPUs for the daemon's one model. It blocks."""
        if not settings.has_catalogue:
            return cls(Inventory(inspect_machine()), allot_gpus(settings).visible_gpus)
        gpus = measure_usable_gpus([settings, *models])
        return cls(Inventory(inspect_machine(), gpus).limited_to(settings.models_ram_bytes), len(gpus))


class LocalHost:
    """The `NodeHost` of a model on this machine."""

    def __init__(
        self,
        machine: ThisMachine,
        settings: ServeSettings,
        request: PlacementRequest,
        start_worker: StartWorker,
        reserve: Reserve,
    ) -> None:
        if settings.device == "cuda" and not machine.gpu_count:
            raise TreadleError("--device cuda: the daemon found no usable GPU at its start")
        allotment = share_gpus(settings, machine.gpu_count if requested_gpus_per_worker(settings) else 0)
        gpus = allotment.gpus_per_worker
        if gpus:
            request = replace(request, workers=allotment.workers, uses_gpus=True)
        layout = place_workers(machine.inventory.machine, request)
        if layout.reasons:
            log.log(logging.DEBUG if settings.has_catalogue else logging.INFO, "%s", " ".join(describe_layout(layout)))

        self.max_workers = len(layout.placements)
        self._inventory = machine.inventory
        self._placements = layout.placements
        self._start_worker = start_worker
        self._reserve = reserve
        self._places = [
            WorkerResources(socket.gethostname(), index, NODE_ID, range(index * gpus, (index + 1) * gpus))
            for index in range(machine.gpu_count // gpus if gpus else self.max_workers)
        ]

    def places(self) -> list[WorkerResources]:
        return self._places

    def fit(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConfig:
        placement = self._placements[resources.index % len(self._placements)]  # There may be GPUs to spare.
        return self._inventory.fit(config, placement, resources.gpus)

    def ask_for(self, workers: int | None) -> None:
        pass

    def survey(self, config: WorkerConfig, resources: WorkerResources) -> StageDevice:
        if resources.gpus and not self._inventory.gpus:
            self._inventory = replace(self._inventory, gpus=measure_gpus_in_child())
        return stage_device(resources.node, self.fit(config, resources))

    def reserve(self, places: Sequence[WorkerResources]) -> list[Reservation | None]:
        return self._reserve(places)

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> StageConnection:
        return self._start_worker(self.fit(config, resources), resources)
