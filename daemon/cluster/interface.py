"""The interfaces to the machines that run workers.

A daemon has one `Cluster`. That gives each model a `ModelHost`, which starts workers and returns a `WorkerConnection`
to each. For a model of several stages, pipeline/ makes one such host out of a `NodeHost`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.stage_planner import StageDevice
from treadle.workers.stages.links import SendMessage, StageSession


class Reservation(Protocol):
    """One stage's bundle of a Ray placement group."""

    def scheduling_strategy(self) -> object:
        """What puts an actor into the bundle."""

    def release(self) -> None:
        """Give up the whole group."""


@dataclass(frozen=True, slots=True)
class WorkerResources:
    """One worker's share of a node. Its `ModelHost` knows which cores belong to it."""

    node: str  # as the operator knows it
    index: int  # among the node's shares
    node_id: str = ""  # differs when a node comes back
    gpus: range = field(default=range(0), compare=False)  # among the node's
    reservation: Reservation | None = field(default=None, compare=False)  # for a stage, where there is a Ray


class WorkerConnection(Protocol):
    """The daemon's end of one worker. It carries packed frames both ways."""

    def send(self, frame: bytes) -> None:
        """Send a frame, without blocking. Frames arrive in order, and a frame for a dead worker is dropped."""

    def frames(self) -> Iterator[bytes]:
        """The worker's frames. It blocks for each, until the connection is closed or `WorkerLostError` is raised."""

    def close(self) -> None:
        """End the worker, whatever state it is in. It may block until the worker has gone."""


class StageConnection(WorkerConnection, Protocol):
    """The daemon's end of a worker that may be one stage of a pipeline. These are for a stage that has loaded."""

    def address(self) -> SendMessage:
        """What another stage calls to send this one a message."""

    def begin_session(self, session: StageSession) -> None:
        """Have the stage leave its session for this one, after the frames that were sent before. It does not block."""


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


class NodeHost(ModelHost, Protocol):
    """A `ModelHost` each of whose places is on one node, and can hold either a worker or a stage of one."""

    def survey(self, config: WorkerConfig, resources: WorkerResources) -> StageDevice:
        """Measure what a stage would have there, before one runs. It blocks, and may raise `WorkerLostError`."""

    def reserve(self, places: Sequence[WorkerResources]) -> list[Reservation | None]:
        """Reserve these places, all or none. It blocks, and may raise `WorkerLostError`."""

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> StageConnection: ...


class Cluster(Protocol):
    """The machines that workers run on."""

    @property
    def description(self) -> str:
        """Where the workers run, as a phrase for the operator that completes "workers run …"."""

    @property
    def inventories(self) -> Mapping[str, Inventory]:
        """What each node has, by its id. Another machine is listed only once a worker has begun to start there."""

    def host(self, settings: ServeSettings, request: PlacementRequest) -> NodeHost:
        """A host for one model, or `TreadleError` if its settings ask for what there is not. It needs no `start`."""

    async def start(self, first_workers: int) -> None:
        """Get ready to run workers, about this many of them at once, or raise `TreadleError`."""

    async def watch(self) -> NoReturn:
        """Wait until the cluster can run no more workers, and then raise `TreadleError`."""

    async def stop(self) -> None:
        """Leave no process or file behind, however far `start` got. The process must exit next."""
