"""The `Cluster` and `WorkerConnection` interfaces, through which the worker pool starts and talks to its workers."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, Protocol

from treadle.workers.config.worker_config import WorkerConfig

HEARTBEAT_SECONDS = 1.0  # an idle worker sends a frame this often, and a busy one more often


@dataclass(frozen=True, slots=True)
class WorkerResources:
    """One worker's share of a node. It only names the share: the cluster knows which cores and GPUs belong to it."""

    node: str  # as the operator knows it
    index: int  # among the node's shares
    node_id: str = ""  # differs when a node comes back


class WorkerConnection(Protocol):
    """The daemon's end of one worker. It carries packed frames both ways."""

    def send(self, frame: bytes) -> None:
        """Send a frame, without blocking. Frames arrive in order, and a frame for a dead worker is dropped."""

    def frames(self) -> Iterator[bytes]:
        """The worker's frames. It blocks for each, until the connection is closed or `WorkerLostError` is raised."""

    def close(self) -> None:
        """End the worker, whatever state it is in. May block."""


class Cluster(Protocol):
    """The machines that workers run on, and the means to start one there."""

    @property
    def description(self) -> str:
        """Where the workers run, as a phrase for the operator that completes "workers run …"."""

    async def start(self) -> None:
        """Get ready to run workers, or raise `TreadleError`."""

    async def allocatable(self, wanted_workers: int | None) -> list[WorkerResources]:
        """The resources of every worker that there is room for now, in use or not, best first.

        The pool calls this every second. `wanted_workers`, unless None, is passed on to the cluster's own autoscaler.
        """

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConnection:
        """Start a worker, with GPUs that no other worker has. May block."""

    async def watch(self) -> NoReturn:
        """Wait until the cluster can run no more workers, and then raise `TreadleError`."""

    async def stop(self) -> None:
        """Leave no process or file behind, however far `start` got. The process must exit next."""


def local_resources(workers: int) -> list[WorkerResources]:
    """The resources of this many workers on this machine."""
    return [WorkerResources(socket.gethostname(), index) for index in range(workers)]
