"""The interfaces to the machines that run workers.

A daemon has one `Cluster`. That gives each model a `ModelHost`, which starts workers and returns a `WorkerConnection`
to each.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.config.worker_config import WorkerConfig

HEARTBEAT_SECONDS = 1.0  # an idle worker sends a frame this often, and a busy one more often


@dataclass(frozen=True, slots=True)
class WorkerResources:
    """One worker's share of a node. Its `ModelHost` knows which cores belong to it."""

    node: str  # as the operator knows it
    index: int  # among the node's shares
    node_id: str = ""  # differs when a node comes back
    gpus: range = field(default=range(0), compare=False)  # among the node's


class WorkerConnection(Protocol):
    """The daemon's end of one worker. It carries packed frames both ways."""

    def send(self, frame: bytes) -> None:
        """Send a frame, without blocking. Frames arrive in order, and a frame for a dead worker is dropped."""

    def frames(self) -> Iterator[bytes]:
        """The worker's frames. It blocks for each, until the connection is closed or `WorkerLostError` is raised."""

    def close(self) -> None:
        """End the worker, whatever state it is in. It may block until the worker has gone."""


class ModelHost(Protocol):
    """A cluster as one model sees it, as if there were no other model."""

    @property
    def max_workers(self) -> int | None:
        """How many workers the model may have. None is one for each of its `places`, however many there come to be."""

    def places(self) -> list[WorkerResources]:
        """Where a worker could run now, whether or not one does, best first."""

    def fit(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConfig | None:
        """The configuration that a worker would get there. None if the node has no inventory yet."""

    def ask_for(self, workers: int | None) -> None:
        """Say how many workers are wanted, for the cluster's own autoscaler. None is as many as there is room for."""

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConnection:
        """Start a worker. May block."""


class Cluster(Protocol):
    """The machines that workers run on."""

    @property
    def description(self) -> str:
        """Where the workers run, as a phrase for the operator that completes "workers run …"."""

    @property
    def inventories(self) -> Mapping[str, Inventory]:
        """What each node has, by its id. Another machine is listed only once a worker has begun to start there."""

    def host(self, settings: ServeSettings, request: PlacementRequest) -> ModelHost:
        """A host for one model, or `TreadleError` if its settings ask for what there is not. It needs no `start`."""

    async def start(self, first_workers: int) -> None:
        """Get ready to run workers, about this many of them at once, or raise `TreadleError`."""

    async def watch(self) -> NoReturn:
        """Wait until the cluster can run no more workers, and then raise `TreadleError`."""

    async def stop(self) -> None:
        """Leave no process or file behind, however far `start` got. The process must exit next."""
